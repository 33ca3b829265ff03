"""Excel workbooks."""

import datetime
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetMetadata, SheetTypeEnum, SheetVisibleEnum

from ...schema.units import GB
from .records import BadFileError, Record, Warn, check_unpacked
from .tables import LOOKAHEAD, Cells, find_header, known_names, table_records

MAX_WORKBOOK_BYTES = GB
MAX_CELLS = 20_000_000
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)(\d+)["'][^>]*(?<!/)>""")


def _check_size(path: Path) -> None:
    """A sheet is read into a full grid, so one stray cell in a far corner could ask for hundreds of gigabytes."""
    with zipfile.ZipFile(path) as archive:
        if not any(name.endswith("workbook.xml") for name in archive.namelist()):
            raise BadFileError("is a zip archive, not a workbook. Unpack it and import its files or folder.")
        check_unpacked(sum(member.file_size for member in archive.infolist()), path.stat().st_size, MAX_WORKBOOK_BYTES)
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


def _rows(book: CalamineWorkbook, name: str) -> Iterator[Cells]:
    sheet = book.get_sheet_by_name(name)
    return ([_text(cell) for cell in row] for row in (sheet.iter_rows() if sheet.height else ()))


def _promise(book: CalamineWorkbook, sheet: SheetMetadata) -> tuple[bool, bool, int] | None:
    """How much a sheet looks like the data; None if it is empty."""
    head = list(itertools.islice((row for row in _rows(book, sheet.name) if any(row)), LOOKAHEAD))
    place = find_header(head)
    return (
        None if place is None else (sheet.visible == SheetVisibleEnum.Visible, known_names(head[place]) > 1, len(head))
    )


def read_workbook(path: Path, warn: Warn) -> Iterator[Record]:
    try:
        _check_size(path)
        # From a stream, since the stored file has no ending to tell its format by.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            filled = {sheet.name: promise for sheet in sheets if (promise := _promise(book, sheet))}
            if not filled:
                return
            chosen = max(filled, key=lambda name: filled[name])
            if others := [name for name in filled if name != chosen]:
                warn(f"Only the sheet '{chosen}' was read, not: {', '.join(others)}.")
            yield from table_records(_rows(book, chosen), warn)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BadFileError(f"is not a sound workbook ({error}). Save it again as .xlsx.") from None
