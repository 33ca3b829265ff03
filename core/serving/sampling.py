"""From logits to one token for each request."""

from collections.abc import Sequence

import torch

from .generation import Generation

_GREEDY_BELOW = 1e-4


def sample(logits: torch.Tensor, generations: Sequence[Generation]) -> list[int | None]:
    """`logits` is [requests, vocabulary]. None for a row that is not numbers."""
    logits = logits.float()
    best, tokens = logits.max(dim=-1)
    return [
        None if not sound else token if generation.temperature < _GREEDY_BELOW else _draw(row, generation)
        for generation, row, token, sound in zip(
            generations, logits, tokens.tolist(), best.isfinite().tolist(), strict=True
        )
    ]


def _draw(logits: torch.Tensor, generation: Generation) -> int:
    order = None
    if generation.top_k or generation.top_p < 1:
        logits, order = logits.topk(min(generation.top_k or len(logits), len(logits)))
    cumulative = torch.softmax(logits / generation.temperature, dim=-1).double().cumsum(dim=-1)
    if generation.top_p < 1:
        cumulative = cumulative[: int((cumulative < generation.top_p).sum()) + 1]
    index = int(torch.searchsorted(cumulative, cumulative[-1] * generation.rng.random(), right=True))
    index = min(index, len(cumulative) - 1)
    return index if order is None else int(order[index])
