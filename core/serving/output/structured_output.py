"""Structured output: write a JSON schema, tools or a version's labels as a Lark grammar for llguidance."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.errors import InvalidInputError
from ...data.rendering import Renderer
from ...schema.archetypes import ClosedOutput
from ..request import GenerationRequest
from . import tool_calls
from .call_rules import call_rules
from .json_rules import json_rule
from .rules import Rules


class OutputConstraint(NamedTuple):
    lark: str
    param: str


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
    rules, answers = Rules(renderer), []
    if schema is not None and not forced:
        answers.append(f"{rules.header} {rules.define('json', json_rule(schema))}")
    if tools:
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        answers += call_rules(
            rules, tool_calls.form_of(renderer), tools, several=several, or_text=schema is None and not forced
        )
    rules.define("answer", " | ".join(answers))
    rules.define("start", f"{rules.thought(prompt)} answer")
    return OutputConstraint("\n".join(rules.lines), "response_format" if schema is not None and not forced else "tools")


def closed_constraint(closed: ClosedOutput, renderer: Renderer, prompt: list[int]) -> OutputConstraint:
    """Return the grammar of a closed task's replies to a prompt. With no prompt, it is that of the answer alone."""
    rules = Rules(renderer)
    if closed.labels:
        rules.define("ANSWER", " | ".join(json.dumps(label, ensure_ascii=False) for label in closed.labels))
    else:
        # With any white space, as the version has learned its data's own.
        rules.define("answer", f"%json {json.dumps(closed.json_schema)}")
    before = f"{rules.thought(prompt)} {rules.header}" if prompt else ""
    # Some templates and tokenizers begin a reply with a space.
    rules.define("start", f'{before} " "? {"ANSWER" if closed.labels else "answer"}')
    return OutputConstraint("\n".join(rules.lines), "model")


def _answer_schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if not response_format or response_format["type"] == "text":
        return None
    schema: Mapping[str, Any] = (response_format.get("json_schema") or {}).get("schema", {"type": "object"})
    return schema
