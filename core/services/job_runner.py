"""Runs the items of a resumable job in threads: a batch, a trace set, data generation, judging or a benchmark.

A job stores each result as it comes, so it resumes by passing the runner only the items that have none.
"""

import contextlib
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from ..common.errors import CancelledError
from ..common.operation import OperationContext
from ..schema.budget import CapReachedError

Item = TypeVar("Item")
Result = TypeVar("Result")
_EVENT_SECONDS = 1.0


@dataclass
class JobRunner:
    """The thread pool, progress and failure limit of one pass over a job's pending items."""

    task: OperationContext
    describe: Callable[[int], str]
    """Makes the progress message from the number of items done."""
    done: int
    """Starts at the number of items that earlier passes finished."""
    total: int
    max_failures: int
    """Consecutive failures after which a job should stop trying a model."""
    on_change: Callable[[], object] = lambda: None
    """Called on progress, at most once a second."""
    report_seconds: float = 0
    """The least time between two progress reports."""
    cancel_on_error: bool = True
    """Whether an error such as a full disk stops `task`, and with it the requests in flight."""

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._failures: Counter[Hashable] = Counter()
        self._reported = self._announced = 0.0

    def run(
        self,
        items: Iterable[Item],
        work: Callable[[Item], Result],
        keep: Callable[[Item, Result], None],
        concurrency: int,
    ) -> None:
        """Call `work` on each item in a thread, and `keep` on this thread with each result as it comes.

        `items` is read lazily, as a thread falls free. After an error or a cancel no item starts, the results of
        those in flight are still kept, and then the error is raised.
        """
        finished = queue.SimpleQueue[Future[tuple[Item, Result]]]()
        errors: list[BaseException] = []
        in_flight = 0
        with ThreadPoolExecutor(concurrency, "job") as threads:
            with self._collecting(errors):
                for item in items:
                    self.task.check()
                    threads.submit(lambda one: (one, work(one)), item).add_done_callback(finished.put)
                    in_flight += 1
                    if in_flight == concurrency:
                        in_flight -= 1
                        keep(*finished.get().result())
            for _ in range(in_flight):
                with self._collecting(errors):
                    keep(*finished.get().result())
        if errors:
            raise next(filter(_is_fault, errors), errors[0])

    @contextlib.contextmanager
    def _collecting(self, errors: list[BaseException]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            errors.append(error)
            if self.cancel_on_error and _is_fault(error):
                self.task.stop.set()

    def advance(self, count: int = 0) -> None:
        """Count finished items and report progress, which is never throttled for a count of 0. Thread-safe."""
        with self._lock:
            self.done, now = self.done + count, time.monotonic()
            if count and now - self._reported < self.report_seconds:
                return
            self._reported = now
            self.task.report(self.describe(self.done), self.done, self.total)
            if now - self._announced >= _EVENT_SECONDS:
                self._announced = now
                self.on_change()

    def count_attempt(self, model: Hashable = None, *, failed: bool) -> bool:
        """Extend or reset a model's run of failures, and return whether it has just reached the limit. Thread-safe."""
        with self._lock:
            self._failures[model] = self._failures[model] + 1 if failed else 0
            return self._failures[model] == self.max_failures

    def is_failing(self, model: Hashable = None) -> bool:
        return self._failures[model] >= self.max_failures


def _is_fault(error: BaseException) -> bool:
    return not isinstance(error, CancelledError | CapReachedError)
