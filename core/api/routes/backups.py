"""The route that streams a backup of the home."""

import contextlib

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ...app import Engine
from ...schema.backups import SIZE_HEADER
from ...services.backups import BackupSnapshot


class _Archive(StreamingResponse):
    def __init__(self, snapshot: BackupSnapshot, held: contextlib.ExitStack) -> None:
        chunks = held.enter_context(contextlib.closing(snapshot.chunks()))
        headers = {SIZE_HEADER: str(snapshot.bytes), "Cache-Control": "no-store"}
        super().__init__(chunks, media_type="application/zip", headers=headers)
        self._held = held.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A background task would be skipped if the client hung up.
        with self._held:
            await super().__call__(scope, receive, send)


def backup_routes(engine: Engine) -> APIRouter:
    routes = APIRouter(tags=["engine"])

    @routes.get("/backup")
    def backup() -> Response:
        """Stream the home as a ZIP archive, for `greenroom restore`. `Greenroom-Bytes` gives its rough size."""
        with contextlib.ExitStack() as held:
            return _Archive(BackupSnapshot(engine.store, held.enter_context(engine.store.staging.folder())), held)

    return routes
