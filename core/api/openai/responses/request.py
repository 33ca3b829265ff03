"""A request for a response, and its translation to a chat completion request."""

# Pydantic copies defaults; ruff cannot see that these classes are models.
# ruff: noqa: RUF012

from typing import Any

from pydantic import Field, field_validator

from ....common.errors import InvalidInputError
from ....data.dialects.parts import join_parts
from ..fields import ANY_VALUE, Fields, refusal
from ..replies import Json
from ..requests import ChatCompletionRequest
from .history import ResponseHistory

_SAME = ("model", "user", "metadata", "stream", "temperature", "top_p", "parallel_tool_calls")
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "seed", "presence_penalty", "frequency_penalty")
_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_LOGPROBS = "message.output_text.logprobs"


class TextOptions(Fields):
    harmless = {"verbosity": ("medium",)}

    format: Json = {"type": "text"}


class ReasoningOptions(Fields):
    harmless = dict.fromkeys(("summary", "generate_summary"), ANY_VALUE)

    effort: str | None = None


class ResponseRequest(Fields):
    harmless = {
        **dict.fromkeys(("safety_identifier", "prompt_cache_key", "stream_options", "max_tool_calls"), ANY_VALUE),
        **{key: ChatCompletionRequest.harmless[key] for key in ("service_tier", "prompt_cache_retention")},
        "background": (False,),
        "truncation": ("disabled",),
        **dict.fromkeys(("conversation", "prompt", "context_management"), ()),
    }

    model: str
    input: list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Json] = []
    tool_choice: Any = "auto"
    include: list[str] = Field(default=[], description="Only log-probabilities count: the rest is of OpenAI's tools.")
    top_logprobs: int = 0
    parallel_tool_calls: bool = True
    stream: bool = False
    # The chat request checks these.
    user: Any = None
    metadata: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None

    @field_validator("input", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def conversation(self, history: ResponseHistory) -> list[Json]:
        """Return the items of the previous response and of this request, with each reference looked up."""
        previous = self.previous_response_id
        earlier = history.get(previous, "previous_response_id").conversation if previous else []
        return [*earlier, *(history.item(str(item.get("id"))) if _is_reference(item) else item for item in self.input)]

    def as_chat(self, conversation: list[Json]) -> ChatCompletionRequest:
        body = {key: getattr(self, key) for key in (*_SAME, *_EXTENSIONS)}
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        body |= {"messages": system + _messages(conversation, len(conversation) - len(self.input))}
        body |= {"max_tokens": self.max_output_tokens, "reasoning_effort": self.reasoning.effort}
        body |= {"logprobs": _LOGPROBS in self.include or self.top_logprobs > 0, "top_logprobs": self.top_logprobs}
        body |= {"tools": list(map(_nested, self.tools)), "tool_choice": _nested(self.tool_choice)}
        if "format" in self.text.model_fields_set:
            wanted = self.text.format
            body["response_format"] = _nested(wanted, "json_schema") if wanted.get("type") == "json_schema" else wanted
        return ChatCompletionRequest.parse(body)


def in_own_terms(error: InvalidInputError) -> InvalidInputError:
    """Make an error about a chat request name the field that the caller sent."""
    param = error.param or ""
    own = _RENAMED.get(param.partition("[")[0], param.replace(".function.", "."))
    if own == param:
        return error
    message = str(error)
    return type(error)(own + message.removeprefix(param) if message.startswith(param) else message).about(own)


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


def _nested(flat: Any, key: str = "function") -> Any:
    """Move a tool's, a choice's or a format's fields under `key`, where chat has them."""
    if not isinstance(flat, dict):
        return flat
    return {"type": flat.get("type"), key: {name: value for name, value in flat.items() if name != "type"}}


def _text(content: Any, param: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [{}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(text := part.get("text", part.get("refusal")), str):
            raise refusal(param, f"only text can be read, in parts of the type input_text; got {kind!r:.40}.")
        texts.append(text)
    return join_parts(texts)


def _messages(items: list[Json], earlier: int) -> list[Json]:
    """Convert items to messages. A reply's reasoning, text and calls are items of their own, and make one message."""
    messages: list[Json] = []

    def reply(*, unless_it_has: tuple[str, ...] = ()) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        param, kind = f"input[{index - earlier}]", item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            reply(unless_it_has=("content",))["content"] = _text(item.get("content"), f"{param}.content")
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _text(item.get("content"), f"{param}.content")})
        elif kind == "reasoning":
            thought = _text(item.get("content") or item.get("summary"), f"{param}.content")
            reply(unless_it_has=("content", "tool_calls", "reasoning_content"))["reasoning_content"] = thought
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "function_call_output":
            output = _text(item.get("output"), f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        else:
            raise refusal(f"{param}.type", f"Greenroom cannot read an item of the type {kind!r:.40}.")
    return messages
