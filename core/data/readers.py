"""Files as records. A record that cannot be read is reported in its place, so rows keep their numbers."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TextIO

from ..schema.errors import InvalidInputError

csv.field_size_limit(64 * 1024**2)


@dataclass(frozen=True)
class Unreadable:
    reason: str


Record = dict[str, Any] | Unreadable


def read_records(path: Path, name: str) -> Iterator[Record]:
    readers = {".csv": _csv, ".jsonl": _json_lines}
    reader = readers.get(PurePath(name).suffix.lower())
    if reader is None:
        raise InvalidInputError(f"{name} is not a kind of file that Greenroom reads. Save it as .csv or .jsonl.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from reader(file)
    except UnicodeDecodeError:
        raise InvalidInputError(f"{name} is not UTF-8 text. Save it again with that encoding.") from None
    except csv.Error as error:
        raise InvalidInputError(f"{name} is not valid CSV ({error}). Look for a quote that is never closed.") from None


def _csv(file: TextIO) -> Iterator[Record]:
    rows = (row for row in csv.reader(file, strict=True) if any(cell.strip() for cell in row))
    header = [cell.strip() for cell in next(rows, [])]
    for row in rows:
        if len(row) == len(header):
            yield dict(zip(header, row, strict=True))
        else:
            yield Unreadable(f"it has {len(row)} cells and the header has {len(header)}")


def _json_lines(file: TextIO) -> Iterator[Record]:
    for line in filter(str.strip, file):
        try:
            value = json.loads(line)
        except ValueError as error:
            yield Unreadable(f"it is not valid JSON ({error})")
        else:
            yield value if isinstance(value, dict) else Unreadable("it is not a JSON object")
