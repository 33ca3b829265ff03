"""Serve one completion request: admit it, run a thread for each choice, stream, and stop if the client hangs up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ...common.errors import BusyError, CancelledError, GreenroomError, UnavailableError
from ...common.operation import OperationContext, OperationEvent, TextDelta
from ...schema.chat import Reply
from ...serving.request import GenerationRequest
from ..errors import error_response
from ..streams import EVENT_STREAM, Operations, from_any_thread
from .replies import Writer

Answer = Callable[[int, GenerationRequest, OperationContext], Reply]
_STREAM_HEADERS = [(b"content-type", f"{EVENT_STREAM}; charset=utf-8".encode()), (b"cache-control", b"no-store")]


class ConcurrencyLimit:
    """Caps the replies that are running or waiting. Used from the event loop alone."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._taken = 0

    @contextlib.contextmanager
    def take(self, count: int) -> Iterator[None]:
        # An idle engine takes any request, or one with many choices would be told to retry for ever.
        if self._taken and self._taken + count > self._limit():
            raise BusyError(
                f"The queue is full, with {self._taken:,} replies running or waiting. "
                "Try again shortly, or raise the max_queued_requests setting."
            )
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count


class CompletionHandler(Response):
    def __init__(
        self,
        choices: Sequence[GenerationRequest],
        answer: Answer,
        writer: Writer,
        operations: Operations,
        slots: ConcurrencyLimit,
    ) -> None:
        super().__init__()
        self._choices = choices
        self._answer = answer
        self._writer = writer
        self._operations = operations
        self._slots = slots
        self._task = OperationContext()
        self._events: asyncio.Queue[tuple[int, str, Any]] = asyncio.Queue()
        self._running = len(choices)
        self._replies: dict[int, Reply] = {}
        self._failure: GreenroomError | None = None
        self._unstarted_prompts = set(range(len(choices) // writer.n))
        self._unsent = ""
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The slots are free only when every thread has ended, and before the client hears of the end.
        with self._slots.take(len(self._choices)):
            hang_up = asyncio.ensure_future(receive())
            hang_up.add_done_callback(lambda _: self._task.stop.set())
            try:
                for index in range(len(self._choices)):
                    self._start(index, scope["path"])
                await self._relay(send)
            finally:
                hang_up.cancel()
        replies = [reply for _, reply in sorted(self._replies.items())]
        if self._failure and not self._streaming:
            await error_response(self._failure, scope["path"])(scope, receive, send)
        elif self._failure:
            await self._flush(send, self._writer.failure(self._failure), last=True)
        elif self._writer.streaming:
            await self._flush(send, self._writer.closing(replies), last=True)
        else:
            await JSONResponse(self._writer.whole(replies))(scope, receive, send)

    def _start(self, index: int, path: str) -> None:
        put, task, choice = from_any_thread(self._events), self._task.silent(), self._choices[index]

        def emit(event: OperationEvent) -> None:
            if isinstance(event, TextDelta):
                put((index, "delta", event), urgent=False)

        if self._writer.streaming:
            task.emit = emit
            choice = dataclasses.replace(choice, on_start=lambda header: put((index, "start", header)))
        self._operations.start(path, partial(self._answer, index, choice), task, lambda end: put((index, *end)))

    async def _relay(self, send: Send) -> None:
        while self._running:
            self._handle(*await self._events.get())
            # All that is waiting goes in one write.
            while not self._events.empty():
                self._handle(*self._events.get_nowait())
            # Until each prompt has a first token, a failure can still have its own status.
            ready = not (self._unstarted_prompts or self._failure)
            if ready and self._unsent and self._running:
                await self._flush(send)

    def _handle(self, index: int, kind: str, event: Any) -> None:
        if kind == "start":
            self._unstarted_prompts.discard(index // self._writer.n)
            self._unsent += self._writer.start(index, event)
        elif kind == "delta":
            self._unsent += self._writer.piece(index, event)
        else:
            self._running -= 1
            if failure := _failure_in(event):
                self._failure = self._failure or failure
                self._task.stop.set()
            else:
                self._replies[index] = event
                self._unsent += self._writer.end(index, event) if self._writer.streaming else ""

    async def _flush(self, send: Send, ending: str = "", *, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body, self._unsent = self._unsent + ending, ""
        await send({"type": "http.response.body", "body": body.encode(), "more_body": not last})


def _failure_in(outcome: Reply | GreenroomError) -> GreenroomError | None:
    if isinstance(outcome, CancelledError) or (isinstance(outcome, Reply) and outcome.finish_reason == "cancelled"):
        # A client that has hung up reads nothing, so only the other cause needs words.
        return UnavailableError("The engine stopped during this reply. Try again.")
    return outcome if isinstance(outcome, GreenroomError) else None
