"""HTTP to the engine: errors as exceptions, server-sent events, progress and cancelling."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

import httpx

from ..common.errors import CancelledError, GreenroomError, UnauthorizedError, UnavailableError, error_from_json
from ..common.operation import Delta, Progress
from ..common.records import Record
from ..common.units import MB
from .remote import TOKEN_SOURCE, TOKEN_VARIABLE

R = TypeVar("R", bound=Record)
OnProgress = Callable[[Progress], None]
OnDelta = Callable[[Delta], None]
SILENCE_SECONDS = 20


class Cancel:
    """Cancels a long call: pass one to the call, then call `cancel()` from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._action: Callable[[], None] | None = None
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            action, self._action = self._action, None
        if action:
            # Work that has just ended, or whose engine has, needs no stopping.
            with contextlib.suppress(GreenroomError, OSError):
                action()

    def _arm(self, action: Callable[[], None]) -> None:
        with self._lock:
            self._action = action
        if self.cancelled:
            self.cancel()


class Transport:
    def __init__(self, url: str, token: str, *, transient: bool, remote: bool = False) -> None:
        headers = {"Authorization": f"Bearer {token}"}
        if transient:
            headers["Greenroom-Transient"] = "1"
        self.url = url
        self.remote = remote
        # A tunnel can die without closing. An engine that lives sends its status every second.
        self.ping_timeout = httpx.Timeout(SILENCE_SECONDS if remote else None, connect=10)
        self._http = httpx.Client(
            base_url=url,
            headers=headers,
            # A load or a benchmark may rightly take hours.
            timeout=httpx.Timeout(None, connect=10),
            # No idle connections: the engine closes them, which would race with the next request.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # The token must not travel through a proxy named in the environment.
            trust_env=False,
            # Plain HTTP has no certificate to check, and loading the trust store is slow.
            verify=url.startswith("https:"),
        )

    def close(self) -> None:
        self._http.close()

    @contextlib.contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, f"/api{path}", **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._error_in(response)
                yield response
        except httpx.TransportError as error:
            raise self._lost(str(error).rstrip(".") or type(error).__name__) from None
        except RuntimeError:
            # The window closes its client when the engine goes, while calls may still be on their way.
            if self._http.is_closed:
                raise self._lost("this client has been closed") from None
            raise

    def _lost(self, cause: str) -> UnavailableError:
        if self.remote:
            return UnavailableError(
                f"Cannot reach the engine at {self.url} ({cause}). Is the tunnel up, and the engine running "
                "(`greenroom serve` on its machine)? To work on this machine instead, detach."
            )
        return UnavailableError(
            f"Lost contact with the engine at {self.url} ({cause}). "
            "Try again; logs/engine.log in Greenroom's home says why it stopped."
        )

    def not_an_engine(self, answer: str) -> UnavailableError:
        fix = " Check the address, and the port that the tunnel leads to." if self.remote else ""
        return UnavailableError(f"{self.url} answered {answer}, and not as Greenroom's engine does.{fix}")

    def _error_in(self, response: httpx.Response) -> GreenroomError:
        try:
            error = error_from_json(response.json()["error"])
        except (ValueError, KeyError, TypeError):
            return self.not_an_engine(str(response.status_code))
        if self.remote and isinstance(error, UnauthorizedError):
            return UnauthorizedError(
                f"The engine at {self.url} refused the token. {TOKEN_SOURCE}; "
                f"attach again with that, or set {TOKEN_VARIABLE}."
            )
        return error

    def call(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        with self._open(method, path, **_encode(body), **options) as response:
            return json.loads(response.read() or "null")

    def one(self, kind: type[R], method: str, path: str, body: Any = None) -> R:
        return kind.model_validate(self.call(method, path, body))

    def many(self, kind: type[R], method: str, path: str, body: Any = None) -> list[R]:
        return [kind.model_validate(item) for item in self.call(method, path, body)]

    def long(
        self, kind: type[R], path: str, body: Any, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> R:
        """Make a long request, as `operate` does, whose result is one record."""
        return kind.model_validate(self.operate(path, body, on_progress, cancel))

    def download(self, path: str, sink: BinaryIO) -> None:
        with self.getting(path) as response:
            sink.writelines(response.iter_bytes())

    def getting(self, path: str) -> contextlib.AbstractContextManager[httpx.Response]:
        """Open a GET response whose body is still to be read."""
        return self._open("GET", path)

    def operate(
        self,
        path: str,
        body: Any,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        on_delta: Callable[[Any], None] | None = None,
        delta: type[Delta] = Delta,
    ) -> Any:
        """Make a long request, relay its progress and deltas, and return its result."""
        with self._open("POST", path, **_encode(body, accept="text/event-stream")) as response:
            if cancel:
                operation = response.headers["Greenroom-Operation"]
                cancel._arm(lambda: self.call("POST", f"/operations/{operation}/stop"))
            for name, data in _frames(response):
                if name == "result":
                    return data
                if name == "error":
                    raise error_from_json(data)
                if name == "progress" and on_progress:
                    on_progress(Progress.model_validate(data))
                elif name == "delta" and on_delta:
                    on_delta(delta.model_validate(data))
        raise UnavailableError("The engine stopped before it had answered. Try again.")

    def listen(self, path: str, cancel: Cancel | None) -> Iterator[Any]:
        """Yield each frame of an event stream, until the engine closes it or `cancel` is used."""
        try:
            with self._open("GET", path, timeout=self.ping_timeout) as response:
                if cancel:
                    connection = response.extensions["network_stream"].get_extra_info("socket")
                    # Closing a socket would not wake the thread that is reading it.
                    cancel._arm(lambda: connection.shutdown(socket.SHUT_RDWR))
                for _, data in _frames(response):
                    yield data
        except UnavailableError:
            if not (cancel and cancel.cancelled):
                raise


def _encode(body: Any, accept: str = "application/json") -> dict[str, Any]:
    if body is None:
        return {}
    # Escaped to ASCII, so that text which is not valid Unicode reaches the engine and gets its message.
    return {"content": json.dumps(body, default=str), "headers": {"Content-Type": "application/json", "Accept": accept}}


def _frames(response: httpx.Response) -> Iterator[tuple[str, Any]]:
    # Split as bytes: text-mode line splitting also breaks at U+2028 and its kin inside a reply.
    pending, name = b"", ""
    for chunk in response.iter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"event: "):
                name = line[7:].decode()
            elif line.startswith(b"data: "):
                yield name, json.loads(line[6:])


_REPORT_BYTES = 4 * MB


class ByteProgress:
    """Counts bytes, reports now and then, and raises once the work is cancelled."""

    def __init__(self, message: str, total: int, on_progress: OnProgress | None, cancel: Cancel | None) -> None:
        self._message, self._total, self._on_progress, self._cancel = message, total, on_progress, cancel
        self._done, self._reported = 0, -_REPORT_BYTES

    def add(self, count: int) -> None:
        self._done += count
        if self._on_progress and self._done - self._reported >= _REPORT_BYTES:
            self._reported = self._done
            self._on_progress(Progress(message=self._message, done=min(self._done, self._total), total=self._total))
        if self._cancel and self._cancel.cancelled:
            raise CancelledError("Cancelled.")
