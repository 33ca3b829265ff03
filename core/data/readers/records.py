"""What the readers share: records, column keys, class labels and size limits."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ...common.errors import InvalidInputError
from ...common.units import GB, MB, format_bytes

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_COLUMNS = 2000
MAX_UNPACKED_BYTES = 32 * GB
# Text packs some 3 to 10 times, and very repetitive text 50. Small files may pack as they like.
MAX_PACKING_RATIO = 200
ALWAYS_UNPACKED_BYTES = 256 * MB
Classes = list[str] | dict[str, "Classes"]
"""A ClassLabel column's names, which `datasets` stores beside its numbers; or, by key, those inside a record."""


@dataclass(frozen=True)
class Unreadable:
    reason: str
    """Completes "Row 7 was skipped because…"."""
    source: str = ""


Record = dict[str, Any] | Unreadable
Warn = Callable[[str], None]


@dataclass
class SourceFile:
    """A file, how to read it, and what reading it has found."""

    name: str
    path: Path
    encoding: str | None = None
    """If None, it is detected and filled in. It stays None for a format that is not text."""
    header: bool = True
    """False reads a table's first row as data, and calls its columns `column 1`, `column 2` and so on."""
    held_out: bool = False
    first_edition: bool = False
    first_row: list[str] = field(default_factory=list)
    """The cells that a table's columns were named after."""
    remarks: list[str] = field(default_factory=list)

    def warn(self, remark: str) -> None:
        self.remarks.append(remark)


class WrittenFloat(float):
    """A JSON number that Python would print otherwise, such as 1.10 or 1e3."""

    __slots__ = ("written",)
    written: str

    def __str__(self) -> str:
        return self.written


def float_as_written(written: str) -> float:
    if repr(number := float(written)) == written:
        return number
    kept = WrittenFloat(number)
    kept.written = written
    return kept


class BadFileError(InvalidInputError):
    """A file cannot be read. The message is written to follow the file's name."""


@functools.lru_cache(maxsize=4096)
def row_too_long() -> BadFileError:
    return BadFileError(
        f"has a row of over {MAX_ROW_CHARACTERS:,} characters as written. Split it, or look for an open quote."
    )


def lines_of(file: TextIO) -> Iterator[str]:
    """Yield a file's lines, without ever holding more of one than a row may have."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_long()
        # Files joined end to end each bring a byte-order mark.
        yield line.removeprefix("\ufeff") or "\n"


def check_unpacked(unpacked: int, packed: int, most: int = MAX_UNPACKED_BYTES) -> None:
    limit = min(most, max(ALWAYS_UNPACKED_BYTES, MAX_PACKING_RATIO * packed))
    if unpacked > limit:
        raise BadFileError(
            f"unpacks to over {format_bytes(limit)}, the limit for such a file of its size. "
            "If it is sound, import it as unpacked CSV or JSON Lines."
        )


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def class_names(feature: Any) -> Classes:
    """Return the ClassLabel names in features as `datasets` writes them in JSON."""
    if isinstance(feature, list) and feature:
        return class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return list(map(str, names)) if isinstance(names := feature.get("names"), list) else []
    if isinstance(feature.get("_type"), str):
        return class_names(feature.get("feature"))
    return {key: found for key, inner in feature.items() if (found := class_names(inner))}


def with_class_names(value: Any, classes: Classes) -> Any:
    """Replace class numbers with their names. An unlabelled row has -1, which becomes None."""
    if isinstance(value, list):
        return [with_class_names(item, classes) for item in value]
    if isinstance(classes, dict) and isinstance(value, dict):
        return value | {key: with_class_names(value[key], inner) for key, inner in classes.items() if key in value}
    if isinstance(classes, list) and type(value) is int:
        return classes[value] if 0 <= value < len(classes) else None
    return value
