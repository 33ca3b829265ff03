"""Routes for models, completions, responses and embeddings."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.errors import InvalidInputError, NotFoundError
from ...common.operation import OperationContext
from ...schema.archetypes import Archetype
from ...schema.chat import Reply
from ...schema.names import BASE, Target
from ...serving.request import GenerationRequest
from ...serving.resolve import find_version
from ...serving.split import anonymous_caller_id
from ..streams import Operations
from .embeddings import EmbeddingRequest
from .handler import CompletionHandler, ConcurrencyLimit
from .recording import record
from .replies import ChatWriter, Json, TextWriter, Writer
from .requests import ChatCompletionRequest, CompletionRequest, OpenAIRequest
from .responses.history import ResponseHistory
from .responses.request import ResponseRequest, in_own_terms
from .responses.writer import ResponseWriter


def openai_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, slots = APIRouter(tags=["openai"]), ConcurrencyLimit(lambda: engine.settings().max_queued_requests)

    history = ResponseHistory()

    def respond(
        body: OpenAIRequest,
        choices: list[GenerationRequest],
        writer: Writer,
        naming: Callable[[], contextlib.AbstractContextManager[None]] = _naming_model_param,
    ) -> Response:
        target = _target(body.model)
        # One for all the choices, so that they come from the same side of a split.
        caller = anonymous_caller_id() if body.user in (None, "") else str(body.user)

        def answer(index: int, choice: GenerationRequest, task: OperationContext) -> Reply:
            with naming():
                reply = engine.dispatcher.reply(target, replace(choice, caller=caller), task)
            record(engine.store, body, writer.id, index, choice, reply)
            return reply

        return CompletionHandler(choices, answer, writer, operations, slots)

    @routes.get("/models")
    def list_models() -> Json:
        """List each archetype by its name, which means its live version, and then each of its versions."""
        models = []
        for archetype in engine.store.archetypes.all():
            versions = [BASE, *(version.version for version in archetype.versions)] if archetype.versions else []
            models += [_model(archetype, version) for version in (None, *versions)]
        return {"object": "list", "data": models}

    @routes.get("/models/{model:path}")
    def show_model(model: str) -> Json:
        target = _target(model)
        with _naming_model_param():
            if target.is_of_a_run:
                engine.local_backend.resolve(target)
            return _model(engine.store.archetypes.get(target.name), target.version)

    @routes.post("/chat/completions")
    async def complete_chat(request: Request) -> Response:
        """Complete a chat, in OpenAI's protocol."""
        body = ChatCompletionRequest.read(await request.body())
        return respond(body, body.choices(), ChatWriter(body))

    @routes.post("/completions")
    async def complete_text(request: Request) -> Response:
        """Continue a prompt as it is, with no template and no system prompt, in OpenAI's protocol."""
        body = CompletionRequest.read(await request.body())
        return respond(body, body.choices(), TextWriter(body))

    @routes.post("/responses")
    async def create_response(request: Request) -> Response:
        """Reply in OpenAI's Responses protocol."""
        body = ResponseRequest.read(await request.body())
        conversation = body.conversation(history)
        with _naming_response_params():
            choices = (chat := body.as_chat(conversation)).choices()
        writer = ResponseWriter(body, lambda response: history.add(response, conversation) if body.store else None)
        return respond(chat, choices, writer, _naming_response_params)

    @routes.get("/responses/{response}")
    def show_response(response: str) -> Json:
        return history.get(response).response

    @routes.delete("/responses/{response}")
    def delete_response(response: str) -> Json:
        history.remove(response)
        return {"id": response, "object": "response.deleted", "deleted": True}

    @routes.post("/embeddings")
    async def embed(request: Request) -> Response:
        """Embed texts, in OpenAI's protocol."""
        body = EmbeddingRequest.read(await request.body())
        with slots.take(1):
            return await operations.respond(
                request, lambda task: body.reply(*engine.embeddings.embed(body.model, body.input, task))
            )

    return routes


def _target(model: str) -> Target:
    try:
        return Target.parse(model)
    except InvalidInputError:
        message = f"There is no model {model!r:.80}. Give an archetype as NAME or NAME@VERSION; /v1/models lists them."
        raise NotFoundError(message).about("model") from None


@contextlib.contextmanager
def _naming_model_param() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        error.about("model")
        raise


@contextlib.contextmanager
def _naming_response_params() -> Iterator[None]:
    try:
        with _naming_model_param():
            yield
    except InvalidInputError as error:
        raise in_own_terms(error) from None


def _model(archetype: Archetype, name: str | None) -> Json:
    version = find_version(archetype, name) if name and not Target(archetype.name, name).is_of_a_run else None
    return {
        "id": f"{archetype.name}@{name}" if name else archetype.name,
        "object": "model",
        "created": int((version or archetype).created_at),
        "owned_by": "greenroom",
    }
