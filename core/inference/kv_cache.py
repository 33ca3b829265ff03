"""The memory behind a KV pool's blocks."""

from array import array
from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray

from ..common.units import MB
from ..kernels import BLOCK_SIZE
from .device import ComputeDevice
from .sequence import Sequence

_MAX_SEGMENT_BYTES = 256 * MB


def flat_block_tables(tables: list["array[int]"]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return all the tables' block numbers, one after another, and where each table's begin."""
    lengths = np.fromiter(map(len, tables), np.int64, len(tables))
    return np.frombuffer(b"".join(tables), np.int64), lengths.cumsum() - lengths


class SegmentedKVCache:
    """For kernels that find a block by its address. It grows by adding segments, so nothing moves and no graph ages."""

    is_paged = True

    def __init__(self, block_numbers: int, dtype: torch.dtype, device: torch.device) -> None:
        """`block_numbers` is how many numbers a block holds, for all layers."""
        self._empty = torch.empty(0, block_numbers, dtype=dtype, device=device)
        self._block_bytes = block_numbers * dtype.itemsize
        self._segments: list[torch.Tensor] = []
        self._index()

    def _index(self) -> None:
        self._starts = np.cumsum([0, *map(len, self._segments)])
        parts = [each.data_ptr() + self._block_bytes * np.arange(len(each), dtype=np.int64) for each in self._segments]
        self.addresses = np.concatenate([np.empty(0, np.int64), *parts])

    def resize(self, capacity: int) -> None:
        size = len(self.addresses)
        try:
            while self._segments and size - len(self._segments[-1]) >= capacity:
                size -= len(self._segments.pop())
            if size > capacity:
                self._segments[-1] = self._segments[-1][: capacity - size].clone()
            while size < capacity:
                count = min(capacity - size, max(1, _MAX_SEGMENT_BYTES // self._block_bytes))
                self._segments.append(self._empty.new_empty(count, self._empty.shape[1]))
                size += count
        finally:
            self._index()

    def block(self, number: int) -> torch.Tensor:
        segment = int(self._starts.searchsorted(number, side="right")) - 1
        return self._segments[segment][number - int(self._starts[segment])]

    def copy(self, moves: list[tuple[int, int]]) -> None:
        for source, target in moves:
            self.block(target).copy_(self.block(source))

    def release(self, sequence: Sequence) -> None:
        """Nothing is kept outside the blocks."""


class DenseKVCache:
    """For torch's own operations: each layer has [slots, key heads, size] keys and values, shaped at its first use."""

    is_paged = True

    def __init__(self, device: ComputeDevice, block_size: int = BLOCK_SIZE) -> None:
        """With blocks of one slot, it holds a recurrent layer's two tensors in place of keys and values."""
        self._device, self._block_size = device, block_size
        self._capacity = 0
        self._layers: dict[Hashable, list[torch.Tensor]] = {}

    def of(self, layer: Hashable, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if layer not in self._layers:
            self._layers[layer] = [
                like.new_empty(self._capacity * self._block_size, *like.shape[1:]) for like in (key, value)
            ]
        return self._layers[layer]

    def resize(self, capacity: int) -> None:
        slots = capacity * self._block_size
        # One tensor at a time, so that the old and the new cache never both exist.
        for pair in self._layers.values():
            for index, old in enumerate(pair):
                if len(old) != slots:
                    pair[index] = old.new_empty(slots, *old.shape[1:])
                    pair[index][: len(old)] = old[:slots]
        self._capacity = capacity

    def copy(self, moves: list[tuple[int, int]]) -> None:
        if not moves:
            return
        blocks = self._device.upload(np.array(moves))
        for pair in self._layers.values():
            for tensor in pair:
                paged, (sources, targets) = tensor.unflatten(0, (-1, self._block_size)), blocks.to(tensor.device).T
                paged[targets] = paged[sources]

    def release(self, sequence: Sequence) -> None:
        """Nothing is kept outside the blocks."""
