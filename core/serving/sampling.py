"""From logits to one token for each request."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .generation import Generation
from .steering import Steering

_GREEDY_BELOW = 1e-4


def sample(logits: torch.Tensor, generations: Sequence[Generation]) -> list[int | None]:
    """`logits` is [requests, vocabulary], and stays as it is. None for a row that is not numbers or has no way on."""
    logits = logits.float()
    tokens = _likeliest(logits)
    for place, generation in enumerate(generations):
        if tokens[place] is None:
            continue
        if generation.steering:
            tokens[place] = _steered(logits[place], generation, generation.steering)
        elif generation.temperature >= _GREEDY_BELOW:
            tokens[place] = token = _draw(logits[place], generation)
            if generation.logprobs is not None:
                tempered = (logits[place] / generation.temperature).log_softmax(dim=-1)
                generation.logprobs[len(generation.tokens)] = float(tempered[token])
    return tokens


def _likeliest(logits: torch.Tensor) -> list[int | None]:
    if logits.is_cpu:
        # NumPy's search is vectorised, and torch's is not. Both take the first of equals, and a NaN over any number.
        rows = logits.detach().numpy()
        tokens = rows.argmax(axis=-1).tolist()
        best = [rows.item(place, token) for place, token in enumerate(tokens)]
    else:
        best, tokens = (part.tolist() for part in logits.max(dim=-1))
    return [token if math.isfinite(value) else None for token, value in zip(tokens, best, strict=True)]


def _steered(logits: torch.Tensor, generation: Generation, steering: Steering) -> int | None:
    adjusted = steering.adjust(logits, generation.stop_tokens)
    if adjusted is None or (token := _likeliest(adjusted[None])[0]) is None:
        return None
    if generation.temperature >= _GREEDY_BELOW:
        token = _draw(adjusted, generation)
    steering.weigh(logits, token)
    return token


def _draw(logits: torch.Tensor, generation: Generation) -> int:
    if not generation.top_k and generation.top_p >= 1:
        return _place(logits, generation)
    if generation.top_k or not logits.is_cpu:
        ranked, order = logits.topk(min(generation.top_k or len(logits), len(logits)))
        return int(order[_place(ranked, generation)])
    # Sorting values alone is many times faster than ranking tokens, which only a tie calls for.
    row = logits.detach().numpy()
    values = -np.sort(-row)
    place = _place(torch.from_numpy(values), generation)
    equals = np.flatnonzero(row == values[place])
    return int(equals[0] if len(equals) == 1 else logits.topk(len(logits)).indices[place])


def _place(logits: torch.Tensor, generation: Generation) -> int:
    """For a nucleus, the logits must be in falling order."""
    cumulative = torch.softmax(logits / generation.temperature, dim=-1).double().cumsum(dim=-1)
    if generation.top_p < 1:
        cumulative = cumulative[: int((cumulative < generation.top_p).sum()) + 1]
    place = int(torch.searchsorted(cumulative, cumulative[-1] * generation.rng.random(), right=True))
    return min(place, len(cumulative) - 1)
