"""One request as the engine sees it: its tokens, its sampling settings and its place in the KV cache."""

import random
import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ..common.errors import GreenroomError

if TYPE_CHECKING:
    from ..models.adapters import Adapter
    from .logits_processor import LogitsProcessor

FinishReason = Literal["stop", "length", "cancelled"]
Outcome = FinishReason | GreenroomError
BlockHash = tuple[str, bytes]
"""The digests of the weights that computed a block, and of every token up to its end."""
_CHECK_SECONDS = 0.05


class ChildStopEvent(threading.Event):
    """Stops one sequence without stopping its task, and reads as set once the task's is. To be polled, not awaited."""

    def __init__(self, parent: threading.Event) -> None:
        super().__init__()
        self._parent = parent

    def is_set(self) -> bool:
        return self._parent.is_set() or super().is_set()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then what has been generated."""
    limit: int
    """The most tokens in all."""
    adapter: "Adapter | None" = None
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    # Its own, so that a reply depends neither on its neighbours nor on a running job, nor they on it.
    rng: random.Random = field(default_factory=random.Random)
    interactive: bool = True
    isolated: bool = False
    """On the processor, not even its rounding may depend on who is chatting."""
    stop: threading.Event = field(default_factory=threading.Event)
    processor: "LogitsProcessor | None" = None
    logprobs: list[float] | None = None
    """Pass a list to get the log-probability of each token drawn, at this temperature. A greedy choice has 0."""
    on_token: Callable[[int], bool | None] | None = None
    """Hears each token on the engine's thread, so it must not block. It returns True to end the sequence."""

    finish: FinishReason | None = None
    stop_token: int | None = None
    num_cached_tokens: int | None = None
    """How many of the prompt's tokens were not computed again. None until it is admitted."""

    num_computed_tokens: int = 0
    """How many tokens have their keys and values in the cache, or will once the steps under way have run."""
    in_flight: int | None = None
    """Its row in the sampler's last output, while that token is still on the device."""
    block_table: "array[int]" = field(default_factory=lambda: array("q"))
    window_table: "array[int]" = field(default_factory=lambda: array("q"))
    """The blocks of its sliding-window layers."""
    state_table: "array[int]" = field(default_factory=lambda: array("q"))
    """The one block that holds the state of its recurrent layers."""
    block_hashes: list[BlockHash] = field(default_factory=list)

    _error: GreenroomError | None = None
    _ended: threading.Event = field(default_factory=threading.Event)

    @property
    def num_tokens(self) -> int:
        """Return the length, counting a token that is in flight."""
        return len(self.tokens) + (self.in_flight is not None)

    @property
    def num_pending_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def weights_digest(self) -> str:
        return self.adapter.digest if self.adapter else "base"

    def completion(self, prompt_length: int) -> list[int]:
        """Return the tokens that were drawn, with the one that ended the sequence."""
        return self.tokens[prompt_length:] + ([] if self.stop_token is None else [self.stop_token])

    def accept(self, token: int, logprob: float) -> FinishReason | None:
        """Take the next token. Returns the reason if that was the last."""
        if self.logprobs is not None:
            self.logprobs.append(logprob)
        if token in self.stop_tokens:
            self.stop_token = token
            return "stop"
        if self.processor:
            self.processor.advance(token)
        self.tokens.append(token)
        if self.on_token and self.on_token(token):
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def end(self, outcome: Outcome) -> None:
        # Whoever still holds this request must not keep an evicted adapter alive.
        self.adapter = self.on_token = None
        if isinstance(outcome, GreenroomError):
            self._error = outcome
        else:
            self.finish = outcome
        self._ended.set()

    def wait(self) -> None:
        self._ended.wait()

    def result(self, check: Callable[[], None] | None = None) -> None:
        """Wait for the end, and raise the error if it failed. `check` is called meanwhile, and raises to give up."""
        while check and not self._ended.is_set():
            check()
            self._ended.wait(_CHECK_SECONDS)
        self._ended.wait()
        if self._error:
            # A copy, as a traceback on the stored one would make a cycle through frames that hold the model.
            raise type(self._error)(str(self._error)).about(self._error.param)
