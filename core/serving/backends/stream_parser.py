"""A streamed answer as deltas and, if it comes to a proper end, a reply."""

import math
import secrets
import time
from collections.abc import Callable
from typing import Literal

from pydantic import Field, ValidationError

from ...common.errors import UnavailableError
from ...common.operation import OperationContext, TextDelta, TokenChance
from ...common.records import Record
from ...schema.chat import Reply, ToolCall
from ..metering import Tokens
from ..output.reasoning import ReasoningParser
from ..request import GenerationRequest
from .http import HttpError, complaint_in

IMPOSSIBLE = -9999.0
"""OpenAI's log-probability in place of minus infinity, which JSON lacks."""


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE


class ChunkLogprob(Record):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: list["ChunkLogprob"] | None = None

    def kept(self, alternatives: int) -> TokenChance:
        others = [other.kept(0) for other in (self.top_logprobs or [])[:alternatives]]
        return TokenChance(token=self.token, logprob=_finite(self.logprob), bytes=self.bytes, top_logprobs=others)


class Logprobs(Record):
    content: list[ChunkLogprob] | None = None
    # The older form, of text completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def chances(self, alternatives: int) -> list[TokenChance]:
        found = list(self.content or [])
        for place, (token, logprob) in enumerate(zip(self.tokens or [], self.token_logprobs or [], strict=False)):
            beside = self.top_logprobs[place] if place < len(self.top_logprobs or []) and self.top_logprobs else None
            others = [ChunkLogprob(token=other, logprob=value) for other, value in (beside or {}).items()]
            others.sort(key=lambda other: -_finite(other.logprob))
            found.append(ChunkLogprob(token=token, logprob=logprob, top_logprobs=others))
        return [chance.kept(alternatives) for chance in found]


class FunctionDelta(Record):
    name: str | None = None
    arguments: str | None = None


class ToolCallDelta(Record):
    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None


class ChoiceDelta(Record):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChunkChoice(Record):
    delta: ChoiceDelta | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class PromptDetails(Record):
    cached_tokens: int | None = None


class ChunkUsage(Record):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class GroqExtras(Record):
    usage: ChunkUsage | None = None
    error: object = None


class Chunk(Record):
    model: str | None = None
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    x_groq: GroqExtras = Field(default_factory=lambda: GroqExtras())
    error: object = None


Finish = Literal["stop", "length", "tool_calls", "cancelled"]
_FINISHES: dict[str, Finish] = {"stop": "stop", "eos": "stop", "length": "length", "tool_calls": "stop"}


class StreamParser:
    def __init__(
        self, heading: Reply, model: str, question: GenerationRequest, task: OperationContext, count: Callable[[], None]
    ) -> None:
        """`heading` says who answers. If it names no model, the stream's word is taken, or else `model`."""
        self._heading = heading
        self._question = question
        self._task = task
        self._count = count
        self._started = time.perf_counter()
        self._first: float | None = None
        # Some servers leave the <think> block in the text.
        self._thinking = ReasoningParser(opened=False) if question.prompt is None else None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._chances: list[TokenChance] = []
        self._calls: dict[int, ToolCall] = {}
        self._pieces = 0
        self._usage = ChunkUsage()
        self._model = model
        self.finish: Finish | None = None

    def begun(self) -> bool:
        return self._first is not None

    @property
    def used(self) -> Tokens | None:
        """Only by the server's own word, and only at the end: some send running counts."""
        prompt, reply = self._usage.prompt_tokens, self._usage.completion_tokens
        if not self.finish or prompt is None or reply is None or not 0 <= min(prompt, reply) <= prompt + reply < 2**40:
            return None
        return Tokens(prompt, reply)

    def hear(self, line: bytes) -> bool:
        self._task.check()
        field, _, data = (part.strip() for part in line.partition(b":"))
        if field not in (b"data", b"error") or not data:
            return False
        if data == b"[DONE]":
            return True
        try:
            # Older llama-servers report a failure in a field of their own.
            chunk = Chunk.model_validate_json(data if field == b"data" else b'{"error":%b}' % data)
        except ValidationError:
            raise HttpError("sent something that is not OpenAI's protocol", status=200) from None
        if error := chunk.error or chunk.x_groq.error:
            raise HttpError("reported an error", complaint_in(error), status=200)
        self._usage = chunk.usage or chunk.x_groq.usage or self._usage
        self._model = chunk.model or self._model
        if chunk.choices and not self.finish:
            self._take(chunk.choices[0])
        return False

    def _take(self, choice: ChunkChoice) -> None:
        piece, alternatives = choice.delta or ChoiceDelta(), self._question.top_logprobs
        text, reasoning = piece.content or choice.text or "", piece.reasoning_content or piece.reasoning or ""
        chances = choice.logprobs.chances(alternatives) if choice.logprobs and alternatives is not None else []
        if choice.finish_reason and choice.finish_reason not in _FINISHES:
            raise HttpError("gave the reply up", choice.finish_reason, status=200)
        if text or reasoning or chances or piece.tool_calls:
            self._begin()
            self._pieces += 1
            self._count()
            for call in piece.tool_calls or []:
                self._extend(call)
            thought, text = self._thinking.feed(text, final=False) if self._thinking else ("", text)
            self._emit(text, reasoning + thought, chances)
        if choice.finish_reason:
            self._begin()
            self.finish = _FINISHES[choice.finish_reason]

    def _begin(self) -> None:
        if self._first is None:
            self._first = time.perf_counter()
            self._heading.model = self._heading.model or self._model
            self._question.on_start(self._heading.model_copy())

    def _extend(self, piece: ToolCallDelta) -> None:
        place = piece.index
        if place is None:
            place = len(self._calls) if piece.id else max(self._calls, default=0)
        call = self._calls.setdefault(place, ToolCall(id=f"call_{secrets.token_hex(12)}", name="", arguments=""))
        call.id = piece.id or call.id
        if piece.function:
            call.name = piece.function.name or call.name
            call.arguments += piece.function.arguments or ""

    def _emit(self, text: str, reasoning: str, chances: list[TokenChance]) -> None:
        if text or reasoning or chances:
            self._text.append(text)
            self._reasoning.append(reasoning)
            self._chances += chances
            self._task.emit(TextDelta(text, reasoning, chances or None))

    def reply(self, finish: Finish) -> Reply:
        if self._thinking:
            thought, text = self._thinking.feed("", final=True)
            self._emit(text, thought, [])
        ended, usage = time.perf_counter(), self._usage
        first, tokens = self._first or ended, usage.completion_tokens or self._pieces
        # The arguments of a call that was cut short are not JSON.
        calls = list(self._calls.values()) if finish == "stop" else []
        if not self._question.parallel_tool_calls:
            # llama-server makes several all the same.
            calls = calls[:1]
        reply = self._heading.model_copy(
            update={
                "text": "".join(self._text),
                "reasoning": "".join(self._reasoning),
                "tool_calls": [call.model_copy(update={"arguments": call.arguments or "{}"}) for call in calls],
                "logprobs": None if self._question.top_logprobs is None else self._chances,
                "tokens": tokens,
                "prompt_tokens": usage.prompt_tokens or 0,
                "cached_tokens": (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens) or 0,
                "latency_ms": 1000 * (ended - self._started),
                "first_token_ms": 1000 * (first - self._started) if self._pieces else None,
                "tokens_per_second": (tokens - 1) / (ended - first) if self._pieces > 1 and ended > first else None,
                "finish_reason": "tool_calls" if calls else finish,
            }
        )
        if finish != "cancelled" and (ignored := _ignored(self._question, reply)):
            raise UnavailableError(f"{reply.backend} ignored {ignored}. Ask without that, or use another backend.")
        return reply


def _ignored(question: GenerationRequest, reply: Reply) -> str | None:
    """Some servers drop what they do not know without a word. This is what the reply itself gives away."""
    if reply.logprobs == [] and reply.text:
        return "logprobs"
    if question.tool_choice == "none":
        return "tool_choice" if reply.tool_calls else None
    return "tool_choice" if question.must_call and reply.finish_reason == "stop" else None
