"""Many adapters in one batch: as stacked tensors for torch, and as tables of addresses for the kernels."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..kernels import reference
from ..models.adapters import Adapter
from . import lora_ops
from .device import ComputeDevice
from .forward_batch import ForwardBatch
from .lora_ops import Product, StackedLoRA

Run = tuple[Adapter, slice]
"""Consecutive rows with one adapter."""
_FEW_ROWS = 8
"""From this many rows on a single adapter, a plain matrix product is the faster."""
_SLOTS = 1024


def _stack_bytes(adapters: Iterable[Adapter | None]) -> int:
    """Return the most that stacking takes: ranks may be padded to the largest. A lone adapter is used where it lies."""
    distinct = {adapter for adapter in adapters if adapter}
    if len(distinct) < 2:
        return 0
    largest = max(max(adapter.ranks) for adapter in distinct)
    return sum(adapter.bytes * largest // min(adapter.ranks) for adapter in distinct)


def runs_of(adapters: Iterable[Adapter | None], start: int = 0) -> list[Run]:
    """Join neighbouring rows that have the same adapter. The first row has the number `start`."""
    runs = []
    for adapter, rows in itertools.groupby(adapters):
        count = len(list(rows))
        runs += [(adapter, slice(start, start + count))] if adapter else []
        start += count
    return runs


def add_runs(name: str, runs: list[Run], inputs: torch.Tensor, output: torch.Tensor) -> None:
    """Add each run's adapter to one layer's [rows, width] output, in place."""
    for adapter, rows in runs:
        if pair := adapter.layers.get(name):
            reference.add_lora(inputs[rows], *pair, output[rows])


class LoRAManager:
    """Applies each token's adapter with torch's operations."""

    def __init__(self, device: torch.device, tree: Any = None) -> None:
        """The layers of `tree` get hooks that add the adapters. Without one, the caller calls `add`."""
        self._tree = tree
        self._kind = lora_ops.best_for(device)
        self._hooked: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._adapters: list[Adapter] = []
        self._layers: dict[str, StackedLoRA] = {}
        self._stacked_rows: list[Adapter | None] = []
        self._products: dict[str, Product] = {}
        self._runs: dict[int | None, list[Run]] = {}
        """By the number of rows that a layer sees: the output layer sees only those that are sampled."""

    def overhead(self, adapters: Iterable[Adapter | None]) -> int:
        return max(_stack_bytes(self._adapters), _stack_bytes(adapters))

    def select_one(self, adapter: Adapter | None) -> None:
        """Use one adapter for every token."""
        self._bind([])
        self._runs = {None: [(adapter, slice(None))] if adapter else []}
        self._hook([adapter])

    def select(self, batch: ForwardBatch) -> None:
        rows = batch.adapters[: batch.num_decodes]
        is_plain = not any(rows) or (len(set(rows)) == 1 and len(rows) >= _FEW_ROWS)
        self._bind([] if is_plain else rows)
        first = len(self._stacked_rows)
        tokens = (batch.adapters[number] for number in range(first, len(batch.adapters)) for _ in batch.rows(number))
        self._runs = {None: runs_of((sequence.adapter for sequence in batch.sampled[first:]), first)}
        self._runs[batch.num_tokens] = runs_of(tokens, first)
        self._hook(batch.adapters)

    def _bind(self, rows: list[Adapter | None]) -> None:
        """Have the stack serve the first rows of the batch. With none it stays, as a mixed batch often follows."""
        if rows == self._stacked_rows:
            return
        self._stacked_rows, self._products = [], {}
        if wanted := list(dict.fromkeys(adapter for adapter in rows if adapter)):
            # Leavers stay until they are half of it, since restacking copies every adapter.
            if not set(wanted) <= set(self._adapters) or 2 * len(wanted) <= len(self._adapters):
                self.clear()
                for name in {name for adapter in wanted for name in adapter.layers}:
                    self._layers[name] = self._kind([adapter.layers.get(name) for adapter in wanted])
                self._adapters = wanted
            owners = [self._adapters.index(adapter) if adapter else None for adapter in rows]
            shared: dict[Any, Any] = {}
            self._products = {name: layer.bind(owners, shared) for name, layer in self._layers.items()}
            self._stacked_rows = rows

    def _hook(self, adapters: Iterable[Adapter | None]) -> None:
        for adapter in set(adapters) if self._tree is not None else ():
            for name in adapter.layers.keys() - self._hooked if adapter else ():
                self._tree.get_submodule(name).register_forward_hook(partial(self._add_to, name))
                self._hooked.add(name)

    def _add_to(self, name: str, _: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        flat = output.reshape(-1, output.shape[-1])
        self.add(name, inputs[0].reshape(len(flat), -1).to(output), flat)
        return flat.view(output.shape)

    def add(self, name: str, inputs: torch.Tensor, output: torch.Tensor) -> None:
        """Add the adapters' part to one layer's [rows, width] output, in place."""
        if product := self._products.get(name):
            count = len(self._stacked_rows)
            product(*((inputs, output) if count == len(output) else (inputs[:count], output[:count])))
        add_runs(name, self._runs.get(len(output), self._runs.get(None, [])), inputs, output)


def address_table(
    adapter: Adapter, shapes: Mapping[str, tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> NDArray[np.int64]:
    """Return [modules, 3]: the addresses of each module's two matrices, and its rank. `shapes` are (out, in).

    Kernels check no bounds, so this raises unless every matrix is as they will read it.
    """
    table, numbers = np.zeros((len(shapes), 3), np.int64), {name: number for number, name in enumerate(shapes)}
    for name, (down, up) in adapter.layers.items():
        laid_out = all(each.dtype == dtype and each.device == device and each.is_contiguous() for each in (down, up))
        if not laid_out or (up.shape[1], len(down)) != shapes.get(name) or down.shape[1] != len(up):
            raise ValueError(f"the adapter's {name} does not fit the base")
        table[numbers[name]] = down.data_ptr(), up.data_ptr(), len(up)
    return table


class LoRASlots:
    """A fixed tensor of adapters' address tables on a GPU. Using a new adapter is one small copy, never a new graph."""

    def __init__(self, shapes: Mapping[str, tuple[int, int]], dtype: torch.dtype, device: ComputeDevice) -> None:
        self._shapes, self._dtype, self._device = shapes, dtype, device
        self.table = torch.zeros(_SLOTS, len(shapes), 3, dtype=torch.int64, device=device.torch)
        """Slot 0 is no adapter."""
        # A dead reference equals no other, so the addresses of an adapter that has gone are never used.
        self._slots: OrderedDict[weakref.ref[Adapter], int] = OrderedDict()

    def assign(self, adapters: list[Adapter | None]) -> list[int]:
        """Return each adapter's slot, filling the least recently used for one that has none."""
        slots = {adapter: self._slot(adapter) if adapter else 0 for adapter in set(adapters)}
        if len(slots) >= _SLOTS:
            raise ValueError(f"a batch has more than {_SLOTS - 1} adapters")
        return [slots[adapter] for adapter in adapters]

    def _slot(self, adapter: Adapter) -> int:
        if (key := weakref.ref(adapter)) not in self._slots:
            table = self._device.upload(address_table(adapter, self._shapes, self._dtype, self._device.torch))
            slot = len(self._slots) + 1 if len(self._slots) < _SLOTS - 1 else self._slots.popitem(last=False)[1]
            self._slots[key] = slot
            self.table[slot] = table
        self._slots.move_to_end(key)
        return self._slots[key]
