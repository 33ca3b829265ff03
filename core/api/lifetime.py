"""Track whether anything needs the engine. One that the window started stops when nothing does."""

import time
from collections.abc import Callable

START_GRACE = 60.0
QUIET_GRACE = 3.0
OTHER_CLIENT_GRACE = 600.0


class Lifetime:
    """Counts open requests and grace periods. Used from the event loop alone."""

    def __init__(self, has_work: Callable[[], bool], clock: Callable[[], float] = time.monotonic) -> None:
        self._has_work = has_work
        self._clock = clock
        self._open_requests = 0
        self._first_request_by = clock() + START_GRACE
        self._needed_until = 0.0
        self.stopping = False

    def begin(self) -> None:
        self._open_requests += 1
        self._first_request_by = 0.0

    def end(self, *, by_other_client: bool) -> None:
        """Count a request's end. Another client gets a longer grace, as a script is likely to be back."""
        self._open_requests -= 1
        self._extend(OTHER_CLIENT_GRACE if by_other_client else QUIET_GRACE)

    def _extend(self, seconds: float) -> None:
        self._needed_until = max(self._needed_until, self._clock() + seconds)

    def is_needed(self) -> bool:
        if self._open_requests or self._has_work():
            self._extend(QUIET_GRACE)
        return self._clock() < max(self._needed_until, self._first_request_by)
