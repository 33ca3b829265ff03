"""Sample the engine's status once a second, and run the idle time-out and the backends' probes."""

import logging
import threading
import time
from collections import deque

from ..models.hub import Hub
from ..models.pool import ModelPool
from ..schema.events import ActivityEvent, Event, StatusEvent
from ..schema.status import Sample, Status
from ..store.events import EventBus
from .backends.local import LocalBackend
from .backends.registry import BackendRegistry

log = logging.getLogger(__name__)
INTERVAL = 1.0
HISTORY = 300


class Monitor:
    def __init__(
        self, feed: EventBus, hub: Hub, pool: ModelPool, local_backend: LocalBackend, backends: BackendRegistry
    ) -> None:
        self._feed = feed
        self._hub = hub
        self._pool = pool
        self._local_backend = local_backend
        self._backends = backends
        self._history: deque[Sample] = deque(maxlen=HISTORY)
        self._speed = 0.0
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def status(self) -> Status:
        devices, bases, loaded = self._pool.describe()
        return Status(
            time=time.time(),
            devices=devices,
            bases=bases,
            loaded=loaded,
            downloads=self._hub.downloads(),
            backends=self._backends.describe(),
            tokens_per_second=self._speed,
        )

    def history(self) -> list[Sample]:
        return list(self._history.copy())

    def _on_event(self, event: Event) -> None:
        if isinstance(event, ActivityEvent):
            self._wake.set()

    def _tokens(self) -> int:
        return self._local_backend.tokens_generated + self._backends.tokens_generated

    def _run(self) -> None:
        then, counted = time.monotonic(), self._tokens()
        with self._feed.listening(self._on_event):
            while not self._closed:
                self._wake.wait(then + INTERVAL - time.monotonic())
                self._wake.clear()
                now, count = time.monotonic(), self._tokens()
                if beat := now >= then + INTERVAL:
                    self._speed, then, counted = (count - counted) / (now - then), now, count
                try:
                    self._pool.expire()
                    self._backends.tend()
                    status = self.status()
                except Exception:
                    log.exception("Could not take a reading")
                    continue
                if beat:
                    self._history.append(Sample.of(status))
                self._feed.publish(StatusEvent(status=status))
