"""Parse a request's messages and tools, and convert them to the form that chat templates take."""

# Pydantic copies defaults; ruff cannot see that these classes are models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import from_json

from ...data.dialects.messages import Message, Messages
from ...data.dialects.parts import join_parts
from .fields import ANY_VALUE, Fields

FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class CalledFunction(Fields):
    # The `openai` package adds this to the replies that it parses, and they come back as history.
    harmless = {"parsed_arguments": ANY_VALUE}

    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, arguments: Any) -> Any:
        """Decode a call's arguments. Cut-off ones are kept, as the model must be sent them with the tool's error."""
        if not isinstance(arguments, str):
            return arguments
        try:
            decoded = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        except ValueError:
            decoded = None
        # Templates take arguments only as a mapping.
        return decoded if isinstance(decoded, dict) else {"unparsed_arguments": arguments}


class ToolCallParam(Fields):
    harmless = {"index": ANY_VALUE}

    type: Literal["function"] = "function"
    id: str | None = None
    function: CalledFunction


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(
                f'only text can be read, in parts such as {{"type": "text", "text": "…"}}; got {kind!r:.40}.'
            )
        texts.append(part[kind])
    return join_parts(texts)


class ChatMessage(Fields):
    # OpenRouter's reasoning_details repeats the reasoning, with signatures that only its providers read.
    harmless = dict.fromkeys(("annotations", "parsed", "reasoning_details"), ANY_VALUE) | {
        "audio": (),
        "function_call": (),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = Field(default=None, validate_default=True)
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCallParam] = []
    tool_call_id: str | None = None

    @field_validator("content")
    @classmethod
    def _present(cls, content: str | None, info: ValidationInfo) -> str | None:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("only an assistant's message may be without content.")
        return content

    @field_validator("tool_calls", "reasoning_content", "reasoning", "refusal")
    @classmethod
    def _by_the_assistant(cls, value: Any, info: ValidationInfo) -> Any:
        if value and info.data.get("role") != "assistant":
            raise ValueError("only an assistant's message may have this.")
        return value


def for_template(messages: list[ChatMessage]) -> Messages:
    called = {call.id: call.function.name for message in messages for call in message.tool_calls if call.id}

    def turn(message: ChatMessage) -> Message:
        extras = {
            # Some templates name the function in its result, where the protocol gives only the call's id.
            "name": message.name or called.get(message.tool_call_id or ""),
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_calls": [
                {"type": "function", "function": dict(call.function), **({"id": call.id} if call.id else {})}
                for call in message.tool_calls
            ],
        }
        return {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.content or message.refusal or "",
            **{key: value for key, value in extras.items() if value},
        }

    return [turn(message) for message in messages]


class FunctionParam(Fields):
    name: FunctionName
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError("must be the schema of an object.")
        return schema


class Tool(Fields):
    type: Literal["function"]
    function: FunctionParam

    def for_template(self) -> dict[str, Any]:
        unsaid = set() if self.function.strict else {"strict"}
        return {"type": "function", "function": self.function.model_dump(exclude=unsaid)}
