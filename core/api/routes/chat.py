"""Routes for chat: one reply, a list of requests, or several targets side by side."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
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

    return routes
