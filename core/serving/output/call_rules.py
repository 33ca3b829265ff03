"""The grammar of tool calls, in the form that a model's family writes them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ...data.dialects.messages import Tools
from ...data.reply_frames import HARMONY
from .argument_rules import gemma_arguments, tagged_arguments
from .json_rules import arguments_rule
from .rules import Rules, quoted
from .tool_calls import CLOSE, OPEN, Form

Function = dict[str, Any]
_LINE_END = r'"\n"?'


class _Calls(NamedTuple):
    opening: str
    """The tag that begins a call."""
    rests: Callable[[Rules, Function], list[str]]
    """Gives the ways in which a call to a function may go on from there."""
    between: str = ""


def _json_call(rules: Rules, function: Function, key: str) -> str:
    # In JSON's own lexemes, so that a JSON answer which opens alike stays possible.
    head = quoted("{", '"name"', ": ", json.dumps(function["name"]), ", ", json.dumps(key), ": ")
    return f'{head} {rules.rule(arguments_rule(function))} "}}"'


def _hermes(rules: Rules, function: Function) -> list[str]:
    return [rf'"\n" {_json_call(rules, function, "arguments")} "\n" {rules.literal(CLOSE)}']


def _qwen(rules: Rules, function: Function) -> list[str]:
    arguments = tagged_arguments(rules, function, lambda key: quoted(f"<parameter={key}>\n"), "\n</parameter>\n")
    head, tail = quoted("\n", f"<function={function['name']}>\n"), quoted("</function>\n")
    own = [] if arguments is None else [f"{head} {arguments} {tail} {rules.literal(CLOSE)}"]
    return own + _hermes(rules, function)


def _glm(rules: Rules, function: Function) -> list[str]:
    def before(key: str) -> str:
        # GLM-4.5 ends a line after each part, and later ones do not.
        return f"{_LINE_END} {rules.literal(f'<arg_key>{key}</arg_key>')} {_LINE_END} {rules.literal('<arg_value>')}"

    arguments = tagged_arguments(rules, function, before, "</arg_value>")
    own = [] if arguments is None else [f"{quoted(function['name'])} {arguments} {_LINE_END} {rules.literal(CLOSE)}"]
    return own + _hermes(rules, function)


def _gemma(rules: Rules, function: Function) -> list[str]:
    arguments = gemma_arguments(rules, function) or rules.rule(arguments_rule(function))
    return [f"{quoted('call:', function['name'])} {arguments} {rules.literal('<tool_call|>')}"]


def _mistral(rules: Rules, function: Function) -> list[str]:
    return [f"{quoted(function['name'])} {rules.literal('[ARGS]')} {rules.rule(arguments_rule(function))}"]


_HERMES = _Calls(OPEN, _hermes, r'"\n"')
_FORMS: dict[Form | None, _Calls] = {
    "qwen": _Calls(OPEN, _qwen, r'"\n"'),
    "glm": _Calls(OPEN, _glm, _LINE_END),
    "gemma": _Calls("<|tool_call>", _gemma),
    "mistral": _Calls("[TOOL_CALLS]", _mistral),
}


def _harmony(rules: Rules, functions: list[Function], or_text: bool) -> list[str]:
    """Return gpt-oss's replies, which have one call at most. It names the tool before the channel or after it."""
    channel, message = rules.literal("<|channel|>commentary"), rules.literal("<|message|>")
    kind = f'" " ({rules.literal("<|constrain|>")})? "json" {message}'
    calls = []
    for function in functions:
        to = quoted(" ", f"to=functions.{function['name']}")
        calls.append(f"({to} {channel} | {channel} {to}) {kind} {rules.rule(arguments_rule(function))}")
    call = rules.rule(" | ".join(calls))
    if not or_text:
        return [call]
    return [
        f"({rules.literal(HARMONY.preamble)} {rules.text_through(HARMONY.closing)})? {call}",
        f"{rules.header} TEXT",
    ]


def call_rules(rules: Rules, form: Form | None, tools: Tools, *, several: bool, or_text: bool) -> list[str]:
    """Define the rules for tool calls, and return the alternatives for a reply. An unknown form gets Hermes's."""
    functions = [tool["function"] for tool in tools]
    if form == "harmony":
        return _harmony(rules, functions, or_text)
    if form == "bare":
        call = rules.rule(" | ".join(_json_call(rules, function, "parameters") for function in functions))
        return [call, "PROSE"] if or_text else [call]
    opening, rests, between = _FORMS.get(form, _HERMES)
    rest = rules.rule(" | ".join(way for function in functions for way in rests(rules, function)))
    first = rules.text_through(opening) if or_text else rules.literal(opening)
    more = f" ({between} {rules.literal(opening)} {rest})*" if several else ""
    return [f"{first} {rest}{more}", *(["TEXT"] if or_text else [])]
