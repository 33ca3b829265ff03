"""The backend for another server: pick its model, push the adapter if there is one, and stream the reply."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from ...common.errors import CancelledError, UnavailableError
from ...common.operation import OperationContext
from ...data.templates import plain_template
from ...schema.archetypes import Version
from ...schema.backends import BackendEntry
from ...schema.chat import Reply
from ...schema.names import Target
from ...schema.status import LoadedArchetype
from ...store.store import Store
from ..metering import MeteredCall, Tokens
from ..request import GenerationRequest
from ..resolve import ResolvedModel, find_version, model_family, resolve_base
from .base import InferenceBackend
from .http import HttpError
from .openai_request import refuse_what_it_lacks, reply_limit, request_for
from .registry import BackendRegistry
from .server import BackendServer, ModelCard
from .stream_parser import StreamParser
from .vllm_adapters import PushedAdapter

MODELS_SHOWN = 8


class _ModelLostError(Exception):
    """The server no longer has a model that it had, as after a restart."""


class RemoteModel(NamedTuple):
    card: ModelCard
    resolved: ResolvedModel
    """What really answers, which is the base on a server that cannot load adapters."""
    pushed: PushedAdapter | None


class RemoteBackend(InferenceBackend):
    """One entry of a target's list of backends. If it is the `last`, a probe that has just failed is made again."""

    def __init__(
        self, store: Store, registry: BackendRegistry, target: Target, entry: BackendEntry, last: bool
    ) -> None:
        self._store, self._registry = store, registry
        self._server, self._adapters, self._quota = registry.get(entry.backend)
        self._entry, self._target, self._last = entry, target, last

    def load(self, resolved: ResolvedModel, task: OperationContext) -> LoadedArchetype:
        with self._acquire(resolved, task) as model:
            return LoadedArchetype(
                archetype=model.resolved.role.archetype,
                version=model.resolved.role.version,
                backend=self._server.name,
                base=model.card.id,
                bytes=0,
                requests=0,
                active_requests=0,
                tokens_per_second=None,
                pinned=False,
                last_used=self._registry.clock(),
            )

    def reply(self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext) -> Reply:
        refuse_what_it_lacks(self._server.setup, request)
        try:
            return self._stream(resolved, request, task, again=True)
        except _ModelLostError:
            self._server.probe(task, afresh=True)
            return self._stream(resolved, request, task, again=False)

    @contextlib.contextmanager
    def _acquire(self, resolved: ResolvedModel, task: OperationContext) -> Iterator[RemoteModel]:
        """Pick the server's model, and keep the version's adapter on the server until the block ends."""
        server, archetype = self._server, self._store.archetypes.get(self._target.name)
        version, wanted = find_version(archetype, resolved.role.version), self._entry.model or server.setup.model
        if version and server.setup.kind != "vllm":
            problem, label = f"{server.name} cannot load adapters", resolved.role.label
            if self._target.version:
                raise UnavailableError(f"{problem}, so it cannot serve {label}. That needs local or vLLM.")
            reason = f"{problem}, so its own model answers in place of {label}."
            version, resolved = None, resolve_base(archetype, resolved.fallback).because(reason)
        seen = server.last_probe
        try:
            card = _choose(server, server.models(task), wanted, resolved, version)
        except UnavailableError:
            if not self._last or server.last_probe is not seen:
                raise
            card = _choose(server, server.models(task, afresh=True), wanted, resolved, version)
        try:
            with self._adapters.lease(version, task) if version else contextlib.nullcontext() as pushed:
                yield RemoteModel(card, resolved, pushed)
        except HttpError as error:
            raise server.failed(error) from None

    def _stream(
        self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext, again: bool
    ) -> Reply:
        server, settings = self._server, self._store.settings.current
        with self._acquire(resolved, task) as (card, resolved, pushed):
            path, body = request_for(request, resolved.system_prompt, settings, server.setup, card)
            if (closed := resolved.closed) and pushed and request.leaves_format_open:
                body["structured_outputs"] = (
                    {"choice": closed.labels} if closed.labels else {"json": closed.json_schema}
                )
            elif request.labels and server.setup.kind == "vllm":
                body["structured_outputs"] = {"choice": list(request.labels)}
            if pushed and request.prompt is None and resolved.template == plain_template():
                # vLLM refuses this without --trust-request-chat-template, and says so.
                body["chat_template"] = resolved.template
            body["model"] = pushed.name if pushed else card.id
            # Any other server is believed when it names the model that it ran: llama-server takes any name.
            header = resolved.reply_header(card.id if server.setup.kind == "vllm" else None, backend=server.name)
            header.context_length = card.context_length
            parser = StreamParser(header, card.id, request, task, self._registry)
            prompt = [body[key] for key in ("messages", "prompt", "tools", "response_format") if key in body]
            most = Tokens.at_most(prompt, reply_limit(request, settings, server.setup) or 0)
            admit = partial(self._admit, request, most, parser, task)
            try:
                server.send(path, body, task, parser.feed, parser.begun, admit)
                if not parser.finish:
                    raise HttpError("ended its stream before the reply was finished", status=200)
            except CancelledError:
                if not parser.begun():
                    raise
            except HttpError as error:
                if error.status == 404 and again:
                    if pushed:
                        pushed.loaded_at = None
                    raise _ModelLostError from None
                # After the finish, only the token counts are lost.
                if not parser.finish:
                    explained = server.failed(error)
                    raise (_broke_off(server, error) if parser.begun() else explained) from None
            reply = parser.reply(parser.finish or "cancelled")
        server.requests += 1
        return reply

    @contextlib.contextmanager
    def _admit(
        self, request: GenerationRequest, most: Tokens, parser: StreamParser, task: OperationContext
    ) -> Iterator[None]:
        """Reserve one attempt's maximum cost against the run's caps and the quota, and then report what it used."""
        call, urgent = MeteredCall(most, self._server.setup), request.interactive
        # Someone who is waiting would rather have the next backend's answer.
        patient = self._last or not urgent
        with request.meter(call), self._quota.admit(call, lambda: self._server.setup, task, urgent, patient):
            call.sent, refused = True, False
            try:
                yield
            except HttpError as error:
                refused = error.status in range(400, 500)
                raise
            finally:
                call.used = Tokens(0, 0) if refused else parser.used


def _broke_off(server: BackendServer, error: HttpError) -> UnavailableError:
    cause = f"{server.name} {error}{server.quote(error)}"
    return UnavailableError(f"The reply broke off midway: {cause}. What came before is incomplete. Ask again.")


def _choose(
    server: BackendServer, cards: tuple[ModelCard, ...], wanted: str, resolved: ResolvedModel, version: Version | None
) -> ModelCard:
    bases = [card for card in cards if not card.parent]
    has = ", ".join(card.id for card in bases[:MODELS_SHOWN]) + (", …" if len(bases) > MODELS_SHOWN else "") or "none"
    naming = f"by listing the backend as {server.name}=MODEL"
    if wanted:
        # Ollama lists a name with its default tag.
        names = {wanted, f"{wanted}:latest"}
        if found := next((card for card in bases if names & {card.id, *(card.aliases or ())}), None):
            return found
        raise UnavailableError(f"{server.name} has no model {wanted}. It has: {has}. Name one of those.")
    family = model_family(resolved.spec.model)
    if found := next((card for card in bases if family in _families(card)), None):
        return found
    if version:
        # An adapter loads on any model of the right shapes, and would answer nonsense under the version's name.
        raise UnavailableError(
            f"{resolved.role.label} was trained on {resolved.spec.model}, and {server.name} serves {has}. "
            f"Serve that base there or, if they are the same weights, say so {naming}."
        )
    # vLLM lists one model under each name that it was given.
    if len({card.root or card.id for card in bases}) == 1:
        return bases[0]
    if not bases:
        raise UnavailableError(f"{server.name} has no model. Load one there.")
    raise UnavailableError(f"{server.name} has several models: {has}. Choose one {naming}.")


def _families(card: ModelCard) -> set[str]:
    """Return a model's family names, by where its weights came from if known: a served name can be anything."""
    source = card.root or card.id
    cached = (part.rpartition("--")[2] for part in PurePosixPath(source).parts if part.startswith("models--"))
    return set(map(model_family, (source.rstrip("/"), *cached)))
