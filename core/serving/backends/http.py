"""One HTTP request to a backend, which can be stopped at any point."""

import asyncio
import contextlib
import functools
import json
import math
import ssl
import time
from collections.abc import Callable, Coroutine
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx

from ...common.hosts import is_loopback

CONNECT_SECONDS = 5
MOST_BYTES = 16 * 2**20
_POLL_SECONDS = 0.05
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

Listener = Callable[[bytes], bool]
"""Hears each line of an answer, and returns True once it needs no more."""


class HttpError(Exception):
    """What went wrong, as words that follow the backend's name, with whatever the server said about it."""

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
    """POST, or GET without a body. `check` is called throughout, and raises to end the request."""
    check()
    # A blocking read could not be woken. On a loop, stopping closes the connection and so frees the server's slot.
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(_watched(_request(url, key, body, silence, listener, most_bytes), check))
    except httpx.ConnectTimeout:
        raise HttpError("cannot be reached") from None
    except httpx.TimeoutException:
        raise SilenceError(silence) from None
    except (httpx.ConnectError, httpx.ProxyError, httpx.InvalidURL, UnicodeError, ImportError) as error:
        # The last is httpx's word for a SOCKS proxy that it has no library for.
        raise HttpError("cannot be reached", _root_cause(error)) from None
    except (httpx.RequestError, ssl.SSLError):
        raise HttpError("dropped the connection", passing=True) from None
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


async def _watched(work: Coroutine[Any, Any, bytes], check: Callable[[], None]) -> bytes:
    request = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([request], timeout=_POLL_SECONDS))[0]:
            check()
        return request.result()
    finally:
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)


async def _request(
    url: str, key: str | None, body: object, silence: float, listener: Listener | None, most_bytes: int
) -> bytes:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    timeout = httpx.Timeout(silence, connect=min(silence, CONNECT_SECONDS))
    async with (
        httpx.AsyncClient(timeout=timeout, verify=_trust_store(), trust_env=not is_local(url)) as client,
        client.stream(method, url, content=content, headers=headers) as response,
    ):
        listening, pending = listener if response.is_success else None, b""
        async for chunk in response.aiter_bytes():
            pending += chunk
            if listening:
                # As bytes, since text would also be split at U+2028 and its kin inside a reply.
                *lines, pending = pending.split(b"\n")
                if any(map(listening, lines)):
                    return b""
            if len(pending) > most_bytes:
                raise HttpError("sent an answer that is far too large")
        if not response.is_success:
            raise _refusal(response, pending)
        if listening:
            listening(pending)
        return pending


def _refusal(response: httpx.Response, body: bytes) -> HttpError:
    status, said = response.status_code, ""
    with contextlib.suppress(ValueError, RecursionError):
        said = complaint_in(json.loads(body))
    if not said and response.headers.get("content-type", "").startswith("text/plain"):
        said = body.decode(errors="replace")
    wait = seconds_until(response.headers.get("retry-after", ""), time.time())
    return HttpError(f"answered {status}", said, status=status, passing=status in _PASSING_STATUSES, wait=wait)


def complaint_in(body: object) -> str:
    """The message of an error, in any of the shapes that servers give it."""
    if isinstance(body, dict):
        return complaint_in(body.get("error") or body.get("message") or body.get("detail"))
    return str(body or "")


def seconds_until(retry_after: str, now: float) -> float | None:
    """The header holds seconds, or a date."""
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


@functools.cache
def _trust_store() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def is_local(url: str) -> bool:
    """A proxy named in the environment is for the world outside, and must not see this machine's traffic."""
    return is_loopback(urlsplit(url).hostname or "")
