"""Parse tool calls out of a reply's text.

A family's own form is read by transformers' parser, with a response template. Two JSON forms are read here, for any
model: that of Hermes and Qwen, `<tool_call>{"name": …, "arguments": …}</tool_call>`, and Llama's, whose whole reply is
`{"name": …, "parameters": …}`. TRL's templates for those cut a call at a tag inside a string, or find one in prose.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ...data.dialects.messages import Tools
from ...data.rendering import Renderer
from ...models import runtime
from ...schema.chat import ToolCall
from .response_templates import BARE_KEY, Family, ResponseTemplate, compiled, family_templates, own_template
from .spelled_tags import BREAK
from .stop_strings import undecided_from

OPEN, CLOSE = "<tool_call>", "</tool_call>"
Form = Literal["tagged", "bare", "own"] | Family

_BARE_OPENINGS = ('{"name":', '{"type":"function"')
_SPACE = re.compile(r"\s*")
_BETWEEN_BARE_CALLS = re.compile(r"[\s;]*")
_OPENING_TAG = re.compile(r"<\w")
_JSON_STRING = r'"(?:\\.|[^"\\])*"'
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON = json.JSONDecoder()
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class _Found(NamedTuple):
    functions: list[dict[str, Any]]
    end: int
    unquoted: bool = False
    """Whether every argument is still text."""


class CallReader:
    """Reads calls by the `tool_calls` field of a response template."""

    def __init__(self, template: ResponseTemplate) -> None:
        with runtime.importing():
            from transformers.utils.chat_parsing import parse_response
        calls = compiled(template | {"fields": {"tool_calls": template["fields"]["tool_calls"] | {"repeats": True}}})
        self._parse = functools.partial(parse_response, response_template=calls, prefix="")
        self._field = calls.fields["tool_calls"]
        self.opening = self._field.open_re

    def read(self, text: str, place: int) -> _Found | None:
        field = self._field
        if not (opened := self.opening.match(text, place)):
            return None
        closed = field.close_re and field.close_re.search(text, opened.end())
        if unquoted := field.content == "xml-inline":
            # The parser would pass over an argument that was cut short. JSON shows by itself whether it is whole.
            body = text[opened.end() : closed.start()] if closed else None
            if body is None or _OPENING_TAG.search(
                re.sub(field.content_args["tag_pattern"], "", body, flags=re.DOTALL)
            ):
                return None
        end = closed.end() if closed else len(text)
        (found,) = self._parse(opened[0] + self._with_quoted_keys(text[opened.end() : end]))["tool_calls"]
        return _Found([call["function"] for call in (found if isinstance(found, list) else [found])], end, unquoted)

    def _with_quoted_keys(self, body: str) -> str:
        """Quote bare keys, of which transformers' parser would miss one such as `max-results`."""
        options = self._field.content_args
        if not options.get("unquoted_keys"):
            return body
        strings = [f"{re.escape(start)}.*?{re.escape(end)}" for start, end in options.get("string_delims", ())]
        pattern = "|".join([*strings, _JSON_STRING, rf"(?<=[{{,])\s*({BARE_KEY})(?=\s*:)"])
        return re.sub(pattern, lambda found: json.dumps(found[1]) if found[1] else found[0], body, flags=re.DOTALL)


@functools.cache
def _family_reader(family: Family) -> CallReader:
    return CallReader(family_templates()[family])


@functools.lru_cache(maxsize=16)
def _own_readers(tokenizer: Any) -> tuple[CallReader, ...]:
    template = own_template(tokenizer)
    if template and {"open", "open_pattern"} & template["fields"].get("tool_calls", {}).keys():
        return (CallReader(template),)
    return ()


@functools.lru_cache(maxsize=16)
def form_of(renderer: Renderer) -> Form | None:
    """Find how a template writes a call, by rendering one and reading it back. None if nothing can."""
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
    # Without the token that ends it, as the engine hands it out.
    written: str = renderer.tokenizer.decode([label for label in example.labels if label >= 0][:-1])

    def is_read_by(*readers: CallReader) -> bool:
        parser = ToolCallParser(tools, readers)
        parser.feed(written.lstrip().removeprefix("<|python_tag|>"), final=True)
        return [call.arguments for call in parser.calls] == ['{"key": "value"}']

    if is_read_by():
        return "tagged" if OPEN in written else "bare"
    family = next((family for family in family_templates() if is_read_by(_family_reader(family))), None)
    return family or ("own" if is_read_by(*_own_readers(renderer.tokenizer)) else None)


def readers_of(renderer: Renderer) -> Sequence[CallReader]:
    """Return what reads a model's calls besides the JSON forms: its tokenizer's template first, then its family's."""
    form, own = form_of(renderer), _own_readers(renderer.tokenizer)
    if form is None or form == "tagged" or form == "bare":
        # Qwen's models mix their two forms.
        return [_family_reader("qwen")]
    return own if form == "own" else [*own, _family_reader(form)]


class ToolCallParser:
    """Takes tool calls out of streamed text. What proves to be no whole call to an offered tool stays text."""

    def __init__(self, tools: Tools, readers: Sequence[CallReader] = ()) -> None:
        self._readers = readers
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
        start = self.held.find(OPEN) if self._in_call else undecided_from(self.held, OPEN)
        for reader in self._readers:
            if found := reader.opening.search(self.held, partial=True):
                start = min(start, found.start())
                self._in_call |= not found.partial
        # The white space before a call goes with it.
        text = self.held[:start].rstrip()
        self.held = self.held[len(text) :]
        return text

    def _next_opening(self, text: str, place: int) -> int | None:
        starts = [found.start() for reader in self._readers if (found := reader.opening.search(text, place))]
        tagged = text.find(OPEN, place, min(starts, default=len(text)) + len(OPEN))
        return min(starts if tagged < 0 else [*starts, tagged], default=None)

    def _read(self, text: str) -> str:
        place, kept = 0, ""
        while self._at_start and (end := self._take(_bare_call, text, place)):
            place = _after(_BETWEEN_BARE_CALLS, text, end)
        forms = [_tagged_call, *(reader.read for reader in self._readers)]
        while place < len(text) and (start := self._next_opening(text, place)) is not None:
            if end := next(filter(None, (self._take(form, text, start) for form in forms)), None):
                kept, place = kept + text[place:start].rstrip(), end
            else:
                kept, place = kept + text[place : start + 1], start + 1
        kept += text[place:]
        return kept.rstrip() if self.calls else kept

    def _take(self, form: Callable[[str, int], _Found | None], text: str, place: int) -> int | None:
        """Record the calls that are written in this form at this place, and return where they end."""
        try:
            if not (found := form(text, place)) or found.end <= place:
                return None
            self.calls += [self._call(function, found.unquoted) for function in found.functions]
        except _MALFORMED:
            return None
        return found.end

    def _call(self, function: dict[str, Any], unquoted: bool) -> ToolCall:
        """Make a call of what was read. Raises one of `_MALFORMED` unless it is to an offered tool."""
        name, arguments = function["name"], function["arguments" if "arguments" in function else "parameters"]
        known = self._schemas[name].get("properties") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        arguments = {key: _typed(value, known.get(key)) if unquoted else value for key, value in arguments.items()}
        # Half a surrogate pair goes back to being an escape.
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
        return ToolCall(id=f"call_{secrets.token_hex(12)}", name=name, arguments=encoded.decode().replace(BREAK, ""))


def _bare_call(text: str, place: int) -> _Found:
    function, end = _JSON.raw_decode(text, place)
    return _Found([function], end)


def _tagged_call(text: str, place: int) -> _Found | None:
    if not text.startswith(OPEN, place):
        return None
    found = _bare_call(text, _after(_SPACE, text, place + len(OPEN)))
    end = _after(_SPACE, text, found.end)
    return found._replace(end=end + len(CLOSE) if text.startswith(CLOSE, end) else end)


def _after(pattern: re.Pattern[str], text: str, place: int) -> int:
    return match.end() if (match := pattern.match(text, place)) else place


def _typed(value: object, schema: object) -> object:
    """Convert an unquoted parameter by its schema, which alone can tell the text "1" from the number.

    transformers' own conversion leaves as text whatever has no `type`, such as a `$ref` to an object.
    """
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if not isinstance(value, str) or any("string" in option.get("type", "") for option in options):
        return value
    try:
        return _PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value)
    except ValueError:
        return value
