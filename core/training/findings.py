"""Helpers for findings: the errors, warnings and notes that checks attach to a run."""

from collections.abc import Sequence

from ..common.errors import InvalidInputError
from ..schema.recipe import Recipe
from ..schema.training import ROWS_NAMED, Finding


def refusal(code: str, message: str, fix: str) -> Finding:
    return Finding(code=code, severity="error", message=message, fix=fix)


def warning(code: str, message: str, fix: str, rows: Sequence[int] = ()) -> Finding:
    return Finding(code=code, severity="warning", message=message, fix=fix, rows=sorted(set(rows) - {0})[:ROWS_NAMED])


def info(code: str, message: str, fix: str = "") -> Finding:
    return Finding(code=code, severity="info", message=message, fix=fix)


def warnings_in(findings: Sequence[Finding]) -> list[str]:
    return [str(finding) for finding in findings if finding.severity != "info"]


def is_set(key: str, *recipes: Recipe) -> bool:
    """Tell whether a key differs from its default in any of the recipes."""
    return any(getattr(recipe, key) != Recipe.model_fields[key].default for recipe in recipes)


def raise_first_error(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.severity == "error":
            raise InvalidInputError(str(finding))
