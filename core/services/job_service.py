"""The base of the services for resumable jobs: lists stored jobs, and tracks and stops those that run."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ..common.errors import ConflictError
from ..common.operation import OperationContext
from ..schema.batches import Batch
from ..schema.generation import GenerationJob
from ..schema.traces import TraceSet

Job = TypeVar("Job", Batch, TraceSet, GenerationJob)


class JobService(Generic[Job]):
    """Tracks running jobs in memory only, so that a killed engine leaves none that seems to run."""

    def __init__(self, read_all: Callable[[], list[Job]], read: Callable[[int], Job]) -> None:
        self._read_all: Callable[[], list[Job]] = read_all
        self._read: Callable[[int], Job] = read
        self._changes = threading.Condition()
        self._tasks: dict[int, OperationContext] = {}

    def all(self) -> list[Job]:
        return list(map(self._with_status, self._read_all()))

    def get(self, number: int) -> Job:
        return self._with_status(self._read(number))

    def stop(self, number: int) -> Job:
        """Stop a job, whoever started it, and return once it has stopped."""
        with self._changes:
            if task := self._tasks.get(number):
                task.stop.set()
                self._changes.wait_for(lambda: self._tasks.get(number) is not task)
        return self.get(number)

    def _with_status(self, job: Job) -> Job:
        return job.model_copy(update={"status": "running"}) if job.id in self._tasks else job

    @contextlib.contextmanager
    def _idle(self, number: int, refusal: str) -> Iterator[None]:
        """Keep any job from starting meanwhile. Raise `refusal` as a conflict if this one is running."""
        with self._changes:
            # One that has been stopped has only its last requests to wind up.
            while task := self._tasks.get(number):
                if not task.stop.is_set():
                    raise ConflictError(refusal)
                self._changes.wait()
            yield

    @contextlib.contextmanager
    def _claim(self, number: int, task: OperationContext, refusal: str) -> Iterator[None]:
        with self._idle(number, refusal):
            self._tasks[number] = task
        try:
            yield
        finally:
            with self._changes:
                del self._tasks[number]
                self._changes.notify_all()
