"""One request as the batcher sees it: tokens in, tokens out."""

import queue
import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ..schema.errors import GreenroomError

if TYPE_CHECKING:
    from ..models.adapters import Adapter
    from .steering import Steering

Finish = Literal["stop", "length", "cancelled"]


class OwnStop(threading.Event):
    """Ends one generation without ending its task, and reads as set once the task's is. To be polled, not awaited."""

    def __init__(self, of_task: threading.Event) -> None:
        super().__init__()
        self._of_task = of_task

    def is_set(self) -> bool:
        return self._of_task.is_set() or super().is_set()


@dataclass(eq=False)
class Generation:
    tokens: list[int]
    """The prompt, then what has been generated."""
    limit: int
    """The most tokens in all."""
    adapter: "Adapter | None" = None
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    # Its own, so that a reply depends neither on its neighbours nor on a running job, nor they on it.
    rng: random.Random = field(default_factory=random.Random)
    interactive: bool = True
    apart: bool = False
    """Batched only with others that are apart, so that not even its rounding depends on who is chatting."""
    stop: threading.Event = field(default_factory=threading.Event)
    cached: int = 0
    """How many of the prompt's tokens came from a cache."""
    finish: Finish | None = None
    stop_token: int | None = None
    steering: "Steering | None" = None
    """None unless the request has a bias, a penalty or a grammar, or wants log-probabilities."""
    logprobs: dict[int, float] | None = None
    """If wanted: by position, of each token drawn and at this temperature."""
    _ended: threading.Event = field(default_factory=threading.Event)
    _out: queue.SimpleQueue[int | GreenroomError | None] = field(default_factory=queue.SimpleQueue)

    def accept(self, token: int) -> Finish | None:
        """Take the next token. Returns the reason if that was the last."""
        if token in self.stop_tokens:
            self.stop_token = token
            return "stop"
        if self.steering and not self.steering.advance(token):
            return "cancelled"
        self.tokens.append(token)
        self._out.put(token)
        return "length" if len(self.tokens) >= self.limit else None

    def end(self, outcome: Finish | GreenroomError) -> None:
        # Whoever still holds this request must not keep an evicted adapter alive.
        self.adapter = None
        if self.steering and self.steering.failure:
            outcome = self.steering.failure
        if isinstance(outcome, GreenroomError):
            self._out.put(outcome)
        else:
            self.finish = outcome
            self._out.put(None)
        self._ended.set()

    def wait(self) -> None:
        self._ended.wait()

    def stream(self) -> Iterator[int]:
        """For the caller's thread."""
        while (item := self._out.get()) is not None:
            if isinstance(item, GreenroomError):
                raise item
            yield item
