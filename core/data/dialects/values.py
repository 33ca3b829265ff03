"""Parses single cells: text, numbers, and JSON inside a string."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ..readers.records import MAX_NESTING, WrittenFloat, nests_too_deep

Fields = dict[str, Any]
# With Excel's words for true and false in German, French, Spanish and Italian.
_GOOD = ("true", "yes", "good", "desirable", "positive", "wahr", "vrai", "verdadero", "vero")
_BAD = ("false", "no", "bad", "undesirable", "negative", "falsch", "faux", "falso")
_VERDICTS = dict.fromkeys(_GOOD, 1.0) | dict.fromkeys(_BAD, 0.0)
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_ACCOUNTING_MINUS = re.compile(r"\((.+)\)|(.+)-")
_LONGEST_REPR = 1_000_000


class BadRowError(Exception):
    """A row cannot be used. The message completes "Row 7 was skipped because…"."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    """Tell whether a cell is blank or a word such as N/A. This only types a column: as text, such words are kept."""
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _NO_VALUE)


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    for key in keys:
        if key in fields and not is_blank(fields[key]):
            return fields[key]
    return None


def text(value: Any, what: str) -> str:
    """Return a cell as text, with a structure as JSON, which is how a model would write it. Raise if it is blank."""
    if is_blank(value):
        raise BadRowError(f"{what} is empty")
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return _as_json(value) if isinstance(value, dict | list | bool) else str(value)


def _as_json(value: Any) -> str:
    """Serialize a value with each number as it was written."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_json(str(key))}: {_as_json(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    return str(value) if isinstance(value, WrittenFloat) else json.dumps(value, ensure_ascii=False, default=str)


def structure(value: Any, what: str) -> Any:
    """Undo however many times a list or an object was encoded as text, in JSON or as Python prints it."""
    while isinstance(value, str):
        try:
            value = _decode(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRowError(f"{what} cannot be read as JSON") from None
        if isinstance(value, dict | list) and nests_too_deep(value):
            raise BadRowError(f"{what} nests more than {MAX_NESTING} levels deep")
    return value


def _decode(source: str) -> Any:
    try:
        return json.loads(source, strict=False)
    except ValueError:
        if len(source) > _LONGEST_REPR or not source.startswith(("[", "{")):
            raise
    # NumPy prints no commas between items. Then through JSON, which has no sets, tuples or bytes.
    return json.loads(json.dumps(ast.literal_eval(source.replace("}\n {", "}, {"))))


def reward(value: Any) -> float:
    """Parse a number, with a point or a decimal comma, or a verdict such as `yes`, as 1 or 0."""
    if is_blank(value):
        raise BadRowError("the reward is empty")
    written = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\u2212", "-")
    if negative := _ACCOUNTING_MINUS.fullmatch(written):
        written = f"-{negative[1] or negative[2]}"
    if written in _VERDICTS:
        return _VERDICTS[written]
    if not _NUMBER.fullmatch(written) or not math.isfinite(number := float(written.replace(",", "."))):
        raise BadRowError(f"the reward {str(value)[:40]!r} is not a number")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", written):
        raise BadRowError(f"the comma in the reward {written} could mark decimals or thousands; write a point or none")
    return number
