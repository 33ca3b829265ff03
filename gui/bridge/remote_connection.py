"""The thread that follows an engine on another machine. It starts and stops nothing, and never gives up."""

import contextlib

from greenroom.core.client import Client, GreenroomError, StoppingEvent, UnavailableError
from greenroom.core.client.remote import RemoteEngine, exposure
from greenroom.core.common.home import Home

from .connection import POLL_SECONDS, ConnectionState, Follower, OnEvent, OnLink

_STOPPED = "The engine at {} was stopped. Start it on its own machine, with `greenroom serve`."


class RemoteConnectionThread(Follower):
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
