"""Reads a reply as JSON, and compares it with another field by field."""

import json
import re
from typing import Any

NOT_JSON = object()
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def read_json_reply(text: str) -> Any:
    """Return the value of a reply, which may be in a code fence, or `NOT_JSON`."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return NOT_JSON


def fields_right(reply: str, reference: str) -> dict[str, bool]:
    """Tell which of either object's fields are the same in both. Any other JSON is one field, with no name."""
    given, wanted = read_json_reply(reply), read_json_reply(reference)
    if wanted is NOT_JSON:
        return {"": reply.strip() == reference.strip()}
    if not isinstance(wanted, dict) or not wanted:
        return {"": given == wanted}
    given = given if isinstance(given, dict) else {}
    return {key: wanted.get(key, NOT_JSON) == given.get(key, NOT_JSON) for key in wanted | given}


def field_accuracy(reply: str, reference: str) -> float:
    fields = fields_right(reply, reference)
    return sum(fields.values()) / len(fields)
