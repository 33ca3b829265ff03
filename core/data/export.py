"""Exports rows as JSON Lines, or as CSV that is safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..common.errors import InvalidInputError
from ..common.operation import OperationContext
from ..schema.data import Content, Export, ExportRequest, Kind
from ..store.files import removed_on_failure
from .conversion import convert
from .dialects.rows import encode
from .readers.delimited import FORMULA
from .table import DatasetTable


def _by_split(table: DatasetTable, kind: Kind, max_pairs: int | None) -> tuple[Iterable[Content], list[str]]:
    """Convert a table. If some rows are held out, each names its split, so that an import keeps them apart."""
    if not table.held_out:
        return convert(table, kind, max_pairs)
    training, remarks = convert(table.split(held_out=False), kind, max_pairs)
    held_out: Iterable[Content] = ()
    if (rest := table.split(held_out=True)).usable:
        try:
            held_out = convert(rest, kind, max_pairs)[0]
        except InvalidInputError:
            remarks.append(f"The held-out rows give no {kind} data, and are left out.")
    splits = (("train", training), ("validation", held_out))
    return (row | {"split": row.get("split", name)} for name, rows in splits for row in rows), remarks


def export(table: DatasetTable, request: ExportRequest, target: Path, task: OperationContext) -> Export:
    report, kind = table.report(), request.kind or table.kind
    remarks: list[str] = []
    written = 0

    def rows() -> Iterator[Content]:
        nonlocal written
        contents, remarks[:] = _by_split(table, kind, request.max_pairs)
        for written, content in enumerate(contents, start=1):
            if written % 2000 == 0:
                task.check()
                task.report("Exporting", written, report.rows)
            yield content

    with removed_on_failure(target):
        if request.format == "csv":
            _write_csv(target, rows)
        else:
            with target.open("wb") as file:
                file.writelines(map(json_line, rows()))
    return Export(
        id=target.name,
        kind=kind,
        rows=written,
        skipped=report.skipped,
        skipped_rows=report.skipped_rows,
        warnings=[*report.warnings, *remarks],
    )


def json_line(content: Content) -> bytes:
    line = encode(content)
    if not line.isascii():
        # Valid in JSON as they are, but many readers take them for line ends.
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), f"\\u{ord(character):04x}".encode())
    return line + b"\n"


def _roles(messages: list[dict[str, Any]]) -> tuple[str, ...] | None:
    """Return the messages' roles, or None if one has more than a role and a text."""
    return tuple(message["role"] for message in messages) if all(len(message) == 2 for message in messages) else None


def _flat(content: Content) -> dict[str, Any] | None:
    """Return a single exchange as plain columns, or None for anything richer."""
    fields = dict(content)
    if "messages" in fields or "prompt" in fields:
        messages = fields.pop("messages", None) or fields.pop("prompt")
        roles = _roles(messages) or ()
        if roles[roles[:1] == ("system",) :] != (("user", "assistant") if "messages" in content else ("user",)):
            return None
        names = {"system": "system", "user": "prompt", "assistant": "response"}
        fields = {names[message["role"]]: message["content"] for message in messages} | fields
    for side in ("chosen", "rejected") if "chosen" in content else ():
        if _roles(content[side]) != ("assistant",):
            return None
        fields[side] = content[side][0]["content"]
    return fields


def spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def _write_csv(target: Path, rows: Callable[[], Iterable[Content]]) -> None:
    # A first pass finds the columns: plain ones if every row allows it, else JSON in cells.
    plain: dict[str, None] | None = {}
    nested: dict[str, None] = {}
    for content in rows():
        nested.update(dict.fromkeys(content))
        flat = None if plain is None else _flat(content)
        plain = None if plain is None or flat is None else plain | dict.fromkeys(flat)
    columns = sorted(plain or nested, key=lambda name: name != "system")
    contents = ((_flat(content) if plain else None) or content for content in rows())
    write_csv(target, columns, (list(map(fields.get, columns)) for fields in contents))


def write_csv(target: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    # Excel needs the byte-order mark to see UTF-8.
    with target.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(spreadsheet_cell, header))
        writer.writerows(map(spreadsheet_cell, row) for row in rows)
