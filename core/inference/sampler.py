"""From a batch of logits to a token for each sequence, on the device, with one transfer back."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..kernels import reference
from .device import ComputeDevice
from .logits_processor import LogitsProcessor
from .sequence import Sequence

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_GREEDY_BELOW = 1e-4
_GREEDY = (0.0, 1.0, 0.0, -math.inf)
# JSON has no infinity; OpenAI writes this for a token that cannot come.
_LEAST_LOGPROB = -9999.0
_ROWS_AT_ONCE = 32
"""Torch's sampling takes some twenty bytes for each logit."""


class Samples(NamedTuple):
    tokens: torch.Tensor
    """float32 [rows], on the device."""
    read: Callable[[], list[list[float]]]
    """Waits for the rows: a token, then its log-probability at the temperature, which is NaN if the logits were.

    If any sequence wants them, the model's own log-probability of the token follows, then (token, log-probability)
    pairs of the likeliest.
    """


def _settings(sequence: Sequence | None) -> tuple[float, float, float, float]:
    if sequence is None or sequence.temperature < _GREEDY_BELOW:
        return _GREEDY
    return sequence.temperature, sequence.top_p, sequence.rng.random(), -math.inf


class TokenSampler:
    def __init__(self, device: ComputeDevice, kernel: Kernel | None = None) -> None:
        """`kernel` does the work of `reference.sample`."""
        self._device = device
        self._kernel = kernel

    def sample(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> Samples:
        """Draw from [sequences, vocabulary] logits, which stay as they are. None marks a row that nobody wants."""
        processors = {row: each.processor for row, each in enumerate(sequences) if each and each.processor}
        adjusted = self._adjust(logits, sequences, processors) if processors else logits
        result = self._draw(adjusted, sequences)
        if wanted := {row: each.top_logprobs for row, each in processors.items() if each.top_logprobs is not None}:
            result = self._with_logprobs(result, logits, list(wanted), max(wanted.values()))
        return Samples(result[:, 0], self._device.download(result))

    def _adjust(
        self, logits: torch.Tensor, sequences: list[Sequence | None], processors: dict[int, LogitsProcessor]
    ) -> torch.Tensor:
        """Apply the biases, penalties and grammars of all rows at once."""
        upload, vocabulary = self._device.upload, logits.shape[1]
        logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if repeats := {row: each.repetition for row, each in processors.items() if each.repetition}:
            counts = [len(each.tokens) for each in repeats.values()]
            tokens = np.frombuffer(b"".join(each.tokens for each in repeats.values()), np.int64)
            places = upload(np.array(list(repeats)).repeat(counts) * vocabulary + tokens)
            penalties = upload(np.array([each.penalty for each in repeats.values()], np.float32).repeat(counts))
            seen = logits.view(-1).index_select(0, places)
            logits.view(-1).index_copy_(0, places, torch.where(seen > 0, seen / penalties, seen * penalties))
        if offsets := bytearray().join(each.offsets for each in processors.values()):
            tokens = np.frombuffer(b"".join(each.tokens for each in processors.values()), np.int64)
            rows = np.array(list(processors)).repeat([len(each.tokens) for each in processors.values()])
            places, flat = upload(rows * vocabulary + tokens), logits.view(-1)
            flat.index_add_(0, places, upload(np.frombuffer(offsets, np.float32)))
        masks = {
            row: mask
            for row, each in processors.items()
            if (sequence := sequences[row]) and (mask := each.allowed(vocabulary, sequence.stop_tokens)) is not None
        }
        if masks:
            masked, allowed = upload(np.array(list(masks))), upload(np.stack(list(masks.values())))
            logits.index_copy_(0, masked, logits.index_select(0, masked).masked_fill_(~allowed, -math.inf))
        return logits

    def _draw(self, logits: torch.Tensor, sequences: list[Sequence | None]) -> torch.Tensor:
        rows = [_settings(sequence) for sequence in sequences]
        if self._kernel is None and rows.count(_GREEDY) == len(rows):
            return reference.greedy(logits)
        settings, vocabulary = self._device.upload(np.array(rows, np.float64)), logits.shape[1]
        if top_k := [(row, each.top_k) for row, each in enumerate(sequences) if each and 0 < each.top_k < vocabulary]:
            limited, counts = self._device.upload(np.array(top_k).T.copy())
            ranked = logits.index_select(0, limited).topk(max(count for _, count in top_k)).values
            settings[:, 3].index_copy_(0, limited, ranked.gather(1, counts[:, None] - 1)[:, 0].double())
        if any(min_p := [each.min_p if each else 0 for each in sequences]):
            # At the temperature T, a token has min_p of the likeliest's probability at T·ln(min_p) below its logit.
            gaps = [row[0] * math.log(share) if share else -math.inf for row, share in zip(rows, min_p, strict=True)]
            floors = logits.amax(dim=1).double() + self._device.upload(np.array(gaps))
            settings[:, 3] = torch.maximum(settings[:, 3], floors)
        if self._kernel:
            return self._kernel(logits, settings)
        top_p = any(row[1] < 1 for row in rows)
        sample = partial(reference.sample, any_greedy=_GREEDY in rows, top_k=bool(top_k) or any(min_p), top_p=top_p)
        if len(rows) <= _ROWS_AT_ONCE:
            return sample(logits, settings)
        return torch.cat(list(map(sample, logits.split(_ROWS_AT_ONCE), settings.split(_ROWS_AT_ONCE))))

    def _with_logprobs(self, result: torch.Tensor, logits: torch.Tensor, rows: list[int], count: int) -> torch.Tensor:
        wanted = self._device.upload(np.array(rows))
        logprobs = logits.index_select(0, wanted).float().log_softmax(dim=-1).clamp_(min=_LEAST_LOGPROB)
        values, tokens = logprobs.topk(min(count, logprobs.shape[1]))
        own = logprobs.gather(1, result.index_select(0, wanted)[:, :1].long())
        extra = torch.cat([own, torch.stack([tokens.float(), values], dim=2).flatten(1)], dim=1)
        return torch.cat([result, result.new_zeros(len(result), extra.shape[1]).index_copy_(0, wanted, extra)], dim=1)
