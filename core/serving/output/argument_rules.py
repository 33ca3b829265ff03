"""The grammar of a call's arguments for models that do not write them as JSON.

llguidance enforces a schema only on JSON. So a schema that asks for more than these rules can say, such as a string's
`pattern`, gets none, and that tool's arguments are written as JSON.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .json_rules import enforceable, json_rule
from .response_templates import BARE_KEY
from .rules import Rules, quoted

Schema = Mapping[str, Any]

_ANNOTATIONS = frozenset(("description", "title", "default", "examples", "deprecated", "$schema", "$comment"))
_DEFINITIONS = ("$defs", "definitions")
_SCALARS = ("integer", "number", "boolean", "null")
_GEMMA_QUOTE = '<|"|>'
_DEEPEST = 6


class _InexpressibleError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _InexpressibleError


def _options(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Return the alternatives that a schema allows, each with one type at most and no annotation."""
    _require(isinstance(schema, dict) and depth < _DEEPEST)
    own = {key: value for key, value in schema.items() if key not in _ANNOTATIONS and key not in _DEFINITIONS}
    if own.keys() == {"$ref"}:
        section, _, name = str(own["$ref"]).removeprefix("#/").partition("/")
        _require(section in _DEFINITIONS and isinstance(root.get(section), dict))
        return _options(root[section].get(name), root, depth + 1)
    if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list) and own["anyOf"]:
        return [option for each in own["anyOf"] for option in _options(each, root, depth + 1)]
    if isinstance(own.get("type"), list) and own["type"]:
        return [own | {"type": kind} for kind in own["type"]]
    return [own]


def _words(option: Schema) -> list[str] | None:
    """Return the strings that an option lists, if it allows nothing else."""
    listed = [option["const"]] if "const" in option else option.get("enum")
    is_list = option.keys() - {"type"} in ({"enum"}, {"const"}) and option.get("type", "string") == "string"
    if is_list and isinstance(listed, list) and listed and all(word and isinstance(word, str) for word in listed):
        return listed
    return None


def _properties(option: Schema) -> list[tuple[str, Any, bool]]:
    """Return each of an object's properties, with whether it is required."""
    listed, required = option.get("properties"), option.get("required", [])
    _require(option.keys() <= {"type", "properties", "required", "additionalProperties"})
    _require(isinstance(listed, dict) and isinstance(required, list) and not option.get("additionalProperties"))
    _require(all(str(key) in option["properties"] for key in required))
    return [(key, schema, key in required) for key, schema in option["properties"].items()]


def _as_json(rules: Rules, option: Schema, function: Schema) -> str:
    root, lenient = _parameters(function), not function.get("strict")
    schema = {**option, **{key: root[key] for key in _DEFINITIONS if key in root}}
    _require(enforceable(schema, lenient=lenient))
    return rules.rule(json_rule(schema, lenient=lenient))


def _parameters(function: Schema) -> Schema:
    return {"type": "object", **(function.get("parameters") or {"properties": {}})}


def tagged_arguments(rules: Rules, function: Schema, before: Callable[[str], str], after: str) -> str | None:
    """Return the rule for arguments that each stand between tags: a string as it is, and any other value as JSON."""
    root, parts = _parameters(function), []

    def value(schema: Any) -> str:
        options = _options(schema, root)
        if {"type": "string"} in options or {} in options:
            return rules.text_through(after)
        ways: list[str] = []
        for option in options:
            if words := _words(option):
                ways += map(quoted, words)
            else:
                _require(option.get("type") in (*_SCALARS, "array", "object"))
                ways.append(_as_json(rules, option, function))
        return f"({' | '.join(ways)}) {rules.literal(after)}"

    try:
        for key, schema, required in _properties(_options(root, root)[0]):
            parts.append(f"({before(key)} {value(schema)}){'' if required else '?'}")
    except _InexpressibleError:
        return None
    return " ".join(parts)


def gemma_arguments(rules: Rules, function: Schema) -> str | None:
    """Return the rule for Gemma 4's arguments: like JSON, with sorted, bare keys and a token around each string."""
    root, quote = _parameters(function), rules.literal(_GEMMA_QUOTE)

    def value(schema: Any, depth: int) -> str:
        return rules.rule(" | ".join(one(option, depth + 1) for option in _options(schema, root, depth)))

    def one(option: Schema, depth: int) -> str:
        if option == {"type": "string"}:
            return f"{quote} {rules.text_through(_GEMMA_QUOTE)}"
        if words := _words(option):
            return f"{quote} ({' | '.join(map(quoted, words))}) {quote}"
        if option.get("type") in _SCALARS:
            return _as_json(rules, option, function)
        if option.get("type") == "array":
            _require(option.keys() == {"type", "items"})
            item = value(option["items"], depth)
            return f'"[" ({item} ("," {item})*)? "]"'
        _require(option.get("type") == "object")
        # From the last property back: what may follow an earlier one, and what may come first.
        firsts: list[str] = []
        following, may_be_empty = "", True
        for key, schema, required in sorted(_properties(option), key=lambda each: each[0].lower())[::-1]:
            _require(re.fullmatch(BARE_KEY, key))
            pair = f"{quoted(key + ':')} {value(schema, depth)}"
            firsts = [f"{pair} {following}", *([] if required else firsts)]
            following = rules.rule(f'("," {pair}){"" if required else "?"} {following}')
            may_be_empty &= not required
        return f'"{{" ({" | ".join(firsts)}){"?" if may_be_empty else ""} "}}"' if firsts else '"{" "}"'

    try:
        return value(root, 0)
    except _InexpressibleError:
        return None
