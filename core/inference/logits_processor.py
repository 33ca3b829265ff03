"""What a request adds to plain sampling: a bias, penalties, a grammar, and a record of log-probabilities."""

from array import array
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..common.errors import GreenroomError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class TokenFilter(Protocol):
    """A grammar's mask of next tokens. Both methods raise a `GreenroomError` if it cannot go on."""

    def allowed(self, vocabulary: int, stop_tokens: Set[int]) -> "NDArray[np.bool_]": ...

    def advance(self, token: int) -> None: ...


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities, before any temperature, bias, penalty or grammar."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


class Repetition:
    """A repetition penalty, as transformers and vLLM apply it: to each token of the prompt and the reply, once."""

    def __init__(self, penalty: float, prompt: Iterable[int]) -> None:
        self.penalty = penalty
        self._seen = set(prompt)
        self.tokens = array("q", self._seen)

    def add(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self.tokens.append(token)


class LogitsProcessor:
    """Adjusts one request's logits. Only `advance` moves it on, so an abandoned step can be sampled again."""

    def __init__(
        self,
        bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        grammar: TokenFilter | None = None,
        top_logprobs: int | None = None,
        repetition: Repetition | None = None,
    ) -> None:
        """`top_logprobs` is how many of the likeliest tokens to record at each step; None records nothing."""
        self._presence_penalty, self._frequency_penalty = presence_penalty, frequency_penalty
        self.grammar = grammar
        self.repetition = repetition
        self.top_logprobs = top_logprobs
        self.newest: TokenLogprobs | None = None
        """For the token that is being handed out."""
        self.tokens, self.offsets = array("q", bias or ()), array("f", (bias or {}).values())
        """What is added to the logits, with each token once."""
        self._places = {token: place for place, token in enumerate(self.tokens)}
        self._seen: set[int] = set()
        self._failure: GreenroomError | None = None

    def allowed(self, vocabulary: int, stop_tokens: Set[int]) -> "NDArray[np.bool_] | None":
        """Return the grammar's mask. If it has failed there is none, and `observe` raises, which spares the batch."""
        try:
            return self.grammar.allowed(vocabulary, stop_tokens) if self.grammar else None
        except GreenroomError as error:
            self._failure = error.with_traceback(None)
            return None

    def observe(self, row: list[float]) -> None:
        """Take this sequence's row of `Samples`."""
        if self._failure:
            raise self._failure
        if self.top_logprobs is not None:
            top = list(zip(map(int, row[3::2]), row[4::2], strict=True))
            self.newest = TokenLogprobs(int(row[0]), row[2], top[: self.top_logprobs])

    def advance(self, token: int) -> None:
        if self.grammar:
            self.grammar.advance(token)
        if self.repetition:
            self.repetition.add(token)
        if self._presence_penalty or self._frequency_penalty:
            if token not in self._places:
                self._places[token] = len(self.tokens)
                self.tokens.append(token)
                self.offsets.append(0)
            first_time = 0 if token in self._seen else self._presence_penalty
            self.offsets[self._places[token]] -= self._frequency_penalty + first_time
            self._seen.add(token)
