"""The built-in rewards. Each scores one answer from 0 to 1, or gives None for a row that it cannot judge."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import regex
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry

from ...common.errors import InvalidInputError
from ...schema.recipe import Recipe
from .numbers import last_number_in

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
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
def _validator(text: str) -> Any:
    try:
        schema = json.loads(text)
        Draft202012Validator({"type": ["object", "boolean"]}).validate(schema)
        kind = validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
    except Exception as error:
        reason = error.message if isinstance(error, SchemaError) else str(error).partition("\n")[0]
        raise InvalidInputError(
            f"{text[:80]!r} is not a JSON schema: {reason[:200]}. Give one in reward_schema; '{{}}' takes any JSON."
        ) from None
    # With a registry of its own, a $ref is never fetched from the network.
    return kind(schema, registry=Registry())


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def json_schema(answer: Answer, recipe: Recipe) -> float | None:
    """The answer is JSON that fits reward_schema, or else the schema in the response."""
    schema = (answer.reference or "{}") if recipe.reward_schema is None else recipe.reward_schema
    validator = _validator(schema if isinstance(schema, str) else json.dumps(schema))
    fenced = _FENCED.fullmatch(answer.text)
    try:
        value = json.loads(fenced[1] if fenced else answer.text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return 0.0
    return float(validator.is_valid(value))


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
    "length": length,
}
