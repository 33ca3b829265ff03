"""Middleware that checks each request's source, key and size, and counts who is using the engine."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..common.errors import ForbiddenError, GreenroomError, TooLargeError, UnauthorizedError
from ..common.hosts import is_loopback
from ..common.units import MB
from .errors import error_response, is_inference
from .keys import ApiKeys
from .lifetime import Lifetime

MOST_INFERENCE_BYTES = 16 * MB
MOST_CONTROL_BYTES = 128 * MB
# It goes to disk as it comes, where every other body is held in memory.
_UNLIMITED = "/api/uploads"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+?)\.?)(?::[0-9]*)?")


class RequestGuard:
    def __init__(self, app: ASGIApp, keys: ApiKeys, lifetime: Lifetime, *, host: str, exposed: bool) -> None:
        """`host` is the name that the engine listens on; it is `exposed` if that is not loopback."""
        self._app = app
        self._keys = keys
        self._lifetime = lifetime
        self._host = host.lower()
        self._exposed = exposed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        try:
            self._check_source(headers)
            self._check_key(headers, path)
            if path != _UNLIMITED:
                limit = MOST_INFERENCE_BYTES if is_inference(path) else MOST_CONTROL_BYTES
                receive = await _read_ahead(Request(scope, receive), limit)
        except GreenroomError as refusal:
            await error_response(refusal, path)(scope, receive, send)
            return
        except ClientDisconnect:
            return
        self._lifetime.begin()
        try:
            await self._app(scope, receive, send)
        finally:
            # Looking at the engine is no claim on it.
            self._lifetime.end(by_other_client=scope["method"] != "GET" and "greenroom-transient" not in headers)

    def _check_source(self, headers: Headers) -> None:
        """Check Host and Origin against DNS rebinding. Ports are not compared, as a tunnel has its own."""
        host = headers.get("host", "localhost").lower()
        name = (match[1] or match[2]) if (match := _HOST.fullmatch(host)) else ""
        ours = is_loopback(name) or name == self._host
        # An engine that was put on the network cannot know every name that leads to it.
        if not (ours or self._exposed):
            raise ForbiddenError(
                f"The engine listens on loopback and does not answer to the Host {host!r:.80}. "
                "Address it as 127.0.0.1 or localhost, or change the host setting."
            )
        origin = headers.get("origin")
        if origin is not None and not (ours and origin.lower() == f"http://{host}"):
            raise ForbiddenError(
                f"Web pages may not call the engine (Origin {origin!r:.80}). Call it from the page's server instead."
            )

    def _check_key(self, headers: Headers, path: str) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")

        def is_given(secret: str) -> bool:
            return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), secret.encode())

        if is_given(self._keys.token):
            return
        if is_inference(path):
            if not is_given(self._keys.inference):
                raise UnauthorizedError("Send `Authorization: Bearer KEY`, with the key that `greenroom api` prints.")
        elif is_given(self._keys.inference):
            raise ForbiddenError("The inference key opens /v1 only. Other routes want the token from engine.json.")
        else:
            raise UnauthorizedError("Send `Authorization: Bearer TOKEN`, with the token from engine.json.")


async def _read_ahead(request: Request, limit: int) -> Receive:
    """Read the body, which need not have declared its length, up to a limit. Returns a `receive` that replays it."""
    refusal = TooLargeError(f"The request's body is over the limit of {limit // MB} MB. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise refusal
    unread = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive
