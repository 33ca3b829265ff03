"""Collectives among a stage's workers. Each rank trains on a shard of the batch, and gradients are summed."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class ProcessGroup:
    """A group of one worker. In a larger group, every rank must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return the results by rank. If one is halted, all are."""
        return [work()]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only, and return its result on every rank."""
        return self.all_gather(lambda: [work()] if self.is_rank0 else [])[0][0]

    def all_reduce_gradients(self, parameters: Sequence["torch.Tensor"]) -> None:
        """Sum the gradients over all ranks. One worker's are complete already."""
