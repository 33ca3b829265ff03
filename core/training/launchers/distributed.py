"""The process group of several workers, over `torch.distributed`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from ..control import HaltedError
from ..process_group import ProcessGroup, T

TIMEOUT = timedelta(days=1)
"""Long, as a worker may wait for another's download or quota. The launcher notices one that has died."""


class WorkerLostError(Exception):
    """Another worker has gone. The launcher starts them all again."""


class DistributedGroup(ProcessGroup):
    """Runs collectives over torch's default process group.

    Only an adapter's gradients cross, once a step, so workers may differ in their micro-batches, which
    DistributedDataParallel and TRL's gathered figures would not allow.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        with _detecting_lost_workers():
            # NCCL would carry objects through the GPU.
            self._object_group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
            # NCCL takes its buffers at the first call, which after a backward pass might find no room.
            distributed.all_reduce(torch.zeros(1, device=device))

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        try:
            mine = [work()]
        except HaltedError:
            mine = []
        results: list[Any] = [None] * self.size
        with _detecting_lost_workers():
            distributed.all_gather_object(results, mine, self._object_group)
        if not all(results):
            raise HaltedError
        return [result for (result,) in results]

    def all_reduce_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        grads = [torch.zeros_like(one) if one.grad is None else one.grad for one in parameters]
        # The optimizer passes over a weight that no worker reached, where a gradient of zero would move it.
        reached = grads[0].new_tensor([one.grad is not None for one in parameters])
        flat = torch.cat([*(grad.flatten() for grad in grads), reached])
        with _detecting_lost_workers():
            distributed.all_reduce(flat)
        *sums, reached = flat.split([*(grad.numel() for grad in grads), len(grads)])
        for parameter, total, count in zip(parameters, sums, reached.tolist(), strict=True):
            parameter.grad = total.view_as(parameter).clone() if count else None


@contextlib.contextmanager
def _detecting_lost_workers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLostError(str(error)) from error
