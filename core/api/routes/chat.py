"""Chat, saved conversations and batches."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...common.records import RowId
from ...schema.batches import Batch, BatchExportRequest, BatchItem, BatchItemsQuery, NewBatch
from ...schema.chat import (
    ChatRequest,
    CompareRequest,
    Conversation,
    ConversationExportRequest,
    ConversationMatch,
    ConversationSearch,
    ConversationTitle,
    EditMessageRequest,
    RegenerateRequest,
    Reply,
    Written,
)
from ...services.batches.export import export_batch
from ...services.exports.conversations import export_conversations
from ..streams import Operations


def chat_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, conversations = APIRouter(tags=["chat"]), engine.store.conversations

    @routes.post("/chat", response_model=Reply)
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send(body, task))

    @routes.post("/chat/batch", response_model=list[Reply])
    async def chat_batch(body: list[ChatRequest], request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.chat.send_all(body, task))

    @routes.post("/chat/compare", response_model=list[Reply])
    async def compare(body: CompareRequest, request: Request) -> Response:
        """One prompt to several targets at once. Each `delta` event has `side`, its target's place."""
        return await operations.respond(request, partial(engine.chat.compare, body))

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
        """Streams as /chat/compare does. If it fails or is stopped, the conversation is as it was."""
        return await operations.respond(request, partial(engine.chat.edit, conversation, turn, body))

    @routes.post("/conversations/{conversation}/turns/{turn}/regenerate", response_model=list[Reply])
    async def regenerate(conversation: RowId, turn: RowId, body: RegenerateRequest, request: Request) -> Response:
        """Streams as /chat/compare does. If it fails or is stopped, the conversation is as it was."""
        return await operations.respond(request, partial(engine.chat.regenerate, conversation, turn, body))

    @routes.post("/conversations/{conversation}/turns/{turn}/pick")
    def pick_reply(conversation: RowId, turn: RowId) -> Conversation:
        return conversations.pick(conversation, turn)

    @routes.post("/conversations/{conversation}/turns/{turn}/restore")
    def restore_turn(conversation: RowId, turn: RowId) -> Conversation:
        return conversations.restore(conversation, turn)

    routes.include_router(_batch_routes(engine, operations))
    return routes


def _batch_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, batches = APIRouter(), engine.batches

    @routes.get("/batches")
    def list_batches() -> list[Batch]:
        return batches.all()

    @routes.post("/batches", response_model=Batch)
    async def new_batch(body: NewBatch, request: Request) -> Response:
        """Nothing is answered until it is run."""
        return await operations.respond(request, partial(batches.add, body))

    @routes.get("/batches/{batch}")
    def show_batch(batch: RowId) -> Batch:
        return batches.get(batch)

    @routes.delete("/batches/{batch}")
    def delete_batch(batch: RowId) -> None:
        batches.remove(batch)

    @routes.post("/batches/{batch}/run", response_model=Batch)
    async def run_batch(batch: RowId, request: Request) -> Response:
        """Answers the items that wait or have failed. Hanging up stops it, and running it again resumes it."""
        return await operations.respond(request, partial(batches.run, batch))

    @routes.post("/batches/{batch}/stop")
    def stop_batch(batch: RowId) -> Batch:
        return batches.stop(batch)

    @routes.post("/batches/{batch}/items")
    def list_batch_items(batch: RowId, body: BatchItemsQuery) -> list[BatchItem]:
        return engine.store.batches.items(batches.get(batch), body)

    @routes.post("/batches/{batch}/export", response_model=Written)
    async def export_results(batch: RowId, body: BatchExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Written:
            return export_batch(
                engine.store.batches, batches.get(batch), body, engine.store.staging.new_transfer(), task
            )

        return await operations.respond(request, work)

    return routes
