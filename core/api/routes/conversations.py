"""Routes for saved conversations, and for feedback on their replies."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.records import RowId
from ...schema.chat import (
    CallerOptions,
    Conversation,
    ConversationExportRequest,
    ConversationMatch,
    ConversationSearch,
    ConversationTitle,
    Correction,
    EditMessageRequest,
    Rating,
    RegenerateRequest,
    Reply,
    Written,
)
from ...services.exports.conversations import export_conversations
from ..streams import Operations


def conversation_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, conversations = APIRouter(tags=["conversations"]), engine.store.conversations

    @routes.get("/conversations")
    def list_conversations() -> list[Conversation]:
        return conversations.all()

    @routes.post("/conversations")
    def new_conversation(body: ConversationTitle) -> Conversation:
        return conversations.add(body.title)

    @routes.post("/conversations/search")
    def search_conversations(body: ConversationSearch) -> list[ConversationMatch]:
        return conversations.search(body.text, body.limit)

    @routes.post("/conversations/export", response_model=Written)
    async def export(body: ConversationExportRequest, request: Request) -> Response:
        return await operations.respond(request, partial(export_conversations, engine.store, body))

    @routes.get("/conversations/{conversation}")
    def show_conversation(conversation: RowId) -> Conversation:
        return conversations.get(conversation)

    @routes.patch("/conversations/{conversation}")
    def rename_conversation(conversation: RowId, body: ConversationTitle) -> Conversation:
        return conversations.rename(conversation, body.title)

    @routes.delete("/conversations/{conversation}")
    def delete_conversation(conversation: RowId) -> None:
        conversations.remove(conversation)

    @routes.post("/conversations/{conversation}/turns/{turn}/edit", response_model=list[Reply])
    async def edit_message(conversation: RowId, turn: RowId, body: EditMessageRequest, request: Request) -> Response:
        """Replace a message and answer it, streaming as /chat/compare does. A failure or a stop changes nothing."""
        return await operations.respond(request, partial(engine.chat.edit, conversation, turn, body))

    @routes.post("/conversations/{conversation}/turns/{turn}/regenerate", response_model=list[Reply])
    async def regenerate(conversation: RowId, turn: RowId, body: RegenerateRequest, request: Request) -> Response:
        """Answer again, streaming as /chat/compare does. A failure or a stop changes nothing."""
        return await operations.respond(request, partial(engine.chat.regenerate, conversation, turn, body))

    @routes.post("/conversations/{conversation}/turns/{turn}/continue", response_model=Reply)
    async def continue_reply(conversation: RowId, turn: RowId, body: CallerOptions, request: Request) -> Response:
        """Go on with a reply that was cut off. The new text streams as in /chat/compare; the result is all of it."""
        return await operations.respond(request, partial(engine.chat.continue_reply, conversation, turn, body))

    @routes.post("/conversations/{conversation}/turns/{turn}/pick")
    def pick_reply(conversation: RowId, turn: RowId) -> Conversation:
        return conversations.pick(conversation, turn)

    @routes.post("/conversations/{conversation}/turns/{turn}/restore")
    def restore_turn(conversation: RowId, turn: RowId) -> Conversation:
        return conversations.restore(conversation, turn)

    @routes.post("/conversations/{conversation}/turns/{turn}/rate")
    def rate_reply(conversation: RowId, turn: RowId, body: Rating) -> Conversation:
        return conversations.rate(conversation, turn, body.thumb)

    @routes.post("/conversations/{conversation}/turns/{turn}/correct")
    def correct_reply(conversation: RowId, turn: RowId, body: Correction) -> Conversation:
        return conversations.correct(conversation, turn, body.text)

    return routes
