"""Parse a server's OpenAI-style event stream into text deltas and a reply.

Every field of a chunk is optional, since servers leave out or null what they like.
"""

import math
import secrets
import time
from typing import Literal

from pydantic import AliasPath, Field, ValidationError

from ...common.errors import UnavailableError
from ...common.operation import OperationContext, TextDelta, TokenChance
from ...common.records import Record
from ...schema.chat import Reply, ToolCall
from ..metering import Tokens
from ..output.reasoning import ReasoningParser
from ..request import GenerationRequest
from .base import TokenCounter
from .http import HttpError, complaint_in

IMPOSSIBLE = -9999.0
"""OpenAI's log-probability in place of minus infinity, which JSON lacks."""
Finish = Literal["stop", "length", "tool_calls", "cancelled"]
_FINISHES: dict[str, Finish] = {"stop": "stop", "eos": "stop", "length": "length", "tool_calls": "stop"}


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

    def entries(self, alternatives: int) -> list[TokenChance]:
        found = list(self.content or [])
        for place, (token, logprob) in enumerate(zip(self.tokens or [], self.token_logprobs or [], strict=False)):
            beside = self.top_logprobs[place] if place < len(self.top_logprobs or []) and self.top_logprobs else None
            others = [ChunkLogprob(token=other, logprob=value) for other, value in (beside or {}).items()]
            others.sort(key=lambda other: -_finite(other.logprob))
            found.append(ChunkLogprob(token=token, logprob=logprob, top_logprobs=others))
        return [entry.kept(alternatives) for entry in found]


class ToolCallDelta(Record):
    index: int | None = None
    id: str | None = None
    name: str | None = Field(default=None, validation_alias=AliasPath("function", "name"))
    arguments: str | None = Field(default=None, validation_alias=AliasPath("function", "arguments"))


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


class ChunkUsage(Record):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = Field(
        default=None, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens")
    )


class Chunk(Record):
    model: str | None = None
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    error: object = None
    groq_usage: ChunkUsage | None = Field(default=None, validation_alias=AliasPath("x_groq", "usage"))
    groq_error: object = Field(default=None, validation_alias=AliasPath("x_groq", "error"))


class StreamParser:
    def __init__(
        self, header: Reply, model: str, request: GenerationRequest, task: OperationContext, counter: TokenCounter
    ) -> None:
        """`header` says who answers. If it names no model, the stream's word is taken, or else `model`."""
        self._header = header
        self._request = request
        self._task = task
        self._counter = counter
        self._started = time.perf_counter()
        self._first: float | None = None
        # Some servers leave the <think> block in the text. What continues a text keeps its leading space.
        self._thinking = ReasoningParser(opened=False) if request.prompt is None and not request.continues else None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[TokenChance] = []
        self._calls: dict[int, ToolCall] = {}
        self._pieces = 0
        self._usage = ChunkUsage()
        self._model = model
        self.finish: Finish | None = None

    def begun(self) -> bool:
        return self._first is not None

    @property
    def used(self) -> Tokens | None:
        """Return the server's own token counts, but only at the end: some send running counts."""
        prompt, reply = self._usage.prompt_tokens, self._usage.completion_tokens
        if not self.finish or prompt is None or reply is None or not 0 <= min(prompt, reply) <= prompt + reply < 2**40:
            return None
        return Tokens(prompt, reply)

    def feed(self, line: bytes) -> bool:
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
        if error := chunk.error or chunk.groq_error:
            raise HttpError("reported an error", complaint_in(error), status=200)
        self._usage = chunk.usage or chunk.groq_usage or self._usage
        self._model = chunk.model or self._model
        if chunk.choices and not self.finish:
            self._take(chunk.choices[0])
        return False

    def _take(self, choice: ChunkChoice) -> None:
        piece, alternatives = choice.delta or ChoiceDelta(), self._request.top_logprobs
        text, reasoning = piece.content or choice.text or "", piece.reasoning_content or piece.reasoning or ""
        logprobs = choice.logprobs.entries(alternatives) if choice.logprobs and alternatives is not None else []
        if choice.finish_reason and choice.finish_reason not in _FINISHES:
            raise HttpError("gave the reply up", choice.finish_reason, status=200)
        if text or reasoning or logprobs or piece.tool_calls:
            self._begin()
            self._pieces += 1
            self._counter.tokens_generated += 1
            for call in piece.tool_calls or []:
                self._extend(call)
            thought, text = self._thinking.feed(text, final=False) if self._thinking else ("", text)
            self._emit(text, reasoning + thought, logprobs)
        if choice.finish_reason:
            self._begin()
            self.finish = _FINISHES[choice.finish_reason]

    def _begin(self) -> None:
        if self._first is None:
            self._first = time.perf_counter()
            self._header.model = self._header.model or self._model
            self._request.on_start(self._header.model_copy())

    def _extend(self, piece: ToolCallDelta) -> None:
        place = piece.index
        if place is None:
            place = len(self._calls) if piece.id else max(self._calls, default=0)
        call = self._calls.setdefault(place, ToolCall(id=f"call_{secrets.token_hex(12)}", name="", arguments=""))
        call.id = piece.id or call.id
        call.name = piece.name or call.name
        call.arguments += piece.arguments or ""

    def _emit(self, text: str, reasoning: str, logprobs: list[TokenChance]) -> None:
        if text or reasoning or logprobs:
            self._text.append(text)
            self._reasoning.append(reasoning)
            self._logprobs += logprobs
            self._task.emit(TextDelta(text, reasoning, logprobs or None))

    def reply(self, finish: Finish) -> Reply:
        if self._thinking:
            thought, text = self._thinking.feed("", final=True)
            self._emit(text, thought, [])
        ended, usage = time.perf_counter(), self._usage
        first, tokens = self._first or ended, usage.completion_tokens or self._pieces
        # The arguments of a call that was cut short are not JSON.
        calls = list(self._calls.values()) if finish == "stop" else []
        if not self._request.parallel_tool_calls:
            # llama-server makes several all the same.
            calls = calls[:1]
        reply = self._header.model_copy(
            update={
                "text": "".join(self._text),
                "reasoning": "".join(self._reasoning),
                "tool_calls": [call.model_copy(update={"arguments": call.arguments or "{}"}) for call in calls],
                "logprobs": None if self._request.top_logprobs is None else self._logprobs,
                "tokens": tokens,
                "prompt_tokens": usage.prompt_tokens or 0,
                "cached_tokens": usage.cached_tokens or 0,
                "latency_ms": 1000 * (ended - self._started),
                "first_token_ms": 1000 * (first - self._started) if self._pieces else None,
                "tokens_per_second": (tokens - 1) / (ended - first) if self._pieces > 1 and ended > first else None,
                "finish_reason": "tool_calls" if calls else finish,
            }
        )
        if finish != "cancelled" and (ignored := _ignored(self._request, reply)):
            raise UnavailableError(f"{reply.backend} ignored {ignored}. Ask without that, or use another backend.")
        return reply


def _ignored(request: GenerationRequest, reply: Reply) -> str | None:
    """Name a parameter that the reply shows was ignored. Some servers silently drop what they do not know."""
    if reply.logprobs == [] and reply.text and not request.logprobs_optional:
        return "logprobs"
    if request.tool_choice == "none":
        return "tool_choice" if reply.tool_calls else None
    return "tool_choice" if request.must_call and reply.finish_reason == "stop" else None


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE
