"""Divides a step into micro-batches, and shrinks them when memory is short."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from ...data.rendering import Example, shared_length
from ..ops.cuda.scorer import CUDAScorer
from ..planning.memory_estimate import StageMemory

T = TypeVar("T")
_SAVING = 0.8
"""After running out of memory, the next plan takes at most this part of the last one's."""


class MicroBatching(Protocol):
    def split(self, items: Sequence[T], rows_of: Callable[[T], Sequence[Example]]) -> Iterator[Sequence[T]]:
        """Divide a worker's items, keeping their order."""

    def bytes(self, width: int) -> int:
        """Return what the job needs, given the size of a float."""

    def reduce_memory(self) -> str | None:
        """Take less memory from now on, and say how. None if there is no way."""


class ByRows:
    """Sizes micro-batches by rows, for transformers' layers, which are checkpointed all or none."""

    def __init__(self, model: Any, memory: StageMemory, rows: int, *, fast: bool) -> None:
        self._model, self._memory, self._rows, self._fast = model, memory, rows, fast

    def split(self, items: Sequence[T], rows_of: Callable[[T], Sequence[Example]]) -> Iterator[Sequence[T]]:
        return (items[start : start + self._rows] for start in range(0, len(items), self._rows))

    def bytes(self, width: int) -> int:
        checkpointing = bool(self._memory.recipe.gradient_checkpointing or self._model.is_activation_checkpointing)
        return self._memory.job(self._rows, checkpointing=checkpointing, fast=self._fast)(width)

    def reduce_memory(self) -> str | None:
        can_checkpoint = self._model.supports_gradient_checkpointing and not self._model.is_activation_checkpointing
        # It is still automatic if the plan expected the CUDA path, and then comes first as it would have there.
        if self._rows > 1 and not (can_checkpoint and self._memory.recipe.gradient_checkpointing is None):
            self._rows = math.ceil(self._rows / 2)
            return f"the micro-batch is now {self._rows}"
        if not can_checkpoint:
            return None
        self._model.activation_checkpointing_enable()
        return "gradient checkpointing is now on"


class ByTokens:
    """Sizes micro-batches by unshared tokens, which the CUDA path's memory follows."""

    def __init__(self, scorer: CUDAScorer, memory: StageMemory) -> None:
        self._scorer, self._memory = scorer, memory

    def split(self, items: Sequence[T], rows_of: Callable[[T], Sequence[Example]]) -> Iterator[Sequence[T]]:
        plan, start, tokens, keys, before = self._scorer.plan, 0, 0, 0, list[int]()
        for number, item in enumerate(items):
            rows = [row.input_ids for row in rows_of(item)]
            own_keys = sum(map(len, rows))
            alone = own_keys - sum(map(shared_length, rows, rows[1:]))
            added = alone - shared_length(before, rows[0])
            if number > start and (tokens + added > plan.tokens or keys + own_keys > plan.keys):
                yield items[start:number]
                start, tokens, keys, added = number, 0, 0, alone
            tokens, keys, before = tokens + added, keys + own_keys, rows[-1]
        if items:
            yield items[start:]

    def bytes(self, width: int) -> int:
        return self._memory.planned_job(self._scorer.plan)(width)

    def reduce_memory(self) -> str | None:
        memory, present = self._memory, self._scorer.plan
        sizes = {plan: plan.activation_bytes(memory.shape, memory.recipe.lora_r, 2) for plan in memory.plans()}
        if present == (smallest := list(sizes)[-1]):
            return None
        self._scorer.set_plan(
            next((plan for plan, size in sizes.items() if size <= _SAVING * sizes[present]), smallest)
        )
        return f"a micro-batch is now {self._scorer.plan.describe()}"
