"""What a generation job starts from: the contract of its prompts, its passages or its description."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...schema.generation import GeneratedRow


class Item(NamedTuple):
    number: int
    write: Callable[[], list[GeneratedRow]]
    """Asks the teacher, on any thread. Returns at least one row, if only a dropped one."""


class Source(ABC):
    def quotas(self, rows: int) -> dict[str, int]:
        """Divide the rows that are wanted among the labels that are balanced. The empty label stands for all."""
        return {"": rows}

    @abstractmethod
    def pending(self, done: set[int], kept: Counter[str], rows: int | None) -> Iterator[Item]:
        """Yield about as many new items as would bring the `kept` rows to `rows`, or all if that is None."""
