"""The threads that follow the engine's event stream: one for the home's own engine, one for a remote engine."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from greenroom.core.client import Cancel, Client, EngineInfo, Event, GreenroomError, StoppingEvent, UnavailableError
from greenroom.core.client.remote import RemoteEngine, exposure
from greenroom.core.common.home import Home

CRASH_LIMIT = 3
CRASH_WINDOW_SECONDS = 60
RETRY_SECONDS = 0.5
POLL_SECONDS = 1.0


@dataclass(frozen=True)
class ConnectionState:
    state: Literal["starting", "connected", "restarting", "stopped", "failed", "unreachable"]
    client: Client | None = None
    cause: str = ""
    warnings: list[str] = field(default_factory=list)
    engine: EngineInfo | None = None
    """Set for a remote engine only."""


OnLink = Callable[[ConnectionState], None]
OnEvent = Callable[[Event], None]


class EventThread(threading.Thread):
    """A thread that follows an engine's events. Its callbacks run on the thread itself."""

    def __init__(self, home: Home, on_link: OnLink, on_event: OnEvent) -> None:
        super().__init__(name="window-events", daemon=True)
        self._home, self._on_link, self._on_event = home, on_link, on_event
        self._cancel = Cancel()
        self._wake = threading.Event()

    def end(self) -> None:
        self._cancel.cancel()
        self._wake.set()


class ConnectionThread(EventThread):
    """Finds or starts the home's engine, and restarts it after a crash."""

    def __init__(self, home: Home, on_link: OnLink, on_event: OnEvent) -> None:
        super().__init__(home, on_link, on_event)
        self._may_start = True
        self._attached = False
        self._crashes: list[float] = []

    def start_engine(self) -> None:
        self._crashes = []
        self._may_start = True
        self._wake.set()

    def run(self) -> None:
        while not self._cancel.cancelled:
            starting = self._may_start
            try:
                with Client.connect(self._home.root, start=starting, transient=True) as client:
                    self._follow(client)
            except Exception as error:  # Whatever it was, the window must hear of it, and this thread must go on.
                # With no wish to start one, an engine that is absent is no news.
                if starting or self._attached:
                    self._count_crash(error)
            self._attached = False
            self._wake.wait(RETRY_SECONDS if self._may_start else POLL_SECONDS)
            self._wake.clear()

    def _follow(self, client: Client) -> None:
        """Relay events. Returns if the stream ended for a harmless reason, and raises if the engine has gone."""
        warnings = client.mismatches()
        with contextlib.suppress(GreenroomError):
            for event in client.events(self._cancel):
                if not self._attached:
                    # Only now, so that nothing happens unseen between a fetch and the stream's start.
                    self._attached = self._may_start = True
                    self._on_link(ConnectionState("connected", client, warnings=warnings))
                if isinstance(event, StoppingEvent):
                    self._may_start = False
                    self._on_link(ConnectionState("stopped"))
                    return
                self._on_event(event)
        if not self._cancel.cancelled:
            # An engine that still answers only cut off a slow reader.
            client.info()
            self._on_link(ConnectionState("starting"))

    def _count_crash(self, error: Exception) -> None:
        now = time.monotonic()
        self._crashes = [*(then for then in self._crashes if now - then < CRASH_WINDOW_SECONDS), now]
        self._may_start = len(self._crashes) < CRASH_LIMIT
        crashing = "The engine keeps stopping, so it has not been started again."
        cause = f"{crashing}\n{self._last_output()}" if self._attached else str(error)
        self._on_link(ConnectionState("restarting" if self._may_start else "failed", cause=cause))

    def _last_output(self) -> str:
        said: list[str] = []
        with contextlib.suppress(OSError):
            said = (self._home.logs / "console.log").read_text(encoding="utf-8", errors="replace").strip().splitlines()
        cause = f"Its last output was: {said[-1][:300]}" if said else "It left no message, as when memory runs out."
        return f"{cause}\nIts logs are in {self._home.logs}."


_STOPPED = "The engine at {} was stopped. Start it on its own machine, with `greenroom serve`."


class RemoteConnectionThread(EventThread):
    """Follows an engine on another machine. It starts and stops nothing, and never gives up."""

    def __init__(self, home: Home, remote: RemoteEngine, on_link: OnLink, on_event: OnEvent) -> None:
        super().__init__(home, on_link, on_event)
        self._remote = remote
        self._told: ConnectionState | None = None
        self._stopped = False

    def run(self) -> None:
        while not self._cancel.cancelled:
            try:
                with Client(self._remote.url, self._remote.token, remote=True) as client:
                    self._follow(client)
            except Exception as error:  # Whatever it was, the window must hear of it, and this thread must go on.
                # The silence after a stop has its explanation already.
                if not (self._stopped and isinstance(error, UnavailableError)):
                    self._tell(ConnectionState("unreachable", cause=str(error)))
                self._take_new_token()
            self._wake.wait(POLL_SECONDS)

    def _follow(self, client: Client) -> None:
        """Relay events. Returns when the stream ends, and raises if there is no engine to read one from."""
        info = client.info()
        warnings = [*exposure(client.url), *client.mismatches()]
        connected = ConnectionState("connected", client, warnings=warnings, engine=info)
        for event in client.events(self._cancel):
            # Only now, so that nothing happens unseen between a fetch and the stream's start.
            if self._told is not connected:
                self._stopped = False
                self._tell(connected)
            if isinstance(event, StoppingEvent):
                self._stopped = True
                self._tell(ConnectionState("unreachable", cause=_STOPPED.format(client.url)))
                return
            self._on_event(event)
        self._tell(ConnectionState("starting"))

    def _tell(self, link: ConnectionState) -> None:
        # Pages redraw at each change, so a failure that goes on is told once.
        if link != self._told:
            self._told = link
            self._on_link(link)

    def _take_new_token(self) -> None:
        """Reread the token, which `greenroom attach` may have renewed. A change of engine is for the next window."""
        with contextlib.suppress(GreenroomError):
            if (chosen := RemoteEngine.chosen(self._home)) and chosen.url == self._remote.url:
                self._remote = chosen
