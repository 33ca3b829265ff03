"""Routes for chat: one reply, a list of requests, several targets side by side, and files to attach."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...data.documents.attaching import read_attachment
from ...schema.attachments import Attachment, AttachmentRequest
from ...schema.chat import ChatRequest, CompareRequest, Reply
from ..streams import Operations


def chat_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["chat"])

    @routes.post("/chat", response_model=Reply)
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send(body, task))

    @routes.post("/chat/batch", response_model=list[Reply])
    async def chat_batch(body: list[ChatRequest], request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send_all(body, task))

    @routes.post("/chat/compare", response_model=list[Reply])
    async def compare(body: CompareRequest, request: Request) -> Response:
        """Send one prompt to several targets at once. Each `delta` event has `side`, its target's place."""
        return await operations.respond(request, partial(engine.chat.compare, body))

    @routes.post("/chat/attachments", response_model=Attachment)
    async def attachment(body: AttachmentRequest, request: Request) -> Response:
        """Return an uploaded file's text, to quote in a message. Nothing is stored."""
        return await operations.respond(request, partial(read_attachment, engine.store.staging, body))

    return routes
