"""How long work inside the engine reports to, and is stopped by, whoever asked for it."""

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
    """A `Delta` inside the engine, where one is made for every token and needs no validation."""

    text: str = ""
    reasoning: str = ""
    logprobs: list[TokenChance] | None = None


OperationEvent = Progress | TextDelta | Delta


class OperationContext:
    def __init__(self, listener: Callable[[OperationEvent], None] = lambda _: None) -> None:
        """`listener` may be called on the thread that steps every reply, so it must not block."""
        self.stop = threading.Event()
        self.emit = listener

    def report(self, message: str, done: int | None = None, total: int | None = None) -> None:
        self.emit(Progress(message=message, done=done, total=total))

    def silent(self) -> "OperationContext":
        """For a part of this work: stopped with it, but reporting nothing."""
        part = OperationContext()
        part.stop = self.stop
        return part

    def without_deltas(self) -> "OperationContext":
        """A part that tells only of downloads, loads and quotas, which may take longer than its reply."""
        part = self.silent()
        part.emit = lambda news: self.emit(news) if isinstance(news, Progress) else None
        return part

    def check(self) -> None:
        if self.stop.is_set():
            raise CancelledError("Cancelled.")


def settle(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def in_background(work: Callable[[], T], *, name: str) -> Future[T]:
    """On a daemon thread, unlike an executor's, since work that hangs must not keep the engine alive."""
    outcome: Future[T] = Future()
    threading.Thread(target=lambda: settle(outcome, work), name=name, daemon=True).start()
    return outcome


def abandonable(work: Callable[[], T], check: Callable[[], None], *, name: str, seconds: float) -> T:
    """For work that may never return. `check` is called this often, and raises to leave the work's thread behind."""
    outcome = in_background(work, name=name)
    while not wait([outcome], seconds).done:
        check()
    return outcome.result()
