"""A question answered by another server."""

import contextlib
from collections.abc import Iterator
from functools import partial

from ...common.errors import CancelledError, UnavailableError
from ...common.operation import OperationContext
from ...schema.backends import BackendEntry
from ...schema.chat import Reply
from ...schema.names import Target
from ...schema.status import LoadedArchetype
from ...store.store import Store
from ..metering import MeteredCall, Tokens
from ..request import GenerationRequest
from ..resolve import ResolvedModel
from .http import HttpError
from .openai_request import refuse_what_it_lacks, request_for
from .registry import BackendRegistry, ConfiguredBackend
from .remote_model import RemoteModel, resolve_remote_model
from .stream_parser import StreamParser
from .vllm_adapters import Pushed


class _Forgotten(Exception):
    """The server no longer has a model that it had, as after a restart."""


class RemoteBackend:
    """One try at one backend. With `last`, no other is left, so a probe that failed a moment ago is made again."""

    def __init__(
        self,
        store: Store,
        registry: BackendRegistry,
        entry: BackendEntry,
        target: Target,
        task: OperationContext,
        last: bool,
    ) -> None:
        self._store = store
        self._registry = registry
        self._remote: ConfiguredBackend = registry.get(entry.backend)
        self._server = self._remote.server
        self._entry = entry
        self._target = target
        self._task = task
        self._last = last

    @contextlib.contextmanager
    def _seat(self, route: ResolvedModel) -> Iterator[tuple[RemoteModel, Pushed | None]]:
        part = resolve_remote_model(
            self._store, self._server, self._entry, self._target, route, self._task, afresh=self._last
        )
        lease = self._remote.adapters.lease(part.version, self._task) if part.version else contextlib.nullcontext()
        try:
            with lease as pushed:
                yield part, pushed
        except HttpError as error:
            raise self._server.failed(error) from None

    def load(self, route: ResolvedModel) -> LoadedArchetype:
        """Make sure that it can answer, and push the adapter if there is one."""
        with self._seat(route) as (part, _):
            return LoadedArchetype(
                archetype=part.route.role.archetype,
                version=part.route.role.version,
                backend=self._server.name,
                base=part.card.id,
                bytes=0,
                requests=0,
                active_requests=0,
                tokens_per_second=None,
                pinned=False,
                last_used=self._registry.clock(),
            )

    def reply(self, route: ResolvedModel, question: GenerationRequest) -> Reply:
        refuse_what_it_lacks(self._server.setup, question)
        try:
            return self._ask(route, question, again=True)
        except _Forgotten:
            self._server.probe(self._task, afresh=True)
            return self._ask(route, question, again=False)

    def _ask(self, route: ResolvedModel, question: GenerationRequest, *, again: bool) -> Reply:
        server = self._server
        with self._seat(route) as (part, pushed):
            settings = self._store.settings.current
            path, body = request_for(question, part.route.system_prompt, settings, server.setup, part.card)
            reading = StreamParser(part.heading(server), part.card.id, question, self._task, self._count)

            body["model"] = pushed.name if pushed else part.card.id
            prompt = [body[key] for key in ("messages", "prompt", "tools", "response_format") if key in body]
            most = Tokens.at_most(prompt, question.sampling.max_tokens or settings.max_tokens)
            admit = partial(self._admit, question, most, reading)
            try:
                server.send(path, body, self._task, reading.hear, reading.begun, admit)
                if not reading.finish:
                    raise HttpError("ended its stream before the reply was finished", status=200)
            except CancelledError:
                if not reading.begun():
                    raise
            except HttpError as error:
                if error.status == 404 and again:
                    if pushed:
                        pushed.loaded_at = None
                    raise _Forgotten from None
                # After the finish, only the token counts are lost.
                if not reading.finish:
                    raise self._broken(error, reading) from None
            reply = reading.reply(reading.finish or "cancelled")
        server.requests += 1
        return reply

    @contextlib.contextmanager
    def _admit(self, question: GenerationRequest, most: Tokens, reading: StreamParser) -> Iterator[None]:
        call, urgent = MeteredCall(most, self._server.setup), question.interactive
        # Someone who is waiting would rather have the next backend's answer.
        quota = self._remote.quota.admit(
            call, lambda: self._server.setup, self._task, urgent=urgent, patient=self._last or not urgent
        )
        with question.meter(call), quota:
            call.sent, refused = True, False
            try:
                yield
            except HttpError as error:
                refused = error.status in range(400, 500)
                raise
            finally:
                call.used = Tokens(0, 0) if refused else reading.used

    def _broken(self, error: HttpError, reading: StreamParser) -> Exception:
        explained = self._server.failed(error)
        if not reading.begun():
            return explained
        return UnavailableError(
            f"The reply broke off midway: {self._server.name} {error}{self._server.quote(error)}. "
            "What came before is incomplete. Ask again."
        )

    def _count(self) -> None:
        self._registry.tokens_generated += 1
