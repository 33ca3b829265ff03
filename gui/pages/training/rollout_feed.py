"""A page of what the model wrote in a run, kept fresh unless the reader is in the middle of it."""

import time
from collections.abc import Callable
from typing import Any

from greenroom.core.client import Client, Rollout, RolloutPage

from ...bridge.calls import Bridge
from ...observe import Observable

PAGE_ROWS = 100
# A search reads every rollout, so a slow one is repeated seldom enough to leave the run its time.
REST_FACTOR = 10


class RolloutFeed(Observable):
    """Fetches rollouts. `reading` says whether new rows would move something that the user is looking at."""

    def __init__(self, bridge: Bridge, reading: Callable[[], bool]) -> None:
        super().__init__()
        self._bridge, self._reading = bridge, reading
        self.run: int | None = None
        self.query: dict[str, Any] = {}
        self.rollouts: list[Rollout] | None = None
        """None until the first answer."""
        self.page = self.total = self.unseen = 0
        self.error = ""
        self._rested_at = 0.0
        self._busy = False

    @property
    def ready(self) -> bool:
        return not self._busy and time.monotonic() >= self._rested_at

    def ask(self, run: int | None, query: dict[str, Any]) -> None:
        if run != self.run:
            self.rollouts, self.total, self.unseen, self.page = None, 0, 0, 0
            self.changed.emit()
        self.run, self.query = run, query
        self._fetch(0, self._replace)

    def switch_to(self, page: int) -> None:
        self._fetch(page, self._turned)

    def poll(self) -> None:
        self._fetch(0, self._polled)

    def _fetch(self, page: int, take: Callable[[int, RolloutPage], None]) -> None:
        run, query, known, began = self.run, self.query, self.total, time.monotonic()
        if run is None:
            return

        def work(client: Client) -> RolloutPage:
            # Rows that came since would push the ones just read onto the next page.
            shifted = take == self._turned and query["order"] == "newest"
            arrived = max(client.rollouts(run, **query, limit=1).total - known, 0) if shifted else 0
            return client.rollouts(run, **query, offset=page * PAGE_ROWS + arrived, limit=PAGE_ROWS)

        def done(found: RolloutPage) -> None:
            now = time.monotonic()
            self._busy, self._rested_at, self.error = False, now + (now - began) * REST_FACTOR, ""
            take(page, found)
            self.changed.emit()

        self._busy = True
        self._bridge.call(work, done, self._failed, key=self)

    def _replace(self, page: int, found: RolloutPage) -> None:
        self.page, self.rollouts, self.total, self.unseen = page, found.rollouts, found.total, 0

    def _turned(self, page: int, found: RolloutPage) -> None:
        if self.query["order"] == "newest" and found.total >= self.total:
            self.page, self.rollouts, self.unseen = page, found.rollouts, found.total - self.total
        else:
            self._replace(page, found)

    def _polled(self, page: int, found: RolloutPage) -> None:
        # Fewer than before: a resumed run has dropped its last steps, and these rows may be among them.
        if self.rollouts and found.total >= self.total and (self.page or self._reading()):
            self.unseen = found.total - self.total
        else:
            self._replace(page, found)

    def _failed(self, message: str) -> None:
        self._busy, self.error = False, message
        self.changed.emit()
