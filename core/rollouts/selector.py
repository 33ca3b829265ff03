"""Which tasks each step plays."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
_LONGEST_REST = 8


def in_epochs(items: Sequence[T], size: int, seed: int, steps_done: int) -> Iterator[list[T]]:
    """Each step's items, without end. They depend on the seed and the step alone, so a run can resume at any step."""
    shuffled: list[T] = []
    for step in itertools.count(steps_done):
        epoch, place = divmod(step, math.ceil(len(items) / size))
        if place == 0 or not shuffled:
            shuffled = random.Random(f"{seed}/{epoch}").sample(items, len(items))
        yield shuffled[place * size : (place + 1) * size]


def items_in(steps: int, count: int, size: int) -> int:
    """How many `in_epochs` gives in so many steps."""
    epochs, rest = divmod(steps, math.ceil(count / size))
    return epochs * count + rest * size


class Selector(Generic[T]):
    """A task whose group all scored the same sits out its next turns: two, then twice as many each time."""

    def __init__(self, tasks: Sequence[T], size: int, seed: int, steps_done: int, *, skips: bool) -> None:
        self._sizes = (len(step) for step in in_epochs(tasks, size, seed, steps_done))
        self._line = itertools.chain.from_iterable(in_epochs(tasks, size, seed, steps_done))
        self._skips = skips
        self._rests: dict[T, int] = {}
        self._resting: Counter[T] = Counter()

    def next(self) -> list[T]:
        """As many as without skipping, so that a run's size is known beforehand."""
        chosen: list[T] = []
        size = next(self._sizes)
        while len(chosen) < size:
            if self._resting[task := next(self._line)]:
                self._resting[task] -= 1
            elif task not in chosen:
                chosen.append(task)
        return chosen

    def tell(self, task: T, rewards: Sequence[float | None]) -> None:
        known = [reward for reward in rewards if reward is not None]
        if self._skips and len(known) > 1:
            flat = min(known) == max(known)
            self._resting[task] = self._rests[task] = min(_LONGEST_REST, 2 * (self._rests.get(task) or 1)) * flat
