"""Writes a JSON schema as a rule of llguidance's grammars."""

import json
from collections.abc import Mapping
from typing import Any

from ...models import runtime

# On one line, since a model that may write any white space can do so for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINING = frozenset(("allOf", "anyOf", "oneOf", "$ref"))
_SUBSCHEMAS = frozenset(("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalProperties"))
_NAMED_SCHEMAS = frozenset(("properties", "patternProperties", "$defs", "definitions"))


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


def json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    style = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps({**_closed(schema), 'x-guidance': style})}"


def enforceable(schema: Mapping[str, Any], *, lenient: bool = True) -> bool:
    with runtime.importing():
        from .grammar import is_valid
    return is_valid(f"start: {json_rule(schema, lenient=lenient)}")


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
        if '"$ref"' in json.dumps({key: value}) or enforceable({key: value}):
            kept[key] = value
        elif key == "patternProperties":
            return _relaxed({k: v for k, v in schema.items() if k != key} | {"additionalProperties": True})
    return kept


def arguments_rule(function: Mapping[str, Any]) -> str:
    """Return the grammar of a tool's arguments. Only a strict tool is promised all of its schema."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if function.get("strict"):
        return json_rule(schema)
    if not enforceable(schema) and not enforceable(schema := _relaxed(schema)):
        schema = {"type": "object"}
    return json_rule(schema, lenient=True)
