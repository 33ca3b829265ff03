"""Samples completions from weights in training, on the inference engine that also serves chat."""

import contextlib
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..common.errors import CancelledError
from ..data.rendering import Renderer
from ..inference.logits_processor import LogitsProcessor
from ..inference.sequence import Sequence
from ..models import runtime
from ..serving.output.detokenizer import Detokenizer

if TYPE_CHECKING:
    from ..inference.engine import LLMEngine
    from ..models.adapters import Adapter


class SampleRequest(NamedTuple):
    ids: list[int]
    most: int
    seed: str
    grammar: str | None = None
    """A Lark grammar that the completion must follow. Only the local engine enforces it."""


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """With the token that ended it, if one did."""
    logprobs: list[float]
    text: str
    reasoning: str
    cut_off: bool

    @property
    def shown(self) -> str:
        return f"<think>{self.reasoning}</think>\n{self.text}" if self.reasoning else self.text


class Sampler:
    """Samples completions for any number of threads, until it is closed."""

    is_outside = False
    """Whether another program samples, whose numbers differ from the trainer's even under the same weights."""

    def __init__(
        self, engine: Callable[[], "LLMEngine"] | None, renderer: Renderer, stop_tokens: frozenset[int], context: int
    ) -> None:
        self.renderer, self.context = renderer, context
        self._engine, self.stop_tokens = engine, stop_tokens
        self._lock = threading.Lock()
        self._under_way: set[Sequence] = set()

    def prepare(self) -> None:
        """Make the engine now, under the job's lease, and not on a thread that may outlive it."""
        if self._engine:
            self._engine()

    def close(self) -> None:
        """Stop every sequence, since the base may be unloaded as soon as the job ends."""
        with self._lock:
            self._engine, sequences = None, list(self._under_way)
        _end(sequences)

    def holding(self, adapter: "Adapter") -> contextlib.AbstractContextManager[None]:
        """Keep these weights ready for many calls of `write`. The local engine takes any mix, so needs nothing."""
        return contextlib.nullcontext()

    def write(
        self,
        adapter: "Adapter | None",
        requests: list[SampleRequest],
        temperature: float,
        check: Callable[[], None],
        *,
        isolated: bool,
    ) -> list[Completion]:
        """Sample a completion for each request. `isolated` ones have the same bits whatever else is asked."""
        sequences = [
            Sequence(
                tokens=list(request.ids),
                limit=min(len(request.ids) + request.most, self.context),
                adapter=adapter,
                stop_tokens=self.stop_tokens,
                temperature=temperature,
                rng=random.Random(request.seed),
                interactive=False,
                isolated=isolated,
                processor=self._processor(request.grammar) if request.grammar else None,
                logprobs=[] if temperature else None,
            )
            for request in requests
        ]
        # Outside the lock, as making it takes a while.
        engine = (make := self._engine) and make()
        with self._lock:
            if not (engine and self._engine):
                raise CancelledError("The run has stopped.")
            engine.submit(*sequences)
            self._under_way.update(sequences)
        try:
            return [self._collect(one.ids, its, check) for one, its in zip(requests, sequences, strict=True)]
        finally:
            _end(sequences)
            with self._lock:
                self._under_way.difference_update(sequences)

    def _processor(self, lark: str) -> LogitsProcessor:
        with runtime.importing():
            from ..serving.output.grammar import Grammar
        return LogitsProcessor(grammar=Grammar(lark, self.renderer.tokenizer, "model"))

    def _collect(self, prompt: list[int], sequence: Sequence, check: Callable[[], None]) -> Completion:
        sequence.result(check)
        if sequence.finish == "cancelled":
            raise CancelledError("The run has stopped.")
        ids = sequence.completion(len(prompt))
        return self._written(prompt, ids, sequence.logprobs or [], cut_off=sequence.stop_token is None)

    def _written(self, prompt: list[int], ids: list[int], logprobs: list[float], *, cut_off: bool) -> Completion:
        text = Detokenizer.for_model(self.renderer, prompt)
        for token in ids:
            if token not in self.stop_tokens:
                text.add(token)
        text.finish()
        return Completion(ids, logprobs, text.text, text.reasoning, cut_off)


def _end(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        sequence.stop.set()
    for sequence in sequences:
        sequence.wait()
