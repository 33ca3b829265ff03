"""Chat and saved conversations."""

from fastapi import APIRouter, Request, Response

from ..engine import Engine
from ..schema.base import RowId
from ..schema.chat import ChatRequest, Conversation, ConversationTitle, Reply
from .streams import Operations


def chat_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, conversations = APIRouter(tags=["chat"]), engine.store.conversations

    @routes.post("/chat", response_model=Reply)
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send(body, task))

    @routes.post("/chat/batch", response_model=list[Reply])
    async def chat_batch(body: list[ChatRequest], request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send_all(body, task))

    @routes.get("/conversations")
    def list_conversations() -> list[Conversation]:
        return conversations.all()

    @routes.post("/conversations")
    def new_conversation(body: ConversationTitle) -> Conversation:
        return conversations.add(body.title)

    @routes.get("/conversations/{conversation}")
    def show_conversation(conversation: RowId) -> Conversation:
        return conversations.get(conversation)

    @routes.patch("/conversations/{conversation}")
    def rename_conversation(conversation: RowId, body: ConversationTitle) -> Conversation:
        return conversations.rename(conversation, body.title)

    @routes.delete("/conversations/{conversation}")
    def delete_conversation(conversation: RowId) -> None:
        conversations.remove(conversation)

    return routes
