"""Which batches, or trace sets, are running. It is never stored, so a killed engine leaves none that seems to run."""

import contextlib
import threading
from collections.abc import Iterator

from ..common.errors import ConflictError
from ..common.operation import OperationContext


class ActiveJobs:
    def __init__(self) -> None:
        self._changes = threading.Condition()
        self._tasks: dict[int, OperationContext] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._tasks

    @contextlib.contextmanager
    def idle(self, number: int, refusal: str) -> Iterator[None]:
        """Nothing starts meanwhile. Raises `refusal` if it is running."""
        with self._changes:
            # One that has been stopped has only its last requests to wind up.
            while task := self._tasks.get(number):
                if not task.stop.is_set():
                    raise ConflictError(refusal)
                self._changes.wait()
            yield

    @contextlib.contextmanager
    def claim(self, number: int, task: OperationContext, refusal: str) -> Iterator[None]:
        with self.idle(number, refusal):
            self._tasks[number] = task
        try:
            yield
        finally:
            with self._changes:
                del self._tasks[number]
                self._changes.notify_all()

    def stop(self, number: int) -> None:
        """Whoever began it. Returns once it has stopped."""
        with self._changes:
            if task := self._tasks.get(number):
                task.stop.set()
                self._changes.wait_for(lambda: self._tasks.get(number) is not task)
