"""Many adapters in one batch.

A layer's adapters are laid side by side, so two matrix products serve the whole batch whatever their ranks; between
the products each row is masked down to its own adapter's columns.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from ..models.adapters import Adapter

Layout = tuple[int, ...]
"""Each stacked adapter's rank in one layer; 0 where it leaves that layer alone."""


def stack_bytes(adapters: Iterable[Adapter | None]) -> int:
    """A lone adapter is used where it lies."""
    distinct = {adapter for adapter in adapters if adapter}
    return sum(adapter.bytes for adapter in distinct) if len(distinct) > 1 else 0


class AdapterStack:
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._hooked: set[str] = set()
        self._stacked: list[Adapter] = []
        self._matrices: dict[str, tuple[torch.Tensor, torch.Tensor, Layout]] = {}
        self._rows: list[Adapter | None] = []
        self._active: dict[str, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}

    @property
    def bytes(self) -> int:
        return stack_bytes(self._stacked)

    def clear(self) -> None:
        self._stacked, self._matrices, self._rows, self._active = [], {}, [], {}

    def select(self, rows: Sequence[Adapter | None]) -> None:
        """Say which adapter each row of the next forward pass uses."""
        if list(rows) == self._rows:
            return
        wanted = list(dict.fromkeys(adapter for adapter in rows if adapter))
        self._rows, self._active = [], {}
        if len(wanted) == 1:
            # The stack is left as it is: this is often a newcomer's prompt between two steps of a mixed batch.
            self._activate(rows, wanted, {name: (*pair, (len(pair[1]),)) for name, pair in wanted[0].layers.items()})
        elif wanted:
            # Leavers stay until they are half of it, since restacking copies every adapter.
            if not set(wanted) <= set(self._stacked) or 2 * len(wanted) <= len(self._stacked):
                self._restack(wanted)
            self._activate(rows, self._stacked, self._matrices)
        self._rows = list(rows)

    def _restack(self, adapters: list[Adapter]) -> None:
        self._stacked, self._matrices = [], {}
        for name in {name for adapter in adapters for name in adapter.layers}:
            downs, ups = zip(*(adapter.layers[name] for adapter in adapters if name in adapter.layers), strict=True)
            layout = tuple(len(adapter.layers[name][1]) if name in adapter.layers else 0 for adapter in adapters)
            self._matrices[name] = (torch.cat(downs, dim=1), torch.cat(ups), layout)
        self._stacked = adapters

    def _activate(
        self,
        rows: Sequence[Adapter | None],
        adapters: list[Adapter],
        matrices: dict[str, tuple[torch.Tensor, torch.Tensor, Layout]],
    ) -> None:
        owners = [adapters.index(adapter) if adapter else -1 for adapter in rows]
        masks: dict[Layout, torch.Tensor | None] = {}
        for name, (down, up, layout) in matrices.items():
            if layout not in masks:
                columns = torch.arange(len(layout)).repeat_interleave(torch.tensor(layout))
                foreign = torch.tensor(owners)[:, None] != columns
                masks[layout] = foreign.to(down.device) if foreign.any() else None
            self._active[name] = (down, up, masks[layout])
            if name not in self._hooked:
                self._tree.get_submodule(name).register_forward_hook(partial(self._add_to, name))
                self._hooked.add(name)

    def _add_to(self, name: str, _: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if (active := self._active.get(name)) is None:
            return output
        down, up, foreign = active
        hidden = inputs[0].reshape(-1, len(down)).to(down.dtype) @ down
        if foreign is not None:
            hidden.masked_fill_(foreign, 0)
        return torch.addmm(output.reshape(len(hidden), -1), hidden, up).view(output.shape)
