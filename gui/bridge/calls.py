"""Runs client calls on background threads, and delivers their results and errors on the GUI thread."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypedDict, TypeVar

from PySide6.QtCore import QObject, Qt, Signal

from greenroom.core.client import Cancel, CancelledError, Client, Event, GreenroomError, Progress
from greenroom.core.client.remote import RemoteEngine
from greenroom.core.common.home import Home

from ..observe import Observable, Value
from .connection import ConnectionState, ConnectionThread, RemoteConnectionThread

T = TypeVar("T")
OnError = Callable[[str], object]
CLOSE_SECONDS = 5
_LEAST_SECONDS, _LEAST_SHARE, _AMPLE_SECONDS = 2, 0.1, 30
"""A pace is trusted once it has held for a little time and a share of the work, or for long."""

log = logging.getLogger(__name__)


class Hooks(TypedDict):
    on_progress: Callable[[Progress], None]
    cancel: Cancel


class BackgroundCall(Observable):
    """A long call in progress, with its latest report and a way to stop it."""

    def __init__(self, bridge: "Bridge", message: str) -> None:
        super().__init__()
        self._bridge = bridge
        self.cancel = Cancel()
        self.progress = Progress(message=message)
        self.running = True
        self.stopping = False
        self._marks: list[tuple[float, int]] = []
        """The time and the count at this part's first advance, and at its latest."""

    @property
    def hooks(self) -> Hooks:
        """Return the keyword arguments that tie a client's long call to this one."""
        return {"on_progress": self.report, "cancel": self.cancel}

    def report(self, progress: Progress) -> None:
        """Take a progress report from any thread."""
        self._bridge.post(partial(self._advance, progress))

    def _advance(self, progress: Progress) -> None:
        done, before = progress.done or 0, self.progress.done or 0
        if progress.total != self.progress.total or done < before:
            self._marks = []
        elif done > before:
            # The wait for the first item is mostly for a load, or for a run to give way.
            self._marks[1:] = [(time.monotonic(), done)]
        self.progress = progress
        self.changed.emit()

    @property
    def seconds_left(self) -> float | None:
        if len(self._marks) < 2 or not (total := self.progress.total):
            return None
        (began, start), (now, done) = self._marks
        seconds = now - began
        if seconds < (_LEAST_SECONDS if done - start >= _LEAST_SHARE * total else _AMPLE_SECONDS):
            return None
        return seconds * (total - done) / (done - start)

    def stop(self) -> None:
        if self.running and not self.stopping:
            self.stopping = True
            self.changed.emit()
            # Cancelling is itself a request to the engine.
            self._bridge.run(self.cancel.cancel, failed=log.debug)


class Bridge(QObject):
    """Runs calls to the engine. Callbacks and signals arrive on the GUI thread, and none after `close`."""

    event_received = Signal(object)
    """An event from the engine."""
    errored = Signal(str)
    """A failure that its caller has no better place for."""
    moved = Signal(object)
    """The user has chosen another engine: a `RemoteEngine`, or None for the home's own. A bridge keeps its first."""
    _posted = Signal(object)

    def __init__(self, home: Home, remote: RemoteEngine | None = None) -> None:
        super().__init__()
        self.home, self.remote = home, remote
        self.link = Value(ConnectionState("starting"))
        self._closed = False
        self._threads: set[threading.Thread] = set()
        self._jobs: set[BackgroundCall] = set()
        self._latest: dict[Hashable, threading.Thread] = {}
        self._posted.connect(self._deliver, Qt.ConnectionType.QueuedConnection)
        sinks = (self._on_link, self._on_event)
        self._stream = RemoteConnectionThread(home, remote, *sinks) if remote else ConnectionThread(home, *sinks)
        self._stream.start()

    def _on_link(self, link: ConnectionState) -> None:
        self.post(partial(self.link.set, link))

    def _on_event(self, event: Event) -> None:
        self.post(partial(self.event_received.emit, event))

    @property
    def connected(self) -> bool:
        return self.link.value.client is not None

    @property
    def machine(self) -> str:
        """Name the engine's machine, for use in a sentence."""
        return "the engine’s machine" if self.remote else "this machine"

    @property
    def place(self) -> str:
        """Name the engine by its address and, since tunnels' addresses look alike, by its machine once known."""
        if self.remote is None:
            return self.machine
        address, engine = self.remote.url.removeprefix("http://"), self.link.value.engine
        return f"{engine.machine} ({address})" if engine and engine.machine else address

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the window's thread."""
        if not self._closed:
            self._posted.emit(action)

    def _deliver(self, action: Callable[[], object]) -> None:
        if not self._closed:
            action()

    def start_engine(self) -> None:
        if isinstance(self._stream, ConnectionThread):
            self.link.set(ConnectionState("starting"))
            self._stream.start_engine()

    def call(
        self,
        work: Callable[[Client], T],
        done: Callable[[T], object] | None = None,
        failed: OnError | None = None,
        *,
        key: Hashable | None = None,
        always: Callable[[], object] | None = None,
    ) -> None:
        """Run `work`, which must touch no widget, in the background.

        Of calls with one `key` only the newest is answered, and a cancelled call is neither done nor failed.
        `always` comes first, however it ended.
        """
        client = self.link.value.client

        def with_client() -> T:
            if client is None:
                state = "cannot be reached" if self.remote else "is not running"
                raise GreenroomError(f"The engine {state}. Try again once it {'can' if self.remote else 'is'}.")
            return work(client)

        self.run(with_client, done, failed, key=key, always=always)

    def run(
        self,
        work: Callable[[], T],
        done: Callable[[T], object] | None = None,
        failed: OnError | None = None,
        *,
        key: Hashable | None = None,
        always: Callable[[], object] | None = None,
    ) -> None:
        """Run `work` as `call` does, but without a client."""

        def finish(outcome: Callable[[], object] | None) -> None:
            # Joined here so that the callbacks, and the widgets that they hold, are let go on this thread.
            thread.join()
            self._threads.discard(thread)
            if always:
                always()
            if key is not None:
                if self._latest.get(key) is not thread:
                    return
                del self._latest[key]
            if outcome:
                outcome()

        def run() -> None:
            outcome: Callable[[], object] | None
            try:
                result = work()
                outcome = partial(done, result) if done else None
            except CancelledError:
                outcome = None
            except GreenroomError as error:
                outcome = partial(failed or self.errored.emit, str(error))
            except Exception as error:
                log.exception("A call to the engine failed")
                outcome = partial(failed or self.errored.emit, f"{type(error).__name__}: {error}")
            self.post(partial(finish, outcome))

        thread = threading.Thread(target=run, name="window-call", daemon=True)
        self._threads.add(thread)
        if key is not None:
            self._latest[key] = thread
        thread.start()

    def forget(self, key: Hashable) -> None:
        """Leave the call with this key unanswered."""
        self._latest.pop(key, None)

    def abandon(self, job: BackgroundCall | None, key: Hashable) -> None:
        """Stop a job that was started with this key, and leave it unanswered."""
        self.forget(key)
        if job:
            job.stop()

    def start(
        self,
        message: str,
        work: Callable[[Client, BackgroundCall], T],
        done: Callable[[T], object] | None = None,
        failed: OnError | None = None,
        *,
        key: Hashable | None = None,
    ) -> BackgroundCall:
        """Run `work` as `call` does, with progress reports and a way to stop it."""
        job = self._new_job(message)
        self.call(lambda client: work(client, job), done, failed, key=key, always=partial(self._end, job))
        return job

    def start_without_client(
        self, message: str, work: Callable[[BackgroundCall], T], done: Callable[[T], object], failed: OnError
    ) -> BackgroundCall:
        """Run `work` as `start` does, but without a client."""
        job = self._new_job(message)
        self.run(partial(work, job), done, failed, always=partial(self._end, job))
        return job

    def _new_job(self, message: str) -> BackgroundCall:
        self._jobs.add(job := BackgroundCall(self, message))
        return job

    def _end(self, job: BackgroundCall) -> None:
        self._jobs.discard(job)
        job.running = False
        job.changed.emit()

    def close(self) -> None:
        """Stop this window's own requests and end its stream. The engine decides whether to stop too."""
        self._closed = True
        for job in self._jobs:
            job.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        # The stream last, since the client closes with it.
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._stream.end()
        self._stream.join(CLOSE_SECONDS)
