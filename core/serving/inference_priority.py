"""Pause training so that interactive requests get the device first."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

MOST_SAVED_SECONDS = 5.0
REST_RATIO = 0.5
"""While a reply is being written, a trainer on a GPU rests for this part of the time that it has just worked."""
_SLICE_SECONDS = 0.02
"""The least work between two rests. In shorter ones, a decoding step would seldom have the device to itself."""
_MOST_REST_SECONDS = 1.0


class InferencePriority:
    """Gives replies priority. The trainer yields at most a second for each that it works, so it cannot starve."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._claims: dict[object, bool] = {}
        """For each request, whether it is still waiting for its first token."""
        self._saved = MOST_SAVED_SECONDS
        self._working_since = self._slice_began = clock()

    @property
    def is_claimed(self) -> bool:
        return bool(self._claims)

    @contextlib.contextmanager
    def claim(self) -> Iterator[Callable[[], None]]:
        """Claim the device for one reply. Yields a function to call at its first token."""
        ticket = object()

        def on_first_token() -> None:
            with self._changed:
                if ticket in self._claims:
                    self._claims[ticket] = False
                self._changed.notify_all()

        with self._changed:
            self._claims[ticket] = True
        try:
            yield on_first_token
        finally:
            with self._changed:
                del self._claims[ticket]
                self._changed.notify_all()

    def give_way(self, finish_gpu_work: Callable[[], None] | None = None) -> None:
        """Wait for first tokens, and on a GPU take turns with replies. For the trainer, between layers.

        There, each of a reply's many kernels would wait for one of the trainer's long ones. On the processor the
        system shares the cores fairly. `finish_gpu_work` waits for what has been queued, which would fill the rest.
        """
        if not self._claims:
            self._slice_began = self._clock()
            return
        if finish_gpu_work:
            finish_gpu_work()
        with self._changed:
            stopped = self._clock()
            saved = min(MOST_SAVED_SECONDS, self._saved + stopped - self._working_since)
            self._changed.wait_for(lambda: not any(self._claims.values()), max(0, saved))
            worked, waited = stopped - self._slice_began, self._clock() - stopped
            if finish_gpu_work and worked >= _SLICE_SECONDS:
                rest = min(REST_RATIO * worked, _MOST_REST_SECONDS, saved - waited)
                self._changed.wait_for(lambda: not self._claims, max(0, rest))
            self._working_since = self._clock()
            self._slice_began = self._working_since - (worked if worked < _SLICE_SECONDS else 0)
            self._saved = saved - (self._working_since - stopped)
