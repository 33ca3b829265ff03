"""Where a request waits whose adapter does not fit yet, since replies under way on its base will free memory."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..models.bases import BaseKey
from ..schema.errors import DoesNotFitError
from ..schema.task import Task

T = TypeVar("T")
PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.01


class Lobby:
    def __init__(self) -> None:
        self._replies: dict[BaseKey, set[object]] = defaultdict(set)

    @contextlib.contextmanager
    def replying(self, base: BaseKey) -> Iterator[None]:
        self._replies[base].add(ticket := object())
        try:
            yield
        finally:
            self._replies[base].remove(ticket)

    def admit(self, base: BaseKey, lease: Callable[[], T], task: Task) -> T:
        deadline, replies = time.monotonic() + PATIENCE_SECONDS, self._replies[base]
        while True:
            awaited = replies.copy()
            try:
                return lease()
            except DoesNotFitError:
                awaited |= replies.copy()
                if not awaited or time.monotonic() > deadline:
                    raise
            task.report("Waiting for memory")
            while awaited <= replies.copy() and time.monotonic() <= deadline:
                time.sleep(_POLL_SECONDS)
                task.check()
