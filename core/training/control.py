"""Pauses or cancels a running job, and lets chat run between its layers and micro-batches."""

from collections.abc import Callable
from typing import TypeVar

from ..common.operation import OperationContext, abandonable
from ..models import runtime
from ..schema.training import RunStatus
from ..serving.inference_priority import InferencePriority

T = TypeVar("T")
_POLL_SECONDS = 0.05


class HaltedError(Exception):
    """Raised to pause a job. The step in progress is abandoned, and the weights are those of the one before."""


class Control:
    def __init__(self, task: OperationContext, priority: InferencePriority) -> None:
        self.task = task
        self.halt_as: RunStatus | None = None
        """The status to take after a checkpoint, once asked to stop in a way that can be resumed."""
        self.finishing = False
        """Whether the stage's last step is done, so that it finishes before any halt."""
        self._priority = priority

    def check(self) -> None:
        self.task.check()
        if self.halt_as and not self.finishing:
            raise HaltedError

    @property
    def is_holding_up_chat(self) -> bool:
        return self._priority.is_claimed

    def between_layers(self, finish_gpu_work: Callable[[], None] | None) -> None:
        """Yield to chat, and stop if asked. Safe on any thread, as CUDA runs a backward pass on one of its own."""
        self._priority.give_way(finish_gpu_work)
        self.check()

    def between_batches(self) -> None:
        self.check()
        runtime.TORCH_STATE_LOCK.give_way()

    def wait_for(self, work: Callable[[], T]) -> T:
        """Run a user's code in a thread that a stop abandons, since it may never return."""
        with runtime.TORCH_STATE_LOCK.released():
            return abandonable(work, self.check, name="rewards", seconds=_POLL_SECONDS)
