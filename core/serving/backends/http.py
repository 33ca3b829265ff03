"""The HTTP client for other servers. Every request runs on one shared event loop, and can be stopped at any point.

A blocking read could not be woken. On a loop, cancelling closes the connection and so frees the server's slot.
"""

import asyncio
import contextlib
import functools
import json
import math
import ssl
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import urlsplit

import httpx

from ...common.hosts import is_loopback

CONNECT_SECONDS = 5
MOST_BYTES = 16 * 2**20
_POLL_SECONDS = 0.05
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_starting = threading.Lock()

Listener = Callable[[bytes], bool]
"""Takes each line of a response, and returns True once it needs no more. It runs on the loop, so must not block."""


class HttpError(Exception):
    """A failed request. Its message reads on from the server's name, and `said` is the server's own."""

    def __init__(
        self, what: str, said: str = "", *, status: int | None = None, passing: bool = False, wait: float | None = None
    ) -> None:
        super().__init__(what)
        self.said = said
        self.status = status
        """None if the server gave none: it is unreachable, or broke off."""
        self.passing = passing
        """Whether the same request might succeed a moment later."""
        self.wait = wait
        """Retry-After, in seconds."""


class SilenceError(HttpError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"was silent for {seconds:g} s")


def exchange(
    url: str,
    key: str | None,
    body: object,
    check: Callable[[], None],
    silence: float,
    listener: Listener | None = None,
    most_bytes: int = MOST_BYTES,
) -> bytes:
    """POST `body`, or GET without one, and return the response's body.

    `check` is called throughout on this thread, and raises to end the request. `silence` is the read time-out.
    """
    check()
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    content = None if body is None else json.dumps(body)
    try:
        return _run(_request(url, headers, content, silence, listener, most_bytes), check)
    except httpx.ConnectTimeout:
        raise HttpError("cannot be reached") from None
    except httpx.TimeoutException:
        raise SilenceError(silence) from None
    except (httpx.ConnectError, httpx.ProxyError, httpx.InvalidURL, UnicodeError, ImportError) as error:
        # The last is httpx's word for a SOCKS proxy that it has no library for.
        raise HttpError("cannot be reached", _root_cause(error)) from None
    except (httpx.RequestError, ssl.SSLError):
        raise HttpError("dropped the connection", passing=True) from None


def _run(request: Coroutine[Any, Any, bytes], check: Callable[[], None]) -> bytes:
    """Run a request on the shared loop. It has ended by the time this returns or raises."""
    stop: Future[None] = Future()

    async def until_stopped() -> bytes:
        task = asyncio.ensure_future(request)
        asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
        return await task

    with _starting:
        loop = _loop()
    outcome = asyncio.run_coroutine_threadsafe(until_stopped(), loop)
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            check()
    except BaseException:
        stop.set_result(None)
        wait([outcome])
        raise
    return outcome.result()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="http client", daemon=True).start()
    return loop


@functools.cache
def _client(*, proxied: bool) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        verify=httpx.create_ssl_context(),
        trust_env=proxied,
        # No cap, or a probe would wait behind replies. No reuse, or a closed idle connection would mark a server down.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        # Cookies ignore ports, so one server's would be sent to another on the same machine.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


async def _request(
    url: str, headers: dict[str, str], content: str | None, silence: float, listener: Listener | None, most_bytes: int
) -> bytes:
    client, method = _client(proxied=not is_local(url)), "GET" if content is None else "POST"
    timeout = httpx.Timeout(silence, connect=min(silence, CONNECT_SECONDS))
    async with client.stream(method, url, content=content, headers=headers, timeout=timeout) as response:
        listening, pending, whole = listener if response.is_success else None, b"", bytearray()
        async for chunk in response.aiter_bytes():
            if listening:
                # As bytes, since text would also be split at U+2028 and its kin inside a reply.
                *lines, pending = (pending + chunk).split(b"\n")
                if any(map(listening, lines)):
                    return b""
            else:
                whole += chunk
            if len(pending or whole) > most_bytes:
                raise HttpError("sent an answer that is far too large")
        if not response.is_success:
            raise _refusal(response, bytes(whole))
        if listening:
            listening(pending)
        return pending or bytes(whole)


def _refusal(response: httpx.Response, body: bytes) -> HttpError:
    status, said = response.status_code, ""
    with contextlib.suppress(ValueError, RecursionError):
        said = complaint_in(json.loads(body))
    if not said and response.headers.get("content-type", "").startswith("text/plain"):
        said = body.decode(errors="replace")
    delay = seconds_until(response.headers.get("retry-after", ""), time.time())
    return HttpError(f"answered {status}", said, status=status, passing=status in _PASSING_STATUSES, wait=delay)


def complaint_in(body: object) -> str:
    """Return the message of an error body, in any of the shapes that servers give it."""
    if isinstance(body, dict):
        return complaint_in(body.get("error") or body.get("message") or body.get("detail"))
    return str(body or "")


def seconds_until(retry_after: str, now: float) -> float | None:
    """Parse a Retry-After header, which holds seconds or a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - now
        except (ValueError, OverflowError):
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    return "the connection was refused" if isinstance(error, ConnectionRefusedError) else str(error)


def is_local(url: str) -> bool:
    """Say whether a URL is on loopback. A proxy named in the environment must not see such traffic."""
    return is_loopback(urlsplit(url).hostname or "")
