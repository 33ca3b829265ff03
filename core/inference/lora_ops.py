"""Two ways for torch to give each row of a batch its own adapter in one layer, whatever the mix of ranks."""

import platform
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.nn.functional import pad

Pair = tuple[torch.Tensor, torch.Tensor]
"""[in, rank] and [rank, out]."""
Product = Callable[[torch.Tensor, torch.Tensor], object]
"""Adds the adapters' part to a layer's output in place, given its input. Both are [tokens, width]."""


class StackedLoRA(Protocol):
    def __init__(self, pairs: Sequence[Pair | None]) -> None:
        """Stack a pair for each adapter, or None where it leaves this layer alone."""

    def bind(self, owners: Sequence[int | None], shared: dict[Any, Any]) -> Product:
        """Prepare for a batch. `owners` gives each row's adapter, and `shared` holds what layers can reuse."""


def _join(matrices: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(list(matrices), dim)


class MaskedConcatLoRA:
    """Two matrix products over all the adapters, with each row masked down to its own in between. Suits a GPU."""

    def __init__(self, pairs: Sequence[Pair | None]) -> None:
        downs, ups = zip(*filter(None, pairs), strict=True)
        self._down, self._up = _join(downs, dim=1), _join(ups)
        self._ranks = tuple(len(pair[1]) if pair else 0 for pair in pairs)

    def bind(self, owners: Sequence[int | None], shared: dict[Any, Any]) -> Product:
        if (key := (self._ranks, self._down.device)) not in shared:
            columns = torch.arange(len(self._ranks)).repeat_interleave(torch.tensor(self._ranks))
            rows = torch.tensor([-1 if owner is None else owner for owner in owners])
            shared[key] = (rows[:, None] != columns).to(self._down.device, non_blocking=True)
        foreign = shared[key]
        return lambda inputs, output: output.addmm_((inputs @ self._down).masked_fill_(foreign, 0), self._up)


class EmbeddingBagLoRA:
    """A vector times a matrix is a weighted sum of the matrix's rows, which is what an embedding bag computes.

    On x86 that kernel reads each row's own adapter and nothing else, and has none of a bfloat16 product's set-up cost.
    """

    def __init__(self, pairs: Sequence[Pair | None]) -> None:
        present = [pair for pair in pairs if pair]
        self._width, self._rank = len(present[0][0]), max(len(up) for _, up in present)
        self._down = _join([pad(down, (0, gap)) if (gap := self._rank - len(up)) else down for down, up in present])
        self._up = _join([pad(up, (0, 0, 0, gap)) if (gap := self._rank - len(up)) else up for _, up in present])
        self._present = tuple(pair is not None for pair in pairs)

    def _bags(self, owners: Sequence[int | None]) -> tuple[Pair, Pair, torch.Tensor | None]:
        # A row with no adapter here borrows the first, and is zeroed between the two products.
        places = [sum(self._present[:owner]) if owner is not None and self._present[owner] else -1 for owner in owners]
        starts = torch.tensor(places).clamp(min=0)[:, None]
        down, up = (
            ((starts * size + torch.arange(size)).flatten(), torch.arange(len(places)) * size)
            for size in (self._width, self._rank)
        )
        return down, up, torch.tensor(places)[:, None] < 0 if -1 in places else None

    def bind(self, owners: Sequence[int | None], shared: dict[Any, Any]) -> Product:
        if (key := (self._width, self._rank, self._present)) not in shared:
            shared[key] = self._bags(owners)
        bags: tuple[Pair, Pair, torch.Tensor | None] = shared[key]
        down, up, absent = bags

        def product(inputs: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
            hidden = torch.embedding_bag(self._down, *down, per_sample_weights=inputs.reshape(-1))[0]
            if absent is not None:
                hidden.masked_fill_(absent, 0)
            return output.add_(torch.embedding_bag(self._up, *up, per_sample_weights=hidden.view(-1))[0])

        return product


def best_for(device: torch.device) -> type[StackedLoRA]:
    on_x86 = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    return EmbeddingBagLoRA if on_x86 else MaskedConcatLoRA
