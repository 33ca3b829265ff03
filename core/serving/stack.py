"""Many adapters in one batch: which are stacked, and which row uses which."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from ..models.adapters import Adapter
from . import products
from .products import Product, Stacked

_FEW_ROWS = 8
"""From this many rows on a single adapter, a plain matrix product is the faster."""


def stack_bytes(adapters: Iterable[Adapter | None]) -> int:
    """At most: a stack may pad its adapters to the largest rank. A lone adapter is used where it lies."""
    distinct = {adapter for adapter in adapters if adapter}
    if len(distinct) < 2:
        return 0
    largest = max(max(adapter.ranks) for adapter in distinct)
    return sum(adapter.bytes * largest // min(adapter.ranks) for adapter in distinct)


class AdapterStack:
    def __init__(self, tree: Any, device: torch.device) -> None:
        self._tree = tree
        self._kind = products.best_for(device)
        self._hooked: set[str] = set()
        self.clear()

    @property
    def bytes(self) -> int:
        return stack_bytes(self._adapters)

    def clear(self) -> None:
        self._adapters: list[Adapter] = []
        self._layers: dict[str, Stacked] = {}
        self._rows: list[Adapter | None] | None = None
        self.active: dict[str, Product] = {}

    def select_one(self, adapter: Adapter | None) -> None:
        """For a pass whose tokens all use one adapter. The stack stays, as a mixed batch often goes on after it."""
        self._rows = None
        self._activate({name: products.uniform(pair) for name, pair in adapter.layers.items()} if adapter else {})

    def select_rows(self, rows: Sequence[Adapter | None]) -> None:
        """For a pass with one token in each row."""
        if list(rows) == self._rows:
            return
        wanted = list(dict.fromkeys(adapter for adapter in rows if adapter))
        if not wanted or (len(set(rows)) == 1 and len(rows) >= _FEW_ROWS):
            self.select_one(rows[0])
        else:
            # Leavers stay until they are half of it, since restacking copies every adapter.
            if not set(wanted) <= set(self._adapters) or 2 * len(wanted) <= len(self._adapters):
                self._restack(wanted)
            owners = [self._adapters.index(adapter) if adapter else None for adapter in rows]
            shared: dict[Any, Any] = {}
            self._activate({name: layer.bind(owners, shared) for name, layer in self._layers.items()})
        self._rows = list(rows)

    def _restack(self, adapters: list[Adapter]) -> None:
        self.clear()
        for name in {name for adapter in adapters for name in adapter.layers}:
            self._layers[name] = self._kind([adapter.layers.get(name) for adapter in adapters])
        self._adapters = adapters

    def _activate(self, active: dict[str, Product]) -> None:
        self.active = active
        for name in active.keys() - self._hooked:
            self._tree.get_submodule(name).register_forward_hook(partial(self._add_to, name))
            self._hooked.add(name)

    def _add_to(self, name: str, _: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        return self.add(name, inputs[0], output)

    def add(self, name: str, inputs: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """A layer's output with its adapters' part. Hooks do this for any layer that is called as a module."""
        if (product := self.active.get(name)) is None:
            return output
        flat = output.reshape(-1, output.shape[-1])
        return product(inputs.reshape(len(flat), -1).to(output), flat).view(output.shape)
