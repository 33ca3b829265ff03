"""Chat: one reply or several side by side, in a saved conversation or not, and lists of requests."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..common.errors import (
    CancelledError,
    ContextLengthError,
    DoesNotFitError,
    GreenroomError,
    InvalidInputError,
    explain,
)
from ..common.operation import OperationContext, OperationEvent, TextDelta
from ..schema.attachments import split_attachments
from ..schema.chat import (
    CallerOptions,
    ChatRequest,
    CompareRequest,
    EditMessageRequest,
    Message,
    RegenerateRequest,
    Reply,
    SideDelta,
    Turn,
)
from ..schema.names import Target
from ..store.store import Store
from ..store.tables.conversations import ConversationHistory, asked_of
from .backends.local import LocalBackend
from .continuing import finish_reply
from .dispatcher import Dispatcher
from .request import GenerationRequest
from .split import anonymous_caller_id

log = logging.getLogger(__name__)


class Chat:
    def __init__(self, store: Store, local_backend: LocalBackend, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._store = store
        self._conversations = store.conversations
        self._local_backend = local_backend

    def send(self, request: ChatRequest, task: OperationContext, *, interactive: bool = True) -> Reply:
        asked, before = _turns_of(request.messages), self._end_of(request.conversation)
        target = Target.parse(request.target)
        generation = _generation_request(request, request.conversation, before, asked)
        reply = self._reply(target, replace(generation, interactive=interactive), task)
        if request.conversation is not None:
            self._conversations.extend(request.conversation, before, asked, [_turn_of(target, reply)])
        return reply

    def compare(self, request: CompareRequest, task: OperationContext) -> list[Reply]:
        """Send one prompt to several targets at once. One that fails carries its error; if all do, it is raised."""
        asked, before = _turns_of(request.messages), self._end_of(request.conversation)
        return self._exchange(request.conversation, before, asked, request.targets, request, task)

    def edit(self, conversation: int, turn: int, request: EditMessageRequest, task: OperationContext) -> list[Reply]:
        """Put another message in a turn's place, and answer it."""
        before = self._conversations.opening(conversation, turn)
        if before.replaced is None or before.replaced.role != "user":
            raise InvalidInputError(f"Turn {turn} is not a message of yours. Edit one that is, or regenerate a reply.")
        asked = _turns_of([Message(role="user", content=request.text)])
        targets = request.targets or _targets_of(self._conversations.answer_to(conversation, turn))
        return self._exchange(conversation, before, asked, targets, request, task)

    def regenerate(
        self, conversation: int, turn: int, request: RegenerateRequest, task: OperationContext
    ) -> list[Reply]:
        before = self._conversations.opening(conversation, turn)
        if before.replaced is None or before.replaced.reply is None:
            raise InvalidInputError(f"Turn {turn} is not a reply. Regenerate one that is, or edit a message of yours.")
        targets = request.targets or _targets_of(before.replaced)
        return self._exchange(conversation, before, [], targets, request, task)

    def continue_reply(self, conversation: int, turn: int, request: CallerOptions, task: OperationContext) -> Reply:
        """Go on with a reply that was cut off. The whole one takes its place, as a regenerated reply would."""
        before = self._conversations.opening(conversation, turn)
        if (cut := before.replaced) is None or cut.reply is None:
            raise InvalidInputError(f"Turn {turn} is not a reply. Continue one that was cut off.")
        whole = finish_reply(self._dispatcher, cut.reply, _generation_request(request, conversation, before, []), task)
        if whole != cut.reply:
            longer = cut.model_copy(update={"content": whole.text, "reply": whole, "time": time.time()})
            # The replies beside it come along, so that one of them can still be picked.
            sides = [longer if side.id == turn else side for side in cut.sides or [cut]]
            self._conversations.extend(conversation, before, [], sides, lead=sides.index(longer))
        return whole

    def _reply(self, target: Target, generation: GenerationRequest, task: OperationContext) -> Reply:
        try:
            return self._dispatcher.reply(target, generation, task)
        except ContextLengthError as error:
            if names := [attached.name for attached in split_attachments(generation.messages[-1]["content"])[1]]:
                raise ContextLengthError(
                    f"The message does not fit with {', '.join(names)} attached. {error}"
                ) from None
            raise

    def _end_of(self, conversation: int | None) -> ConversationHistory:
        return ConversationHistory([]) if conversation is None else self._conversations.opening(conversation)

    def _exchange(
        self,
        conversation: int | None,
        before: ConversationHistory,
        asked: list[Turn],
        names: Sequence[str],
        request: CallerOptions,
        task: OperationContext,
    ) -> list[Reply]:
        targets = [Target.parse(name) for name in names]
        replies = self._side_by_side(targets, _generation_request(request, conversation, before, asked), task)
        # Half a reply is worth keeping, but not in the place of a whole one.
        given_up = before.replaced is not None and any(reply.finish_reason == "cancelled" for reply in replies)
        if conversation is not None and not given_up:
            self._conversations.extend(conversation, before, asked, list(map(_turn_of, targets, replies)))
        return replies

    def _side_by_side(
        self, targets: Sequence[Target], generation: GenerationRequest, task: OperationContext
    ) -> list[Reply]:
        errors: dict[int, Exception] = {}
        started: set[int] = set()

        def attempt(side: int, *, alone: bool) -> Reply | None:
            def relay(event: OperationEvent) -> None:
                if isinstance(event, TextDelta):
                    started.add(side)
                    event = SideDelta(side=side, **event._asdict())
                task.emit(event)

            part = task.silent()
            part.emit = relay
            own = replace(generation, on_start=lambda who: task.emit(SideDelta(side=side, reply=who)))
            try:
                reply = self._reply(targets[side], own, part)
            except Exception as error:
                if isinstance(error, DoesNotFitError) and not alone and side not in started:
                    return None
                # Without its traceback, whose frames could keep a model in memory while the others load.
                errors[side] = type(error)(str(error)) if isinstance(error, GreenroomError) else error
                reply = failed_reply(targets[side].name, error, targets[side].version)
            task.emit(SideDelta(side=side, reply=reply, ended=True))
            return reply

        with ThreadPoolExecutor(len(targets), "side") as threads:
            first = list(threads.map(lambda side: attempt(side, alone=len(targets) == 1), range(len(targets))))
        # Bases that do not fit together may each fit alone, so those that found no room now take turns.
        replies = [reply or attempt(side, alone=True) for side, reply in enumerate(first)]
        if len(errors) == len(targets):
            raise _as_one([errors[side] for side in sorted(errors)])
        return [reply for reply in replies if reply]

    def send_all(self, requests: Sequence[ChatRequest], task: OperationContext) -> list[Reply]:
        """Answer many requests, and return the replies in order. One that fails carries its error."""

        def attempt(request: ChatRequest) -> Reply:
            try:
                return self.send(request, task.silent(), interactive=False)
            except Exception as error:
                return failed_reply(request.target, error)

        # A base at a time, or the batch's own first items could hold the memory that its later ones need.
        by_base = defaultdict(list)
        for place, request in enumerate(requests):
            by_base[self._base_of(request.target)].append(place)
        replies: dict[int, Reply] = {}
        width = self._local_backend.concurrency(*{request.target for request in requests})
        with ThreadPoolExecutor(width, "batch") as threads:
            for places in by_base.values():
                for place, reply in zip(places, threads.map(attempt, (requests[p] for p in places)), strict=True):
                    replies[place] = reply
                    task.report("Answering", len(replies), len(requests))
        return [replies[place] for place in range(len(requests))]

    def _base_of(self, target: str) -> tuple[str, str] | None:
        """Return a target's base and quantization. Targets that share them can be batched together."""
        try:
            return self._local_backend.resolve(Target.parse(target)).spec[:2]
        except GreenroomError:
            return None


def failed_reply(archetype: str, error: Exception, version: str | None = None) -> Reply:
    if isinstance(error, CancelledError):
        return Reply(archetype=archetype, version=version, finish_reason="cancelled")
    if not isinstance(error, GreenroomError):
        log.error("A request to %s failed", archetype, exc_info=error)
    return Reply(archetype=archetype, version=version, finish_reason="error", error=str(explain(error)))


def _as_one(errors: list[Exception]) -> Exception:
    # An unexpected one goes on as it is, since the engine must see a CUDA error to restart after it.
    if unexpected := next((error for error in errors if not isinstance(error, GreenroomError)), None):
        return unexpected
    causes = [error for error in errors if not isinstance(error, CancelledError)] or errors
    return type(causes[0])(" ".join(dict.fromkeys(map(str, causes))))


def _turns_of(messages: Sequence[Message]) -> list[Turn]:
    if not messages[-1].content.strip():
        raise InvalidInputError("The message is empty. Write something to send.")
    return [Turn(role=message.role, content=message.content, time=time.time()) for message in messages]


def _turn_of(target: Target, reply: Reply) -> Turn:
    name = "@".join(filter(None, target))
    return Turn(role="assistant", content=reply.text, time=time.time(), reply=reply, target=name)


def _targets_of(reply: Turn | None) -> list[str]:
    if reply is None:
        raise InvalidInputError("Nobody has answered that message, so say who should.")
    return [asked_of(side) for side in reply.sides or [reply]]


def _generation_request(
    request: CallerOptions, conversation: int | None, before: ConversationHistory, asked: list[Turn]
) -> GenerationRequest:
    messages = [{"role": turn.role, "content": turn.content} for turn in (*before.history, *asked)]
    caller = request.user or (anonymous_caller_id() if conversation is None else f"conversation {conversation}")
    return GenerationRequest(request, messages, caller=caller)
