"""Checks a user's column map against a dataset's columns, and completes it."""

import re
import shlex
from collections.abc import Mapping

from ...common.errors import InvalidInputError, did_you_mean
from ...common.text import column_key
from ...schema.data import JOIN, Dataset
from ..readers.tables import numbered_columns
from .mapping import ColumnSelector, Roles, guess, kind_of, paths

_LISTED = 40
_TAKE_SEVERAL = ("system", "prompt", "text")


def reads_first_row(dataset: Dataset, roles: Roles) -> bool:
    """Tell whether the map names columns by number, which says that the table has no header."""
    numbered = set(map(column_key, numbered_columns(len(dataset.first_row))))
    return any(ColumnSelector(name).keys & numbered for name in roles.values())


def columns_under(dataset: Dataset, roles: Roles) -> list[str]:
    if not dataset.first_row:
        return dataset.columns
    return numbered_columns(len(dataset.first_row)) if reads_first_row(dataset, roles) else dataset.first_row


def _listing(dataset: Dataset) -> str:
    names = ", ".join(name[:80] for name in dataset.columns[:_LISTED])
    if dataset.columns[:1] == numbered_columns(1) and dataset.first_row:
        return f"Its first row looks like data and not like a header, so its columns are: {names}."
    return f"Its columns are: {names}."


def _spelled(dataset: Dataset, role: str, wanted: str, columns: Mapping[str, str]) -> str:
    """Return the columns that the user gave a role, as the file spells them."""
    if column_key(wanted) in columns and (JOIN not in wanted or "+" in columns[column_key(wanted)]):
        return columns[column_key(wanted)]
    parts = []
    for part in wanted.split(JOIN) if JOIN in wanted else re.split(r"\+", wanted):
        key, steps = next(((key, steps) for key, steps in paths(part.strip()) if key in columns), ("", []))
        if not key or (steps and dataset.edition == 1):
            nearest = did_you_mean(part, dataset.columns)
            raise InvalidInputError(f"{dataset.name} has no column '{part}'.{nearest} {_listing(dataset)}")
        parts.append(".".join([columns[key], *steps]))
    parts = list(dict.fromkeys(parts))
    if len(parts) > 1 and role not in _TAKE_SEVERAL:
        raise InvalidInputError(
            f"The role {role} is given {' and '.join(parts)}, and takes one column. Leave all but one out. "
            f"Several can be joined only as: {', '.join(_TAKE_SEVERAL)}."
        )
    if len(parts) > 1 and dataset.edition == 1:
        raise InvalidInputError(f"{dataset.name} was stored before columns could be joined. Import its file again.")
    return JOIN.join(parts)


def _given(dataset: Dataset, given: Mapping[str, str]) -> Roles:
    columns = {column_key(name): name for name in (*dataset.columns, *dataset.first_row)}
    numbered = numbered_columns(len(dataset.first_row))
    if dataset.headerless or reads_first_row(dataset, dict(given)):
        columns = {column_key(name): number for name, number in zip(dataset.first_row, numbered, strict=True)}
        columns |= {column_key(number): number for number in numbered}
    return {role: _spelled(dataset, role, name, columns) for role, name in given.items()}


def _completed(dataset: Dataset, roles: Roles) -> Roles:
    if roles.items() <= dataset.guess.items():
        return dataset.guess
    # With no values to look at, only a column called `reward` is taken for one.
    by_names = guess(dict.fromkeys(columns_under(dataset, roles), "["), roles)
    taken = {key for name in roles.values() for key in ColumnSelector(name).keys}
    guessed = dataset.guess.items()
    kept = {role: name for role, name in guessed if role in roles or not ColumnSelector(name).keys & taken}
    # Names alone would miss a passage, or a format that its cells gave away.
    knows_more = dataset.edition > 1 and (JOIN in kept.get("prompt", "") or not by_names)
    if knows_more and kept and kept == dataset.guess and kind_of(kept | roles):
        return kept | roles
    return by_names or roles


def resolve(dataset: Dataset, given: Mapping[str, str]) -> Roles:
    """Check the user's map, and complete it if it is partial."""
    roles = _given(dataset, given)
    kind = kind_of(roles)
    if not (kind in ("chat", "scored", "text") or (kind == "preference" and "prompt" in roles)):
        roles = _completed(dataset, roles)
    if not kind_of(roles):
        raise InvalidInputError(f"Cannot tell which columns of {dataset.name} to learn from. {_advice(dataset)}")
    if unused := roles.keys() - _roles_for(roles):
        raise InvalidInputError(f"The role {', '.join(sorted(unused))} does not go with the others. Leave it out.")
    return roles


def _advice(dataset: Dataset) -> str:
    # The first edition's hints went by the columns' order.
    suggested = dataset.guess or (dataset.hint if dataset.edition > 1 else {})
    roles = suggested or {"prompt": "COLUMN", "response": "COLUMN"}
    example = " ".join(f"--map {role}={shlex.quote(name[:200])}" for role, name in roles.items())
    notes = [_listing(dataset)]
    if dataset.first_row == dataset.columns:
        notes.append("If that row is data and not a header, call them 'column 1', 'column 2' and so on.")
    elif dataset.first_row and not dataset.headerless:
        notes.append("If it is a header after all, call them by its names.")
    if not suggested:
        notes.append("A pair has the roles chosen and rejected, and a conversation has messages.")
    return f"{' '.join(notes)} Name their roles, as in {example}."


def _roles_for(roles: Roles) -> set[str]:
    kind = kind_of(roles)
    if kind == "preference":
        return {"system", "messages" if "messages" in roles else "prompt", "chosen", "rejected"}
    if kind in ("chat", "scored"):
        return {"system", "reward", "response", "messages" if "messages" in roles else "prompt"}
    return {"text"} if kind == "text" else {"system", "prompt"}
