"""Progress, streamed output and cancellation for long operations, and helpers that run them on threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from .errors import CancelledError
from .records import Record

T = TypeVar("T")


class Progress(Record):
    message: str
    done: int | None = None
    total: int | None = None


class TokenChance(Record):
    """A token's log-probability, with the most likely alternatives."""

    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: list["TokenChance"] = []


class Delta(Record):
    """The next piece of a streamed reply."""

    text: str = ""
    reasoning: str = ""
    logprobs: list[TokenChance] | None = None


class TextDelta(NamedTuple):
    """A `Delta` without validation, for the engine's own use, as one is made for every token."""

    text: str = ""
    reasoning: str = ""
    logprobs: list[TokenChance] | None = None


OperationEvent = Progress | TextDelta | Delta


class OperationContext:
    """Lets an operation report to its caller, and the caller cancel it by setting `stop`."""

    def __init__(self, listener: Callable[[OperationEvent], None] = lambda _: None) -> None:
        """`listener` may be called on the inference thread, so it must not block."""
        self.stop = threading.Event()
        self.emit = listener

    def report(self, message: str, done: int | None = None, total: int | None = None) -> None:
        self.emit(Progress(message=message, done=done, total=total))

    def silent(self) -> "OperationContext":
        """Return a child context that is cancelled with this one and reports nothing."""
        part = OperationContext()
        part.stop = self.stop
        return part

    def without_deltas(self) -> "OperationContext":
        """Return a child context that reports progress, such as downloads and loads, but no generated text."""
        part = self.silent()
        part.emit = lambda event: self.emit(event) if isinstance(event, Progress) else None
        return part

    def check(self) -> None:
        """Raise `CancelledError` if the operation has been cancelled."""
        if self.stop.is_set():
            raise CancelledError("Cancelled.")


def settle(outcome: Future[T], work: Callable[[], T]) -> None:
    """Run `work`, and put its result or its exception in `outcome`."""
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def in_background(work: Callable[[], T], *, name: str) -> Future[T]:
    """Run `work` on a daemon thread. An executor's thread would keep the engine alive if the work hung."""
    outcome: Future[T] = Future()
    threading.Thread(target=lambda: settle(outcome, work), name=name, daemon=True).start()
    return outcome


def abandonable(work: Callable[[], T], check: Callable[[], None], *, name: str, seconds: float) -> T:
    """Run work that may hang, calling `check` every `seconds`. If that raises, the work's thread is abandoned."""
    outcome = in_background(work, name=name)
    while not wait([outcome], seconds).done:
        check()
    return outcome.result()
