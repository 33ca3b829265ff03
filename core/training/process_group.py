"""The workers that share a stage. Each knows a step's rows, learns from its part, and adds its gradients in."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class ProcessGroup:
    """Of one. In a larger one, every worker must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Every worker's result, by rank. If one is halted, all are."""
        return [work()]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Only the first does the work, and all get its result."""
        return self.all_gather(lambda: [work()] if self.is_rank0 else [])[0][0]

    def all_reduce_gradients(self, parameters: Sequence["torch.Tensor"]) -> None:
        """One worker's are whole already."""
