"""Write replies in OpenAI's shapes, whole and in chunks."""

import codecs
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ...common.errors import GreenroomError
from ...common.operation import TextDelta, TokenChance
from ...schema.chat import Reply
from ..errors import openai_error
from .requests import CompletionRequest, OpenAIRequest

Json = dict[str, Any]
_DONE = "data: [DONE]\n\n"
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def frame(chunk: Json) -> str:
    return f"data: {_encode(chunk)}\n\n"


def source_of(reply: Reply) -> Json:
    """Return the fields that say which model and backend answered."""
    about = {"backend": reply.backend, "adapter_sha256": reply.adapter_sha256, "fallback": reply.fallback}
    training = {} if reply.run is None else {"run": reply.run, "step": reply.step}
    label = {} if reply.confidence is None else {"confidence": reply.confidence}
    return {
        "model": "@".join(filter(None, (reply.archetype, reply.version))),
        "greenroom": {**about, "base_model": reply.model, **training, **label},
    }


class Writer(ABC):
    """Writes the answer to one request. A choice is known by its index. All but `whole` return stream events."""

    id: str
    n: int
    """The choices for each prompt."""
    streaming: bool

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def start(self, index: int, header: Reply) -> str: ...

    @abstractmethod
    def piece(self, index: int, delta: TextDelta) -> str: ...

    @abstractmethod
    def end(self, index: int, reply: Reply) -> str: ...

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> str: ...

    @abstractmethod
    def failure(self, error: GreenroomError) -> str: ...


class CompletionWriter(Writer):
    """What chat and text completions have in common."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: OpenAIRequest) -> None:
        self.n = request.n
        self.streaming = request.stream
        self._with_usage = request.stream_options.include_usage
        self.id = f"{self.prefix}-{secrets.token_hex(12)}"
        self._identity = {"id": self.id, "created": int(time.time())}
        self._envelopes: dict[int, str] = {}
        self._around_text: dict[int, tuple[str, str]] = {}

    @abstractmethod
    def _whole(self, index: int, reply: Reply) -> Json: ...

    @abstractmethod
    def _first_chunks(self, index: int) -> list[Json]: ...

    @abstractmethod
    def _piece(self, index: int, delta: TextDelta) -> Json: ...

    @abstractmethod
    def _last_chunks(self, index: int, reply: Reply) -> list[Json]: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        source, choices = source_of(replies[0]), []
        for index, reply in enumerate(replies):
            # A deploy or a fallback can come between two choices.
            own = source_of(reply)
            whole = {"index": index, **self._whole(index, reply), "finish_reason": reply.finish_reason}
            choices.append(whole if own == source else whole | own)
        return {
            **self._identity,
            "object": self.whole_kind,
            **source,
            "choices": choices,
            "usage": self._usage(replies),
        }

    def start(self, index: int, header: Reply) -> str:
        # The `openai` package needs the choices to open in order, so any before this one open with it.
        new = range(len(self._envelopes), index + 1)
        self._envelopes |= dict.fromkeys((*new, index), self._envelope(header))
        return "".join(self._chunk(number, choice) for number in new for choice in self._first_chunks(number))

    def piece(self, index: int, delta: TextDelta) -> str:
        if delta.reasoning or delta.logprobs is not None:
            return self._chunk(index, self._piece(index, delta))
        # Plain text is nearly every chunk, and they differ in nothing else.
        if index not in self._around_text:
            before, _, after = self._chunk(index, self._piece(index, TextDelta("?"))).rpartition('"?"')
            self._around_text[index] = before, after
        return _encode(delta.text).join(self._around_text[index])

    def end(self, index: int, reply: Reply) -> str:
        if reply.confidence is not None:
            self._envelopes[index] = self._envelope(reply)
        return "".join(self._chunk(index, choice) for choice in self._last_chunks(index, reply))

    def closing(self, replies: Sequence[Reply]) -> str:
        if not self._with_usage:
            return _DONE
        envelope = json.loads(self._envelopes[0].removeprefix("data: ") + "}")
        return frame(envelope | {"choices": [], "usage": self._usage(replies)}) + _DONE

    def failure(self, error: GreenroomError) -> str:
        return frame(openai_error(error))

    def _envelope(self, reply: Reply) -> str:
        """Write a chunk's fields once and leave the object open, as they are most of every chunk."""
        usage = {"usage": None} if self._with_usage else {}
        return frame({**self._identity, "object": self.chunk_kind, **source_of(reply), **usage}).rstrip()[:-1]

    def _chunk(self, index: int, choice: Json) -> str:
        whole = {"index": index, "logprobs": None, "finish_reason": None, **choice}
        return f'{self._envelopes[index]},"choices":[{_encode(whole)}]}}\n\n'

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """Add up the token counts. A prompt counts once, however many choices it has."""
        prompts = [replies[first : first + self.n] for first in range(0, len(replies), self.n)]
        read = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(reply.cached_tokens for reply in choices) for choices in prompts)
        written = sum(reply.tokens for reply in replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatWriter(CompletionWriter):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole(self, index: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": _calls(reply)}
        return {"message": message, "logprobs": chat_logprobs(reply.logprobs)}

    def _first_chunks(self, index: int) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _piece(self, index: int, delta: TextDelta) -> Json:
        parts = {"content": delta.text, "reasoning_content": delta.reasoning}
        return {"delta": {key: text for key, text in parts.items() if text}, "logprobs": chat_logprobs(delta.logprobs)}

    def _last_chunks(self, index: int, reply: Reply) -> list[Json]:
        calls = [{"delta": {"tool_calls": [{"index": place, **call}]}} for place, call in enumerate(_calls(reply))]
        return [*calls, {"delta": {}, "finish_reason": reply.finish_reason}]


def _calls(reply: Reply) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.tool_calls
    ]


def chat_logprobs(logprobs: list[TokenChance] | None) -> Json | None:
    if logprobs is None:
        return None
    flat = {"top_logprobs": {"__all__": {"top_logprobs"}}}
    return {"content": [entry.model_dump(exclude=flat) for entry in logprobs], "refusal": None}


class _Offsets:
    """Tracks where each token begins, in characters from the start of the prompt."""

    def __init__(self, start: int) -> None:
        self._place = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, entry: TokenChance) -> int:
        place = self._place
        self._place += len(entry.token if entry.bytes is None else self._decoder.decode(bytes(entry.bytes)))
        return place


class TextWriter(CompletionWriter):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest) -> None:
        super().__init__(request)
        texts = [prompt if isinstance(prompt, str) else "" for prompt in request.prompt for _ in range(request.n)]
        self._echoes = [text if request.echo else "" for text in texts]
        self._offsets = [_Offsets(len(text)) for text in texts]

    def _whole(self, index: int, reply: Reply) -> Json:
        return {"text": self._echoes[index] + reply.text, "logprobs": self._logprobs(index, reply.logprobs)}

    def _first_chunks(self, index: int) -> list[Json]:
        return [{"text": self._echoes[index]}] if self._echoes[index] else []

    def _piece(self, index: int, delta: TextDelta) -> Json:
        return {"text": delta.text, "logprobs": self._logprobs(index, delta.logprobs)}

    def _last_chunks(self, index: int, reply: Reply) -> list[Json]:
        return [{"text": "", "finish_reason": reply.finish_reason}]

    def _logprobs(self, index: int, logprobs: list[TokenChance] | None) -> Json | None:
        if logprobs is None:
            return None
        return {
            "tokens": [entry.token for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [{top.token: top.logprob for top in (*entry.top_logprobs, entry)} for entry in logprobs],
            "text_offset": [self._offsets[index].of(entry) for entry in logprobs],
        }
