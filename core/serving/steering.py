"""What a request adds to plain sampling: a bias, penalties, a grammar, and a record of each token's odds."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..schema.errors import GreenroomError

if TYPE_CHECKING:
    from .grammar import Grammar

# JSON has no infinity; OpenAI writes this for a token that cannot come.
_LEAST_LOGPROB = -9999.0


class Odds(NamedTuple):
    """The model's own log-probabilities, before any temperature, bias, penalty or grammar."""

    token: int
    logprob: float
    rivals: list[tuple[int, float]]


@dataclass(eq=False)
class Steering:
    """For the batcher's thread. Only `advance` moves it on, so a step that was abandoned can be sampled again."""

    bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    grammar: "Grammar | None" = None
    rivals: int | None = None
    """How many of the likeliest tokens to record at each step; None records nothing."""
    odds: list[Odds] = field(default_factory=list)
    """One for each token generated, there before the token is streamed."""
    failure: GreenroomError | None = None
    _offsets: torch.Tensor | None = None
    _seen: set[int] = field(default_factory=set)
    _weighed: Odds | None = None

    def adjust(self, logits: torch.Tensor, stop_tokens: Set[int]) -> torch.Tensor | None:
        """One row of logits as it is to be sampled. None if the grammar has failed."""
        if self.bias or self.presence_penalty or self.frequency_penalty:
            if self._offsets is None:
                offsets = torch.zeros_like(logits)
                offsets[list(self.bias)] = logits.new_tensor(list(self.bias.values()))
                self._offsets = offsets
            logits = logits + self._offsets
        if self.grammar is None:
            return logits
        try:
            allowed = self.grammar.allowed(len(logits), stop_tokens)
        except GreenroomError as error:
            self.failure = error.with_traceback(None)
            return None
        return logits.where(torch.from_numpy(allowed).to(logits.device), -torch.inf)

    def weigh(self, logits: torch.Tensor, token: int) -> None:
        if self.rivals is not None:
            logprobs = logits.log_softmax(dim=-1).clamp(min=_LEAST_LOGPROB)
            values, tokens = logprobs.topk(min(self.rivals, len(logprobs)))
            self._weighed = Odds(
                token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True))
            )

    def advance(self, token: int) -> bool:
        """False if the grammar has failed."""
        if self.grammar:
            try:
                self.grammar.advance(token)
            except GreenroomError as error:
                self.failure = error.with_traceback(None)
                return False
        if self._offsets is not None and (self.presence_penalty or self.frequency_penalty):
            self._offsets[token] -= self.frequency_penalty + (0 if token in self._seen else self.presence_penalty)
            self._seen.add(token)
        if self._weighed:
            self.odds.append(self._weighed)
        return True
