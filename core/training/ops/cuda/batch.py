"""Flattens a packing into one array of fixed sizes, which is all that a step or its graph reads."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ....kernels.flash_attention import SequenceLengths
from ...planning.step_plan import token_bucket
from ..packing import Packing

_MULTIPLE = 16
"""Every size is a multiple of this, which keeps matrix products aligned."""


def _rounded(count: int) -> int:
    return count + -count % _MULTIPLE


def _with_room(count: int) -> int:
    """Return a power of two that later batches like this one will fit in."""
    return max(_MULTIPLE, 1 << (count + count // 4).bit_length())


class BatchSizes(NamedTuple):
    """A batch's padded sizes. The padding is a sequence of its own, and its predictions get no gradient."""

    tokens: int
    keys: int
    """Each branch has its prefix's keys and its own. As many as the tokens means that nothing is shared."""
    sequences: int
    predictions: int
    longest: int
    """The most keys that a sequence may have."""

    @classmethod
    def of(cls, packing: Packing) -> "BatchSizes":
        tokens, repeated = _rounded(len(packing.tokens)), sum(len(branch.prefix) for branch in packing.branches)
        longest = max(_MULTIPLE, max(packing.positions) + 1)
        return cls(tokens, tokens + repeated, len(packing.branches) + 1, _rounded(len(packing.predictions)), longest)

    def bucket(self) -> "BatchSizes":
        """Return the sizes of a graph for this batch and others like it."""
        tokens, repeated = token_bucket(self.tokens), self.keys - self.tokens
        predictions = min(_with_room(self.predictions), max(tokens, self.predictions))
        keys = tokens + (_with_room(repeated) if repeated else 0)
        return BatchSizes(tokens, keys, _with_room(self.sequences), predictions, tokens)

    def holds(self, other: "BatchSizes") -> bool:
        # The padding's tokens need keys too.
        has_keys = self.keys - self.tokens >= other.keys - other.tokens
        return has_keys and all(own >= theirs for own, theirs in zip(self, other, strict=True))

    def union(self, other: "BatchSizes") -> "BatchSizes":
        return BatchSizes(*map(max, self, other))

    @property
    def fields(self) -> list[int]:
        return [self.tokens, self.tokens, self.keys, self.predictions, self.predictions, 2 * (self.sequences + 1)]


def flatten_packing(packing: Packing, sizes: BatchSizes) -> NDArray[np.int64]:
    """Lay a packing out as `PackedBatch` reads it."""
    flat, count = np.zeros(sum(sizes.fields), np.int64), len(packing.tokens)
    tokens, positions, keys, places, labels, bounds = np.split(flat, np.cumsum(sizes.fields[:-1]))
    tokens[:count], positions[:count] = packing.tokens, packing.positions
    places[: len(packing.predictions)], labels[: len(packing.predictions)] = np.array(list(packing.predictions)).T
    branches = [*packing.branches, (count, sizes.tokens, [])]
    seen = [np.concatenate([np.array(prefix, np.int64), np.arange(start, end)]) for start, end, prefix in branches]
    key_ends = np.cumsum([len(each) for each in seen])
    # No sequence has the spare keys, so their gradients go to a row beyond the tokens.
    keys[: key_ends[-1]], keys[key_ends[-1] :] = np.concatenate(seen), sizes.tokens
    for row, ends in zip(bounds.reshape(2, -1), (np.array([end for _, end, _ in branches]), key_ends), strict=True):
        row[1:] = np.pad(ends, (0, sizes.sequences - len(ends)), mode="edge")
    return flat


class PackedBatch:
    """A flattened packing on the device."""

    def __init__(self, flat: torch.Tensor, sizes: BatchSizes) -> None:
        self.input_ids, self.positions, self._keys, self.places, self.labels, bounds = flat.split(sizes.fields)
        cu_seqlens_q, cu_seqlens_k = bounds.int().view(2, -1)
        self.lengths = SequenceLengths(cu_seqlens_q, cu_seqlens_k, sizes.longest, sizes.longest)
        self._gathered = self._keys.clamp(max=sizes.tokens - 1) if sizes.keys > sizes.tokens else None

    def gather(self, states: torch.Tensor) -> torch.Tensor:
        """Gather [tokens, heads, size] into [keys, heads, size]: each sequence's prefix, and then its own."""
        return states if self._gathered is None else states.index_select(0, self._gathered)

    def gather_backward(self, gradient: torch.Tensor) -> torch.Tensor:
        if self._gathered is None:
            return gradient
        total = gradient.new_zeros(len(self.input_ids) + 1, *gradient.shape[1:], dtype=torch.float32)
        return total.index_add_(0, self._keys, gradient.float())[:-1].to(gradient.dtype)
