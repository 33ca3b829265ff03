"""The built-in rewards. Each scores one answer from 0 to 1, or gives None for a row that it cannot judge."""

import json
import re
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import regex
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry

from ...common.errors import InvalidInputError
from ...common.json_replies import NOT_JSON, field_accuracy, read_json_reply
from ...schema.recipe import Recipe

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_SIGNED = rf"-?{_DIGITS}"
_EXPONENT = r"(?:\{\s*[-+]?\d{1,3}\s*\}|[-+]?\d{1,3}(?!\d))"
_NUMBER = re.compile(
    rf"""
    # The power of a unit or a variable is no number of its own.
    (?<=[^\W\d]|\}})\^{_EXPONENT}
    # A minus straight after a digit or a letter is a subtraction or a hyphen.
    | (?P<minus>(?<![\w)}}])-(?:\\?[$€£¥₹]\ ?)?)?
    (?:
        (?:(?P<whole>\d+)\ ?)?\\[dt]?frac\s*(?:\{{\s*(?P<over>{_SIGNED})\s*\}}|(?P<over_digit>\d))
            \s*(?:\{{\s*(?P<under>{_SIGNED})\s*\}}|(?P<under_digit>\d))
        # Three numbers between slashes are a date.
        | (?<![\d/])(?:(?P<mixed>\d+)\ )?(?P<top>{_DIGITS})\ ?/\ ?(?P<bottom>{_SIGNED})(?![\d/]|[.,]\d)
        | (?P<root>\\sqrt\s*\{{?|√)?(?P<plain>{_DIGITS})
            (?:(?:[eE]|\s*(?:\\times|\\cdot|[×*x])\s*10\^)(?P<tens>{_EXPONENT})|\^(?P<power>{_EXPONENT}))?
    )
    """,
    re.VERBOSE,
)
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})")
_MOST_DIGITS = 400
Value = Fraction | str
"""Text for what has no rational value, which then equals only the same text."""


def _read(digits: str | None, default: int = 0) -> Fraction:
    return Fraction(Decimal(digits.strip("{ }").replace(",", ""))) if digits else Fraction(default)


def _value(found: re.Match[str]) -> Value:
    if len(found[0]) > _MOST_DIGITS:
        return found[0]
    sign, part = -1 if found["minus"] else 1, found.groupdict()
    over = _read(part["over"] or part["over_digit"] or part["top"] or part["plain"])
    under = _read(part["under"] or part["under_digit"] or part["bottom"], 1)
    power = int(_read(part["power"], 1))
    if part["root"] or not under or (not over and power < 0):
        return re.sub(r"[{\s]", "", found[0]).replace("\\sqrt", "√")
    scale = Fraction(10) ** int(_read(part["tens"]))
    return sign * (_read(part["whole"] or part["mixed"]) + over**power / under * scale)


def last_number_in(text: str) -> Value | None:
    """Return the value of the last number, written plainly or in LaTeX, so that 3/4 equals 0.75."""
    tidy = _LATEX_COMMA.sub(",", text.replace("\u2212", "-"))
    last = deque((found for found in _NUMBER.finditer(tidy) if not found[0].startswith("^")), maxlen=1)
    return _value(last[0]) if last else None


_MATCH_SECONDS = 2
REVISIONS = {"last_number": 2}
"""Raise a reward's when its scores change, so that a benchmark's stored results are not compared with new ones."""


class Answer(NamedTuple):
    text: str
    """Trimmed, and without a leading <think> block."""
    tokens: int
    reference: str | None


def exact(answer: Answer, _: Recipe) -> float | None:
    """The answer is the response, apart from spaces at its ends."""
    return None if answer.reference is None else float(answer.text == answer.reference.strip())


def last_number(answer: Answer, _: Recipe) -> float | None:
    """The last number in the answer is the last number in the response."""
    wanted = last_number_in(answer.reference or "")
    return None if wanted is None else float(last_number_in(answer.text) == wanted)


def contains(answer: Answer, _: Recipe) -> float | None:
    """The answer has the response in it, in any case."""
    return None if answer.reference is None else float(answer.reference.strip().casefold() in answer.text.casefold())


def matches(answer: Answer, recipe: Recipe) -> float | None:
    """reward_pattern, or else the response, is a regular expression found in the answer."""
    if (pattern := recipe.reward_pattern or answer.reference) is None:
        return None
    try:
        return float(regex.search(pattern, answer.text, timeout=_MATCH_SECONDS) is not None)
    except regex.error as error:
        raise InvalidInputError(f"{pattern[:80]!r} is not a regular expression: {error}. Correct it.") from None
    except TimeoutError:
        raise InvalidInputError(f"The pattern {pattern[:80]!r} takes too long to match. Simplify it.") from None


@lru_cache(maxsize=256)
def schema_validator(text: str, advice: str) -> Any:
    """Return the validator of a JSON schema, or raise an error that ends in `advice`."""
    try:
        schema = json.loads(text)
        Draft202012Validator({"type": ["object", "boolean"]}).validate(schema)
        kind = validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
    except Exception as error:
        reason = error.message if isinstance(error, SchemaError) else str(error).partition("\n")[0]
        raise InvalidInputError(f"{text[:80]!r} is not a JSON schema: {reason[:200]}. {advice}") from None
    # With a registry of its own, a $ref is never fetched from the network.
    return kind(schema, registry=Registry())


def json_schema(answer: Answer, recipe: Recipe) -> float | None:
    """The answer is JSON that fits reward_schema, or else the schema in the response."""
    schema = (answer.reference or "{}") if recipe.reward_schema is None else recipe.reward_schema
    text = schema if isinstance(schema, str) else json.dumps(schema)
    validator = schema_validator(text, "Give one in reward_schema; '{}' takes any JSON.")
    value = read_json_reply(answer.text)
    return float(value is not NOT_JSON and validator.is_valid(value))


def json_fields(answer: Answer, _: Recipe) -> float | None:
    """The share of JSON fields that are the same in the answer and the response."""
    return None if answer.reference is None else field_accuracy(answer.text, answer.reference)


def length(answer: Answer, recipe: Recipe) -> float | None:
    """The answer is short, or near reward_length tokens if that is set."""
    wanted = recipe.reward_length or 0
    return 1 - abs(answer.tokens - wanted) / max(wanted, recipe.max_completion_length - wanted)


BUILT_IN: dict[str, Callable[[Answer, Recipe], float | None]] = {
    "exact": exact,
    "last_number": last_number,
    "contains": contains,
    "regex": matches,
    "json_schema": json_schema,
    "json_fields": json_fields,
    "length": length,
}
