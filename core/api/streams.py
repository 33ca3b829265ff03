"""Server-sent events: the engine's event stream, and long requests that report as they go."""

import asyncio
import contextlib
import json
import logging
import secrets
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import to_jsonable_python

from ..app import Engine
from ..common.errors import GreenroomError, explain
from ..common.operation import OperationContext, OperationEvent, Progress, TextDelta
from ..schema.events import Event, StatusEvent, StoppingEvent
from .errors import error_response

log = logging.getLogger(__name__)
EVENT_STREAM = "text/event-stream"
BACKLOG = 5000
_GATHER_SECONDS = 0.01


def _frame(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(to_jsonable_python(data))}\n\n"


class _Mailbox:
    """Carries items from any thread to the queues of one event loop, in order.

    Waking the loop and writing to a socket cost more than all else that is done for a token. So after tokens have been
    handed over, the next wait for `_GATHER_SECONDS`, unless something urgent comes. Slower replies never wait.
    """

    def __init__(self) -> None:
        self._items: deque[tuple[asyncio.Queue[Any], Any]] = deque()
        self._gathering = False

    def put(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Any], item: Any, urgent: bool = True) -> None:
        self._items.append((queue, item))
        if not urgent:
            if self._gathering:
                return
            self._gathering = True
        # The loop has closed if the engine is stopping.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._hand_over if urgent else self._gather)

    def _hand_over(self) -> None:
        while self._items:
            queue, item = self._items.popleft()
            queue.put_nowait(item)

    def _gather(self) -> None:
        self._gathering = bool(self._items)
        if self._gathering:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._gather)
        self._hand_over()


_MAILBOXES = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox]()


def from_any_thread(queue: asyncio.Queue[Any]) -> Callable[..., None]:
    """Return a function that puts an item in a queue of the running loop. For a token, give it `urgent=False`."""
    loop = asyncio.get_running_loop()
    return partial(_MAILBOXES.setdefault(loop, _Mailbox()).put, loop, queue)


def event_stream(engine: Engine) -> StreamingResponse:
    async def frames() -> AsyncIterator[str]:
        queue: asyncio.Queue[Event] = asyncio.Queue()
        put, behind = from_any_thread(queue), threading.Event()

        def listen(event: Event) -> None:
            # A stalled reader costs the engine nothing more; it is cut off when it reads again.
            if queue.qsize() > BACKLOG:
                behind.set()
            elif not behind.is_set():
                put(event)

        with engine.store.events.listening(listen):
            event: Event = StatusEvent(status=await asyncio.to_thread(engine.monitor.status))
            while not behind.is_set():
                yield _frame(event.type, event)
                if isinstance(event, StoppingEvent):
                    return
                event = await queue.get()

    return StreamingResponse(frames(), media_type=EVENT_STREAM, headers={"Cache-Control": "no-store"})


class Operations:
    """Runs long requests, each on a thread of its own. Hanging up stops one."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._tasks: dict[str, OperationContext] = {}

    def stop(self, operation: str) -> None:
        if task := self._tasks.get(operation):
            task.stop.set()

    def stop_all(self) -> None:
        for operation in list(self._tasks):
            self.stop(operation)

    def start(
        self,
        path: str,
        work: Callable[[OperationContext], Any],
        task: OperationContext,
        put: Callable[[tuple[str, Any]], None],
    ) -> str:
        """Start work on a thread, and return the operation's id. At the end `put` gets a `result` or an `error`."""
        operation = secrets.token_hex(8)

        def run() -> None:
            try:
                outcome = ("result", work(task))
            except Exception as error:
                if not isinstance(error, GreenroomError):
                    log.exception("%s failed", path)
                    self._on_error(error)
                # A copy without the traceback, whose frames could keep a model in memory.
                failure = explain(error)
                outcome = ("error", type(failure)(str(failure)).about(failure.param))
            del self._tasks[operation]
            put(outcome)

        self._tasks[operation] = task
        threading.Thread(target=run, name=f"request {path}", daemon=True).start()
        return operation

    async def respond(self, request: Request, work: Callable[[OperationContext], Any]) -> Response:
        """Run work and answer in JSON or, if accepted, as events: `progress` and `delta`, then `result` or `error`."""
        queue: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        put, path = from_any_thread(queue), request.url.path
        streaming = EVENT_STREAM in request.headers.get("accept", "")

        def emit(event: OperationEvent) -> None:
            if not isinstance(event, Progress):
                put(("delta", event._asdict() if isinstance(event, TextDelta) else event), urgent=False)
            # A reply has an end, but a run's progress could pile up for days behind a stalled reader.
            elif queue.qsize() <= BACKLOG:
                put(("progress", event))

        task = OperationContext(emit) if streaming else OperationContext()
        operation = self.start(path, work, task, put)
        if streaming:
            headers = {"Greenroom-Operation": operation, "Cache-Control": "no-store"}
            return StreamingResponse(_relay(queue, task), media_type=EVENT_STREAM, headers=headers)
        await request.body()
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: task.stop.set())
        try:
            name, data = await queue.get()
        finally:
            hang_up.cancel()
        return error_response(data, path) if name == "error" else JSONResponse(to_jsonable_python(data))


async def _relay(queue: asyncio.Queue[tuple[str, Any]], task: OperationContext) -> AsyncIterator[str]:
    try:
        name = ""
        while name not in ("result", "error"):
            frames = ""
            # All that is waiting goes in one write.
            while not frames or (name not in ("result", "error") and not queue.empty()):
                name, data = await queue.get()
                frames += _frame(name, data.to_json() if name == "error" else data)
            yield frames
    finally:
        task.stop.set()
