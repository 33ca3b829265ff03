"""Lets a person who is waiting for a first word have the device before a training job does."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

MOST_SAVED_SECONDS = 5.0


class RightOfWay:
    """The trainer earns a second of giving way for each second that it works, so requests cannot starve it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._claims: set[object] = set()
        self._saved = MOST_SAVED_SECONDS
        self._working_since = clock()

    @contextlib.contextmanager
    def claim(self) -> Iterator[Callable[[], None]]:
        """Yields a function that gives it up early."""
        ticket = object()

        def release() -> None:
            if ticket in self._claims:
                with self._changed:
                    self._claims.discard(ticket)
                    self._changed.notify_all()

        with self._changed:
            self._claims.add(ticket)
        try:
            yield release
        finally:
            release()

    def give_way(self) -> None:
        """For the trainer, between layers."""
        if not self._claims:
            return
        with self._changed:
            stopped = self._clock()
            self._saved = min(MOST_SAVED_SECONDS, self._saved + stopped - self._working_since)
            self._changed.wait_for(lambda: not self._claims, max(0, self._saved))
            self._working_since = self._clock()
            self._saved -= self._working_since - stopped
