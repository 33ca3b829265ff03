"""Paged attention in torch's own operations, for `LlamaModel` and for transformers' own layers."""

from array import array
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels import BLOCK_SIZE, reference
from .device import ComputeDevice
from .forward_batch import ForwardBatch
from .kv_cache import DenseKVCache, flat_block_tables

_MAX_GATHERED = 32768
"""Tokens whose keys are copied out of the cache for one call."""


class _Group(NamedTuple):
    """Sequences that attend in one call."""

    rows: torch.Tensor
    """[sequences, tokens]: their places in the batch."""
    slots: torch.Tensor
    """[sequences, length]: where their keys are."""
    visible: torch.Tensor
    """[sequences, tokens, length]"""


class PagedAttention:
    """One step's attention, for all layers."""

    def __init__(
        self, batch: ForwardBatch, tables: list["array[int]"], cache: DenseKVCache, device: ComputeDevice
    ) -> None:
        self._batch, self._cache, self._device = batch, cache, device
        self._blocks, self._tables = flat_block_tables(tables)
        self._positions, self._bounds = np.array(batch.positions), np.array(batch.cu_seqlens)
        self._slot_mapping = device.upload(self._slots(self._tables.repeat(np.diff(self._bounds)), self._positions))
        self._groups: dict[tuple[int | None, torch.device], list[_Group]] = {}

    def _slots(self, tables: Any, positions: Any) -> Any:
        return self._blocks[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

    def _members(self, window: int | None) -> Iterator[list[int]]:
        """Group the decoding sequences by length, so that little is padding. Each prompt chunk is a group alone."""
        batch, group = self._batch, list[int]()
        lengths = [min(position + 1, window or position + 1) for position in batch.positions[: batch.num_decodes]]
        for number in sorted(range(batch.num_decodes), key=lambda number: -lengths[number]):
            if group and (
                lengths[group[0]] > 2 * lengths[number] + 64 or lengths[group[0]] * len(group) > _MAX_GATHERED
            ):
                yield group
                group = []
            group.append(number)
        yield from [group] if group else []
        yield from ([number] for number in range(batch.num_decodes, len(batch.sequences)))

    def _group(self, members: list[int], window: int | None, device: torch.device) -> _Group:
        rows = self._bounds[members, None] + np.arange(len(self._batch.rows(members[0])))
        queries = self._positions[rows]
        first, last = np.maximum(0, queries[:, :1] - window + 1) if window else 0 * queries[:, :1], queries[:, -1:]
        keys = first + np.arange((last - first).max() + 1)
        # Padding reads the sequence's own last token, as memory that was never written may hold NaN.
        slots = self._slots(self._tables[members, None], np.minimum(keys, last))
        on_device = [self._device.upload(array).to(device) for array in (rows, slots, queries, keys)]
        query, key = on_device[2][:, :, None], on_device[3][:, None]
        return _Group(on_device[0], on_device[1], (key <= query) & (key > query - window) if window else key <= query)

    def attend(
        self,
        layer: Hashable,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None = None,
        sinks: torch.Tensor | None = None,
        *,
        writes: bool = True,
    ) -> torch.Tensor:
        """Write the keys and values to the cache, and attend. All are [tokens, heads, size], as the result is."""
        keys, values = self._cache.of(layer, key, value)
        if writes:
            written = self._slot_mapping.to(key.device)
            keys.index_copy_(0, written, key)
            values.index_copy_(0, written, value)
        if (plan := (window, key.device)) not in self._groups:
            self._groups[plan] = [self._group(members, *plan) for members in self._members(window)]
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for rows, slots, visible in self._groups[plan]:
            parts = ((query, rows), (keys, slots), (values, slots))
            queries, *cached = (tensor.index_select(0, at.flatten()).unflatten(0, at.shape) for tensor, at in parts)
            attended = reference.attention(queries, cached[0], cached[1], visible, scale, sinks)
            output.index_copy_(0, rows.flatten(), attended.flatten(0, 1))
        return output
