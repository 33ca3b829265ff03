"""One WebSocket to a server, which is one episode there."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ....common.errors import GreenroomError, UnavailableError
from ....common.operation import abandonable
from ....common.units import MB
from ....serving.backends.http import is_local
from .options import OpenEnvOptions

POLL_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 1


class RefusedError(Exception):
    """The server's own error message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{message:.300} ({code:.40})")
        self.code = code


class _DownError(Exception):
    """It may be back soon."""


class Connection:
    def __init__(self, options: OpenEnvOptions, check: Callable[[], None]) -> None:
        """`check` raises to end a wait."""
        self._options, self._check = options, check
        self._name = f"The OpenEnv server at {options.url.partition('?')[0]}"
        self._socket: ClientConnection | None = None

    def reset(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Nothing has been played yet, so a server that is down or full can be waited for at no loss."""
        deadline, pause = time.monotonic() + self._options.wait_seconds, POLL_SECONDS / 4
        while True:
            try:
                self._socket = abandonable(self._connect, self._check, name="openenv", seconds=POLL_SECONDS)
                return self._exchange("reset", data)
            except _DownError as error:
                why, fix = str(error), "Start it"
            except RefusedError as error:
                if error.code != "CAPACITY_REACHED":
                    raise self.failure(f"refused to start an episode: {error}. Check the task and options.") from None
                why, fix = "is full", "Lower the option most_at_once"
            self.close()
            if time.monotonic() >= deadline:
                waited = f"after a wait of {self._options.wait_seconds:g} s"
                raise UnavailableError(f"{self._name} {why}, {waited}. {fix}, or raise the option wait_seconds.")
            time.sleep(pause)
            self._check()
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `RefusedError` among others."""
        try:
            return self._exchange("step", action)
        except _DownError as error:
            raise UnavailableError(f"{self._name} {error} during an episode. See its log.") from None

    def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            with contextlib.suppress(ConnectionClosed, OSError):
                socket.send(json.dumps({"type": "close"}))
            socket.close()

    def failure(self, what: str) -> GreenroomError:
        return GreenroomError(f"{self._name} {what}")

    def _connect(self) -> ClientConnection:
        url = self._options.url
        try:
            # No pings: a server that is busy with a slow step cannot answer them.
            socket = connect(
                url,
                legacy=True,
                proxy=None if is_local(url) else True,
                open_timeout=self._options.timeout_seconds,
                close_timeout=1,
                ping_interval=None,
                max_size=16 * MB,
            )
        except InvalidURI:
            raise self.failure("has no valid address. Correct the option url.") from None
        except (OSError, WebSocketException) as error:
            # A gateway answers 5xx while the server behind it restarts.
            if isinstance(error, InvalidStatus) and (status := error.response.status_code) < 500 and status != 429:
                raise self.failure(f"answered {status}, and offers no WebSocket. Check the option url.") from None
            raise _DownError(f"cannot be reached ({error})") from None
        with contextlib.ExitStack() as unwanted:
            # If the wait was given up meanwhile, nobody else would free the server's place.
            unwanted.callback(socket.close)
            self._check()
            unwanted.pop_all()
        return socket

    def _exchange(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        if not (socket := self._socket):
            raise _DownError("is not connected")
        # A full server says so and hangs up, perhaps before this is sent.
        with contextlib.suppress(ConnectionClosed, OSError):
            socket.send(json.dumps({"type": kind, "data": data}, default=str))
        text = self._receive(socket)
        try:
            match json.loads(text):
                case {"type": "observation", "data": {"observation": dict()} as answer}:
                    return dict(answer)
                case {"type": "error", "data": dict(error)}:
                    raise RefusedError(str(error.get("code")), _reasons(error))
        except (ValueError, RecursionError):
            pass
        raise self.failure(f"sent {text!r:.100}, which is not OpenEnv's protocol. Check the option url.")

    def _receive(self, socket: ClientConnection) -> str | bytes:
        seconds = self._options.timeout_seconds
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return socket.recv(POLL_SECONDS)
            except TimeoutError:
                self._check()
            except ConnectionClosed:
                raise _DownError("dropped the connection") from None
        raise UnavailableError(f"{self._name} gave no answer in {seconds:g} s. If it is slow, raise timeout_seconds.")


def _reasons(error: Mapping[str, Any]) -> str:
    """A validation error names its fields only in the details."""
    reasons = [str(error.get("message"))]
    for problem in error["errors"] if isinstance(error.get("errors"), list) else ():
        match problem:
            case {"loc": [*_, field], "msg": message}:
                reasons.append(f"{field}: {message}")
    return "; ".join(reasons)
