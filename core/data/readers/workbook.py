"""Reads Excel workbooks."""

import datetime
import itertools
import re
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.parsers.expat import ExpatError, ParserCreate

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetMetadata,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from ...common.text import column_key
from ...common.units import GB, MB, format_bytes
from ..column_names import SHEET
from .records import BadFileError, Record, SourceFile, check_unpacked
from .tables import LOOKAHEAD, Cells, find_header, known_names, table_records

MAX_WORKBOOK_BYTES = GB
MAX_CELLS = 20_000_000
MAX_TEXT_BYTES = 512 * MB
_SHARED_CELL = re.compile(rb"""\bt=["']s["'][^<]*<(?:\w+:)?v>\s*(\d{1,10})\s*<""")
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>""")


def _check_size(archive: zipfile.ZipFile, packed: int) -> None:
    """Refuse an oversized sheet. It is read into a full grid, so one stray cell could take hundreds of gigabytes."""
    if not any(name.endswith("workbook.xml") for name in archive.namelist()):
        raise BadFileError("is a zip archive, not a workbook. Unpack it and import its files or folder.")
    check_unpacked(sum(member.file_size for member in archive.infolist()), packed, MAX_WORKBOOK_BYTES)
    for member in (member for member in archive.infolist() if "sheet" in member.filename.lower()):
        columns, rows, tail = 0, 0, b""
        with archive.open(member) as sheet:
            while chunk := sheet.read(1 << 22):
                if cells := _CELL.findall(tail + chunk):
                    columns = max(columns, *map(_column_number, {letters for letters, _ in cells}))
                    rows = max(rows, max(int(number[:12]) for _, number in cells))
                tail = chunk[-500:]
        if columns * rows > MAX_CELLS:
            raise BadFileError(f"has a sheet that spans over {MAX_CELLS:,} cells. Clear stray cells, or use CSV.")


def _check_text(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise BadFileError(
            f"has cells that hold over {format_bytes(MAX_TEXT_BYTES)} of text, the limit for a workbook. "
            "Save it as CSV; or, if a long system prompt is filled down, give that to the archetype instead."
        )


def _string_sizes(table: IO[bytes]) -> "array[int]":
    """Return the size in bytes of each text in a workbook's table of shared strings."""
    sizes, parser = array("q"), ParserCreate()

    def start(name: str, _: object) -> None:
        if name.rpartition(":")[2] == "si":
            sizes.append(0)

    def text(piece: str) -> None:
        if sizes:
            sizes[-1] += len(piece.encode())

    parser.StartElementHandler, parser.CharacterDataHandler = start, text
    parser.ParseFile(table)
    return sizes


def _check_shared_text(archive: zipfile.ZipFile) -> None:
    """Refuse too much shared text. The file stores a repeated text once, but reading copies it for each cell."""
    sizes = array("q")
    for name in (name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")):
        with archive.open(name) as table:
            sizes += _string_sizes(table)
    for name in (name for name in archive.namelist() if "sheet" in name.lower()):
        size, rest = 0, b""
        with archive.open(name) as sheet:
            while chunk := sheet.read(1 << 20):
                window = rest + chunk
                cells = list(_SHARED_CELL.finditer(window))
                size += sum(sizes[place] for cell in cells if (place := int(cell[1])) < len(sizes))
                _check_text(size)
                rest = window[cells[-1].end() if cells else 0 :][-500:]


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters[:6])))


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # Excel shows 15 digits, and keeps whole numbers as floats.
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else format(Decimal(f"{cell:.15g}"), "f")
    return cell.isoformat(" ") if isinstance(cell, datetime.datetime) else str(cell)


def _rows(sheet: CalamineSheet) -> Iterator[Cells]:
    return ([_text(cell) for cell in row] for row in (sheet.iter_rows() if sheet.height else ()))


def _filled_down(sheet: CalamineSheet) -> Iterator[Cells]:
    """Yield the rows, with a merged cell's value in each row that it spans."""
    left = sheet.start[1] if sheet.start else 0
    spans = defaultdict(list)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if bottom > top and 0 <= column - left < sheet.width:
            spans[top].append((column - left, bottom))
    filled = list(itertools.islice((number for number, row in enumerate(_rows(sheet)) if any(row)), 1))
    start = filled[0] if filled else 0
    header = start + (find_header(list(itertools.islice(_rows(sheet), start, start + LOOKAHEAD))) or 0)
    running: dict[int, tuple[int, str]] = {}
    size = 0
    for number, row in enumerate(_rows(sheet)):
        # A row with nothing of its own is only the lower part of a tall one.
        if running and any(row):
            running = {column: span for column, span in running.items() if span[0] >= number}
            for column, (_, value) in running.items():
                row[column] = value
                size += len(value)
            _check_text(size)
        # A column's name may be merged over two rows, and is not data in the second.
        if number > header or not known_names(row):
            running |= {column: (bottom, row[column]) for column, bottom in spans.get(number, ())}
        yield row


class _Sheet(NamedTuple):
    visible: bool
    named: bool
    """Whether its header has several known names."""
    length: int
    columns: frozenset[str]


def _look_at(book: CalamineWorkbook, sheet: SheetMetadata) -> _Sheet | None:
    """Summarize a sheet by its first rows, or return None if it is empty."""
    head = list(itertools.islice((row for row in _rows(book.get_sheet_by_name(sheet.name)) if any(row)), LOOKAHEAD))
    if (place := find_header(head)) is None:
        return None
    columns = frozenset(column_key(cell) for cell in head[place] if cell.strip())
    return _Sheet(sheet.visible == SheetVisibleEnum.Visible, known_names(head[place]) > 1, len(head), columns)


def _read_sheets(book: CalamineWorkbook, source: SourceFile) -> Iterator[Record]:
    """Read the sheet that looks most like the data, with any other that has its columns."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    filled = {sheet.name: found for sheet in sheets if (found := _look_at(book, sheet))}
    if not filled:
        return
    best = max(filled, key=lambda name: filled[name][:3])
    alike = [name for name, sheet in filled.items() if sheet.visible and sheet.columns == filled[best].columns]
    chosen = alike if best in alike and not source.first_edition else [best]
    if others := [name for name in filled if name not in chosen]:
        source.warn(f"The rows were read from {', '.join(map(repr, chosen))}, not: {', '.join(others)}.")
    for name in chosen:
        records = table_records((_rows if source.first_edition else _filled_down)(book.get_sheet_by_name(name)), source)
        yield from ({SHEET: name} | r if len(chosen) > 1 and isinstance(r, dict) else r for r in records)


def read_workbook(path: Path, source: SourceFile) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(archive, path.stat().st_size)
            if not source.first_edition:
                _check_shared_text(archive)
        # From a stream, since the stored file has no ending to tell its format by.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            yield from _read_sheets(book, source)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ExpatError) as error:
        raise BadFileError(f"is not a sound workbook ({error}). Save it again as .xlsx.") from None
