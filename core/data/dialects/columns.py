"""What a map gives a role: a column, a field inside one (`input.messages`, `turns.0`), or several of those."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...schema.data import JOIN
from ..column_names import PROMPT
from ..readers.records import column_key
from .messages import holds_messages
from .values import BadRowError, is_blank, keyed, structure, text

_INDEX = re.compile(r"\[(-?\d+)\]")
_PLACE = re.compile(r"-?\d{1,9}")
_QUOTED_CHARACTERS = 40
_MOST_FIELDS = 20


def paths(name: str) -> list[tuple[str, list[str]]]:
    """Each way to read a name as a column's key and steps into it, since a column's own name may have dots."""
    steps = _INDEX.sub(r".\1", name).split(".")
    return [(column_key(".".join(steps[:end])), steps[end:]) for end in range(len(steps), 0, -1)]


def _step(value: Any, step: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = structure(value, f"the cell that should hold '{step}'")
    if isinstance(value, dict):
        return value[step] if step in value else keyed(value).get(column_key(step))
    if isinstance(value, list) and _PLACE.fullmatch(step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return None


class ColumnSelector:
    """Takes one role's value from records."""

    def __init__(self, name: str) -> None:
        self._key = column_key(name)
        self._parts = [paths(part) for part in name.split(JOIN)]
        self.keys = {self._key, *(key for part in self._parts for key, _ in part)}
        """Of the columns that it may read."""
        self.is_plain = len(self._parts) == len(self._parts[0]) == 1

    def value(self, fields: Mapping[str, Any]) -> Any:
        if self._key in fields:
            return fields[self._key]
        found = []
        for part in self._parts:
            key, steps = next(((key, steps) for key, steps in part if key in fields), part[0])
            cell = fields.get(key)
            for step in steps:
                cell = _step(cell, step)
            if key in PROMPT and is_blank(cell):
                # A passage is no prompt without its question.
                return None
            found.append(cell)
        return found[0] if len(found) == 1 else _joined(found)


def _joined(cells: list[Any]) -> str:
    texts = []
    for cell in (cell for cell in cells if not is_blank(cell)):
        if holds_messages(cell):
            raise BadRowError("a list of messages cannot be joined to other columns")
        is_lines = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
        texts.append("\n".join(cell) if is_lines else text(cell, ""))
    # A question may already quote its passage.
    quoted = [one for one in texts if len(one) >= _QUOTED_CHARACTERS and any(one in o and one != o for o in texts)]
    return "\n\n".join(one for one in texts if one not in quoted)


def nested_fields(record: Mapping[str, Any], depth: int = 2) -> Iterator[str]:
    """The names of the fields inside a record's objects."""
    for name, value in record.items():
        if isinstance(value, dict) and depth and len(value) <= _MOST_FIELDS:
            yield from (f"{name}.{inner}" for inner in (*value, *nested_fields(value, depth - 1)))
