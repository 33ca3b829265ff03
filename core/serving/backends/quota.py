"""Rate limiting: keep the requests to one backend within its provider's quota.

Windows slide, and a request counts from before it is sent until a whole window after its end. So the limit holds
wherever the provider's own minutes and days begin, and whenever in that time it counts the request.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from ...common.errors import InvalidInputError, UnavailableError
from ...common.operation import OperationContext
from ...common.units import format_duration
from ...schema.backends import BackendSetup
from ...schema.budget import CapReachedError
from ...store.tables.backends import DAY, QuotaStore
from ..metering import MeteredCall

MINUTE = 60
WAITING = "Waiting for the quota of"
_POLL_SECONDS = 0.05


class _Window:
    """A sliding window of the requests that have ended."""

    def __init__(self, seconds: float, earlier: list[tuple[float, int]]) -> None:
        self._seconds = seconds
        self._entries = deque(earlier)
        self._tokens = sum(tokens for _, tokens in earlier)

    def add(self, ended: float, tokens: int) -> None:
        self._entries.append((ended, tokens))
        self._tokens += tokens

    def use(self, now: float) -> tuple[int, int]:
        while self._entries and self._entries[0][0] + self._seconds < now:
            self._tokens -= self._entries.popleft()[1]
        return len(self._entries), self._tokens

    def takes(self, now: float, more: tuple[int, int], limits: tuple[int, int]) -> bool:
        """Say whether `more` (requests, tokens) stays within the limits. A limit of 0 is none."""
        return all(not limit or a + b <= limit for a, b, limit in zip(self.use(now), more, limits, strict=True))

    def seconds_until_it_takes(self, now: float, tokens: int, limits: tuple[int, int]) -> float:
        rest = _Window(self._seconds, list(self._entries))
        for ended, _ in self._entries:
            if rest.takes(ended + self._seconds + 1, (1, tokens), limits):
                return ended + self._seconds + 1 - now
        return self._seconds


class Quota:
    def __init__(
        self, name: str, earlier: list[tuple[float, int]], store: QuotaStore, clock: Callable[[], float]
    ) -> None:
        self._name, self._store, self._clock = name, store, clock
        self._minute, self._day = _Window(MINUTE, earlier), _Window(DAY, earlier)
        self._changed = threading.Condition()
        self._under_way: list[int] = []
        """The tokens reserved for each request in flight."""
        self._line: deque[object] = deque()

    def last_day(self) -> tuple[int, int]:
        """Return the requests and the tokens of the last 24 hours."""
        with self._changed:
            return self._day.use(self._clock())

    @contextlib.contextmanager
    def admit(
        self, call: MeteredCall, setup: Callable[[], BackendSetup], task: OperationContext, urgent: bool, patient: bool
    ) -> Iterator[None]:
        """Reserve quota for a call, waiting if `patient`, and ahead of others if `urgent`. `setup` may change."""
        if not setup().has_quota:
            yield
            return
        held = self._wait_for_room(call, setup, task, urgent, patient)
        entry = None
        try:
            entry = self._store.open(self._name, self._clock() + setup().timeout_seconds, held)
            yield
        finally:
            tokens = held if call.used is None else call.used.total
            with self._changed:
                self._under_way.remove(held)
                ended = self._clock()
                for window in (self._minute, self._day):
                    window.add(ended, tokens)
                self._changed.notify_all()
            if entry is not None:
                self._store.close(self._name, entry, ended, tokens)

    def _wait_for_room(
        self, call: MeteredCall, setup: Callable[[], BackendSetup], task: OperationContext, urgent: bool, patient: bool
    ) -> int:
        # In turn, or small requests would keep a large one out for ever.
        place, told = object(), False
        with self._changed:
            (self._line.appendleft if urgent else self._line.append)(place)
        try:
            while True:
                task.check()
                with self._changed:
                    first = self._line[0] is place
                    if first and (held := self._take(call, setup())) is not None:
                        return held
                    if first and not patient:
                        raise UnavailableError(f"{self._name} has no room in its quota just now.")
                    if told or not first:
                        self._changed.wait(_POLL_SECONDS)
                        continue
                told = True
                task.report(f"{WAITING} {self._name}")
        finally:
            with self._changed:
                self._line.remove(place)
                self._changed.notify_all()

    def _take(self, call: MeteredCall, setup: BackendSetup) -> int | None:
        """Reserve the call's tokens and return their number, or None if it must wait."""
        now, tokens = self._clock(), self._to_hold(call, setup)
        daily = (setup.requests_per_day, setup.tokens_per_day)
        if not self._day.takes(now, (1, tokens), daily):
            raise CapReachedError(self._spent(now, tokens, daily))
        more = (len(self._under_way) + 1, sum(self._under_way) + tokens)
        by_minute = (setup.requests_per_minute, setup.tokens_per_minute)
        if not (self._day.takes(now, more, daily) and self._minute.takes(now, more, by_minute)):
            return None
        self._under_way.append(tokens)
        return tokens

    def _to_hold(self, call: MeteredCall, setup: BackendSetup) -> int:
        """Return the tokens to reserve. A request that only might exceed a limit takes all of it, and goes alone."""
        limits = {"minute": setup.tokens_per_minute, "day": setup.tokens_per_day}
        for span, limit in limits.items():
            if 0 < limit < call.likely_tokens:
                raise InvalidInputError(
                    f"This request may take about {call.likely_tokens:,} tokens, and {self._name} allows {limit:,} a "
                    f"{span}. Ask for less, or raise that with `greenroom backend edit {self._name} "
                    f"--tokens-per-{span} N`."
                )
        return min([call.most.total, *filter(None, limits.values())])

    def _spent(self, now: float, tokens: int, daily: tuple[int, int]) -> str:
        requests, used = self._day.use(now)
        what, count, limit = (
            ("requests", requests, daily[0]) if 0 < daily[0] <= requests else ("tokens", used, daily[1])
        )
        wait = format_duration(self._day.seconds_until_it_takes(now, tokens, daily))
        return (
            f"The daily quota of {self._name} is spent: {count:,} of {limit:,} {what} in the last 24 hours. There is "
            f"room again in {wait}, or raise it with `greenroom backend edit {self._name} --{what}-per-day N`."
        )
