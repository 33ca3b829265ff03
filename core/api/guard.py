"""In front of every route: the token, and the count of who is using the engine."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..schema.errors import GreenroomError, UnauthorizedError
from .lifetime import Lifetime


def error_response(error: GreenroomError, status: int | None = None) -> JSONResponse:
    # A message may quote a file name that is not valid Unicode.
    message = str(error).encode(errors="replace").decode()
    return JSONResponse({"error": {"code": error.code, "message": message}}, status or error.http_status)


class Guard:
    def __init__(self, app: ASGIApp, token: str, lifetime: Lifetime) -> None:
        self._app = app
        self._expected = f"Bearer {token}".encode()
        self._lifetime = lifetime

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not secrets.compare_digest(headers.get("authorization", "").encode(), self._expected):
            refusal = UnauthorizedError("Send `Authorization: Bearer TOKEN`, with the token from engine.json.")
            await error_response(refusal)(scope, receive, send)
            return
        self._lifetime.begin()
        try:
            await self._app(scope, receive, send)
        finally:
            # Looking at the engine is no claim on it.
            self._lifetime.end(by_other_client=scope["method"] != "GET" and "greenroom-transient" not in headers)
