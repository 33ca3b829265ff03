"""The chunks of a streamed answer, as far as they are read. Servers leave out or null what they like."""

import math

from pydantic import Field

from ...schema.base import Record
from ...schema.events import TokenChance

IMPOSSIBLE = -9999.0
"""OpenAI's log-probability in place of minus infinity, which JSON lacks."""


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE


class Chance(Record):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: list["Chance"] | None = None

    def kept(self, alternatives: int) -> TokenChance:
        others = [other.kept(0) for other in (self.top_logprobs or [])[:alternatives]]
        return TokenChance(token=self.token, logprob=_finite(self.logprob), bytes=self.bytes, top_logprobs=others)


class Logprobs(Record):
    content: list[Chance] | None = None
    # The older form, of text completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def chances(self, alternatives: int) -> list[TokenChance]:
        found = list(self.content or [])
        for place, (token, logprob) in enumerate(zip(self.tokens or [], self.token_logprobs or [], strict=False)):
            beside = self.top_logprobs[place] if place < len(self.top_logprobs or []) and self.top_logprobs else None
            others = [Chance(token=other, logprob=value) for other, value in (beside or {}).items()]
            others.sort(key=lambda other: -_finite(other.logprob))
            found.append(Chance(token=token, logprob=logprob, top_logprobs=others))
        return [chance.kept(alternatives) for chance in found]


class Function(Record):
    name: str | None = None
    arguments: str | None = None


class CallPiece(Record):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Piece(Record):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallPiece] | None = None


class Choice(Record):
    delta: Piece | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class PromptDetails(Record):
    cached_tokens: int | None = None


class Usage(Record):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class GroqExtras(Record):
    usage: Usage | None = None
    error: object = None


class Chunk(Record):
    model: str | None = None
    choices: list[Choice] | None = None
    usage: Usage | None = None
    x_groq: GroqExtras = Field(default_factory=lambda: GroqExtras())
    error: object = None
