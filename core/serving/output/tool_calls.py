"""Parse tool calls out of a reply's text.

Three forms are known. Hermes and Qwen write `<tool_call>{"name": …, "arguments": …}</tool_call>`; later Qwens put
`<function=NAME><parameter=KEY>…` between the same tags; and Llama's whole reply is `{"name": …, "parameters": …}`.
"""

import functools
import json
import re
import secrets
from typing import Any, Literal

from ...data.dialects.messages import Tools
from ...data.rendering import Renderer
from ...schema.chat import ToolCall
from .stop_strings import undecided_from

OPEN, CLOSE = "<tool_call>", "</tool_call>"
Form = Literal["tagged", "bare"]

_BARE_OPENINGS = ('{"name":', '{"type":"function"')
_SPACE = re.compile(r"\s*")
_BETWEEN_BARE_CALLS = re.compile(r"[\s;]*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON = json.JSONDecoder()


@functools.lru_cache(maxsize=16)
def form_of(renderer: Renderer) -> Form | None:
    """Find how a template writes a call, by rendering one. None if `ToolCallParser` cannot read it."""
    if renderer.features.tools and not renderer.features.calls:
        # It teaches the model a form of its own, where the trial would show the one that we write in its place.
        return None
    tools = [{"type": "function", "function": {"name": "probe", "description": "", "parameters": {"properties": {}}}}]
    call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    (example,) = renderer.examples(turns, tools)
    written: str = renderer.tokenizer.decode([label for label in example.labels if label >= 0])
    form: Form = "tagged" if OPEN in written else "bare"
    reader = ToolCallParser(tools)
    reader.feed(written if form == "tagged" else written.lstrip().removeprefix("<|python_tag|>"), final=True)
    return form if [call.arguments for call in reader.calls] == ['{"key": "value"}'] else None


class ToolCallParser:
    """Takes tool calls out of streamed text. What proves to be no whole call to an offered tool stays text."""

    def __init__(self, tools: Tools) -> None:
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._at_start = True
        self._in_call = False
        self.held = ""
        self.calls: list[ToolCall] = []

    def feed(self, piece: str, final: bool) -> str:
        self.held += piece
        if final:
            text, self.held = self._read(self.held), ""
            return text
        if self._in_call:
            return ""
        if self._at_start:
            opening = "".join(self.held.split())
            self._in_call = opening.startswith(_BARE_OPENINGS)
            if self._in_call or any(bare.startswith(opening) for bare in _BARE_OPENINGS):
                return ""
            self._at_start = False
        self._in_call = OPEN in self.held
        # The white space before a call goes with it.
        text = self.held[: self.held.find(OPEN) if self._in_call else undecided_from(self.held, OPEN)].rstrip()
        self.held = self.held[len(text) :]
        return text

    def _read(self, text: str) -> str:
        place, kept = 0, ""
        while self._at_start and (found := self._call_at(text, place)):
            self.calls.append(found[0])
            place = _after(_BETWEEN_BARE_CALLS, text, found[1])
        while (start := text.find(OPEN, place)) >= 0:
            inside = start + len(OPEN)
            if found := self._call_at(text, _after(_SPACE, text, inside)):
                self.calls.append(found[0])
                kept += text[place:start].rstrip()
                place = _after(_SPACE, text, found[1])
                place += len(CLOSE) if text.startswith(CLOSE, place) else 0
            else:
                kept, place = kept + text[place:inside], inside
        kept += text[place:]
        return kept.rstrip() if self.calls else kept

    def _call_at(self, text: str, place: int) -> tuple[ToolCall, int] | None:
        """Parse a call at this place, and return it with where it ends."""
        try:
            if function := _FUNCTION.match(text, place):
                name, end = function[1], function.end()
                known = self._schemas[name].get("properties") or {}
                arguments = {key: _typed(value, known.get(key)) for key, value in _PARAMETER.findall(function[2])}
            else:
                fields, end = _JSON.raw_decode(text, place)
                name, arguments = fields["name"], fields["arguments" if "arguments" in fields else "parameters"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name not in self._schemas or not isinstance(arguments, dict):
                return None
            # Half a surrogate pair goes back to being an escape.
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        return ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=encoded.decode()), end


def _after(pattern: re.Pattern[str], text: str, place: int) -> int:
    return match.end() if (match := pattern.match(text, place)) else place


def _typed(value: str, schema: object) -> object:
    """Convert an unquoted parameter by its schema, which alone can tell the text "1" from the number."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if any("string" in option.get("type", "") for option in options):
        return value
    try:
        return _PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value)
    except ValueError:
        return value
