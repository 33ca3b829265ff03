"""Chooses the tasks of each step."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
_LONGEST_REST = 8

Rewards = Sequence[Sequence[float | None]]
"""One step's rewards, group by group."""
History = Mapping[int, Rewards]
"""Each step's rewards."""


def in_epochs(items: Sequence[T], size: int, seed: int, steps_done: int) -> Iterator[list[T]]:
    """Yield each step's items without end. They depend on the seed and the step alone, so a run can resume anywhere."""
    shuffled: list[T] = []
    for step in itertools.count(steps_done):
        epoch, place = divmod(step, math.ceil(len(items) / size))
        if place == 0 or not shuffled:
            shuffled = random.Random(f"{seed}/{epoch}").sample(items, len(items))
        yield shuffled[place * size : (place + 1) * size]


def items_in(steps: int, count: int, size: int) -> int:
    """Count the items that `in_epochs` yields in so many steps."""
    epochs, rest = divmod(steps, math.ceil(count / size))
    return epochs * count + rest * size


class TaskSelector(Generic[T]):
    """Chooses each step's tasks. One whose group all scored the same sits out two turns, then twice as many each time.

    A choice depends only on the seed and the rewards of earlier steps, so a resumed run can replay them.
    """

    def __init__(
        self, tasks: Sequence[T], size: int, seed: int, steps_done: int, history: History | None, delay: int = 0
    ) -> None:
        """Replay earlier steps. With no `history`, no task rests. `delay` steps may still be playing at a choice."""
        self._step = steps_done if history is None else 0
        self._sizes = (len(step) for step in in_epochs(tasks, size, seed, self._step))
        self._line = itertools.chain.from_iterable(in_epochs(tasks, size, seed, self._step))
        self._rewards, self._delay = None if history is None else dict(history), delay
        self._chosen: dict[int, list[T]] = {}
        """By step, until its rewards have counted."""
        self._rests: dict[T, int] = {}
        self._resting: Counter[T] = Counter()
        while self._step < steps_done:
            self.next()

    def next(self) -> list[T]:
        """Choose the next step's tasks: as many as without resting, so that a run's size is known beforehand."""
        self._count_rewards()
        chosen: list[T] = []
        size, self._step = next(self._sizes), self._step + 1
        while len(chosen) < size:
            if self._resting[task := next(self._line)]:
                self._resting[task] -= 1
            elif task not in chosen:
                chosen.append(task)
        if self._rewards is not None:
            self._chosen[self._step] = chosen
        return chosen

    def tell(self, step: int, rewards: Rewards) -> None:
        """Record a step's rewards. Thread-safe."""
        if self._rewards is not None:
            self._rewards[step] = rewards

    def _count_rewards(self) -> None:
        for step in [step for step in self._chosen if step <= self._step - self._delay]:
            groups = (self._rewards or {}).pop(step, ())
            for task, rewards in zip(self._chosen.pop(step), groups, strict=False):
                if len(known := [reward for reward in rewards if reward is not None]) > 1:
                    rest = min(_LONGEST_REST, 2 * (self._rests.get(task) or 1)) if min(known) == max(known) else 0
                    self._resting[task] = self._rests[task] = rest
