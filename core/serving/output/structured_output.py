"""Structured output: write a JSON schema, tools or a version's labels as a Lark grammar for llguidance."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.errors import InvalidInputError
from ...data.dialects.messages import Tools
from ...data.rendering import Renderer
from ...models import runtime
from ...schema.archetypes import ClosedOutput
from ..request import GenerationRequest
from . import reasoning, tool_calls

# On one line, since a model that may write any white space can do so for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINING = frozenset(("allOf", "anyOf", "oneOf", "$ref"))
_SUBSCHEMAS = frozenset(("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalProperties"))
_NAMED_SCHEMAS = frozenset(("properties", "patternProperties", "$defs", "definitions"))
_TERMINALS = ("TEXT: /(?s:.*)/", r"PROSE: /\s*[^\s{](?s:.*)/", r"GAP: /\n{1,2}/")


class OutputConstraint(NamedTuple):
    lark: str
    param: str


@functools.lru_cache(maxsize=16)
def mark_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the reasoning and tool-call tags that are single tokens, by id."""
    added = tokenizer.get_added_vocab()
    marks = (reasoning.OPEN, reasoning.CLOSE, tool_calls.OPEN, tool_calls.CLOSE)
    return {added[mark]: mark for mark in marks if mark in added}


def constraint_of(request: GenerationRequest, renderer: Renderer, prompt: list[int]) -> OutputConstraint | None:
    """Return the grammar that a request demands, or None if the model may write what it likes."""
    schema, tools, forced = _answer_schema(request.response_format), request.callable_tools, request.must_call
    if tools and not forced and tool_calls.form_of(renderer) is None:
        raise InvalidInputError(
            "tools: this model writes its calls in a form that Greenroom cannot read. Set tool_choice to 'required' "
            "or to one function, which imposes a known form, or serve the model from another backend."
        ).about("tools")
    strict = any(tool["function"].get("strict") for tool in tools)
    if schema is None and not (tools and (forced or strict or not request.parallel_tool_calls)):
        return None
    rules, answers = _Rules(renderer), []
    if schema is not None and not forced:
        answers.append(rules.define("json", _json(schema)))
    if tools:
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        answers += rules.calls(tools, several=several, or_text=schema is None and not forced)
    rules.define("answer", " | ".join(answers))
    rules.define("start", f"{rules.thought(prompt)} answer")
    return OutputConstraint("\n".join(rules.lines), "response_format" if schema is not None and not forced else "tools")


def closed_constraint(closed: ClosedOutput, renderer: Renderer, prompt: list[int]) -> OutputConstraint:
    """Return the grammar of a closed task's replies."""
    rules = _Rules(renderer)
    if closed.labels:
        rules.define("ANSWER", " | ".join(json.dumps(label, ensure_ascii=False) for label in closed.labels))
    else:
        # With any white space, as the version has learned its data's own.
        rules.define("answer", f"%json {json.dumps(closed.json_schema)}")
    # Some templates and tokenizers begin a reply with a space.
    rules.define("start", f'{rules.thought(prompt)} " "? {"ANSWER" if closed.labels else "answer"}')
    return OutputConstraint("\n".join(rules.lines), "model")


def _answer_schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not response_format or response_format["type"] == "text":
        return None
    schema: Mapping[str, Any] = (response_format.get("json_schema") or {}).get("schema", {"type": "object"})
    return schema


def _closed(schema: Any) -> Any:
    """Forbid unlisted properties unless the schema allows them: left free, small models invent some."""
    if not isinstance(schema, dict) or _COMBINING & schema.keys():
        return schema
    if "items" in schema:
        return schema | {"items": _closed(schema["items"])}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(str(k) not in listed for k in required):
        return schema
    return {"additionalProperties": False} | schema | {"properties": {key: _closed(listed[key]) for key in listed}}


def _json(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    style = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps({**_closed(schema), 'x-guidance': style})}"


def _enforceable(schema: Mapping[str, Any]) -> bool:
    with runtime.importing():
        from .grammar import is_valid
    return is_valid(f"start: {_json(schema, lenient=True)}")


def _relaxed(schema: Any) -> Any:
    """Drop what llguidance refuses even when lenient, such as a pattern that looks ahead, and keep the rest."""
    if isinstance(schema, list):
        return list(map(_relaxed, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _relaxed(each) for name, each in value.items()}
        elif key in _SUBSCHEMAS:
            value = _relaxed(value)
        # A part that refers to another cannot be tried alone.
        if '"$ref"' in json.dumps({key: value}) or _enforceable({key: value}):
            kept[key] = value
        elif key == "patternProperties":
            return _relaxed({k: v for k, v in schema.items() if k != key} | {"additionalProperties": True})
    return kept


def _arguments(function: Mapping[str, Any]) -> str:
    """Return the grammar of a tool's arguments. Only a strict tool is promised all of its schema."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if function.get("strict"):
        return _json(schema)
    if not _enforceable(schema) and not _enforceable(schema := _relaxed(schema)):
        schema = {"type": "object"}
    return _json(schema, lenient=True)


def _literal(*pieces: str) -> str:
    return " ".join(json.dumps(piece) for piece in pieces)


class _Rules:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._tokens = {mark: token for token, mark in mark_tokens(renderer.tokenizer).items()}
        self.lines = list(_TERMINALS)

    def define(self, name: str, body: str, option: str = "") -> str:
        self.lines.append(f"{name}{option}: {body}")
        return name

    def _mark(self, mark: str) -> str:
        """Write a tag in the grammar. To llguidance one that is a token is no text."""
        return f"<[{self._tokens[mark]}]>" if mark in self._tokens else _literal(mark)

    def _text_through(self, mark: str, name: str) -> str:
        return self.define(name, f"TEXT {self._mark(mark)}", "" if mark in self._tokens else "[lazy]")

    def thought(self, prompt: list[int]) -> str:
        """Return the rule that lets a model reason freely before the constraint applies."""
        tokenizer = self._renderer.tokenizer
        opened = reasoning.prompt_ends_with(reasoning.OPEN, tokenizer, prompt)
        closed = reasoning.prompt_ends_with(reasoning.CLOSE, tokenizer, prompt)
        if closed or not (opened or reasoning.OPEN in self._tokens or reasoning.CLOSE in self._renderer.template):
            return ""
        rest = f"{self._text_through(reasoning.CLOSE, 'thought')} GAP?"
        return rest if opened else f"({self._mark(reasoning.OPEN)} {rest})?"

    def calls(self, tools: Tools, *, several: bool, or_text: bool) -> list[str]:
        """Define the rules for tool calls, and return the alternatives for a reply."""
        bare = tool_calls.form_of(self._renderer) == "bare"
        key = '"parameters"' if bare else '"arguments"'
        options = []
        for number, function in enumerate(tool["function"] for tool in tools):
            arguments = self.define(f"arguments_{number}", _arguments(function))
            options.append(f"{_literal(json.dumps(function['name']), ', ', key, ': ')} {arguments}")
        # In JSON's own lexemes, so that a JSON answer which opens alike stays possible.
        opening = _literal("{", '"name"', ": ")
        call = self.define("call", f'{opening} ({" | ".join(options)}) "}}"')
        if bare:
            return [call, "PROSE"] if or_text else [call]
        rest = self.define("tagged", rf'"\n" {call} "\n" {self._mark(tool_calls.CLOSE)}')
        first = self._text_through(tool_calls.OPEN, "preface") if or_text else self._mark(tool_calls.OPEN)
        more = rf' ("\n" {self._mark(tool_calls.OPEN)} {rest})*' if several else ""
        return [f"{first} {rest}{more}", *(["TEXT"] if or_text else [])]
