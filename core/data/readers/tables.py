"""Rows of cells as records: finding the header below any title, for CSV and workbooks alike."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ...schema.units import plural
from ..vocabulary import KNOWN_COLUMNS
from .records import MAX_COLUMNS, BadFileError, Record, Unreadable, Warn, column_key

Cells = list[str]
LOOKAHEAD = 60
"""The header is looked for among this many rows."""
_LONGEST_NAME = 80


def width(cells: Cells) -> int:
    """Without the empty cells that spreadsheets pad a row with."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def known_names(cells: Cells) -> int:
    return len({column_key(cell) for cell in cells if len(cell) <= _LONGEST_NAME} & KNOWN_COLUMNS)


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: Sequence[Cells | Unreadable]) -> int | None:
    """The position of the header among a table's first rows."""
    cells = {place: row for place, row in enumerate(rows) if isinstance(row, list) and width(row)}
    if not cells:
        return None
    counts = Counter(map(_filled, cells.values()))
    usual = max(counts, key=lambda count: (counts[count], count))
    # A title is narrower than the table.
    first = next(place for place, row in cells.items() if _filled(row) >= usual)
    if usual == 1:
        wider = (place for place, row in cells.items() if known_names(row) and _filled(row) > 1)
        first = next(wider, first) if not known_names(cells[first]) else first
    if known_names(cells[first]) == _filled(cells[first]):
        return first
    # Notes above the table can be as wide as it is. Then the header shows by its names, or one after a gap.
    for place, row in cells.items():
        after_gap = place > 0 and place - 1 not in cells and not known_names(cells[first])
        if known_names(row) > max(known_names(cells[first]), 0 if after_gap or usual == 1 else 1):
            return place
    return first


def _name_columns(header: Cells, warn: Warn) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise BadFileError(f"has over {MAX_COLUMNS:,} columns, the limit. Keep the ones that hold the data.")
    names, seen = [], Counter[str]()
    for number, cell in enumerate(header, start=1):
        name = " ".join(cell.split()) or f"column {number}"
        seen[column_key(name)] += 1
        if (count := seen[column_key(name)]) > 1:
            warn(f"More than one column is called '{name[:_LONGEST_NAME]}'; a later one is now '{name} ({count})'.")
            name = f"{name} ({count})"
        names.append(name)
    return names


def table_records(rows: Iterable[Cells | Unreadable], warn: Warn) -> Iterator[Record]:
    rows = iter(rows)
    # Blank rows matter only as a gap, so a long run of them must not use up the lookahead.
    runs = itertools.groupby(rows, key=lambda row: isinstance(row, list) and not width(row))
    rows = (row for blank, run in runs for row in ([[]] if blank else run))
    head = list(itertools.islice(rows, LOOKAHEAD))
    place = find_header(head)
    if place is None:
        yield from (row for row in head if isinstance(row, Unreadable))
        return
    if above := [row for row in head[:place] if row]:
        warn(f"{plural(len(above), 'line')} above the header {'was' if len(above) == 1 else 'were'} passed over.")
    header = head[place]
    assert isinstance(header, list)
    names = _name_columns(header[: width(header)], warn)
    unnamed = [name for name, cell in zip(names, header, strict=False) if not cell.strip()]
    for row in itertools.chain(head[place + 1 :], rows):
        if isinstance(row, Unreadable):
            yield row
        elif row == header:
            yield Unreadable("it repeats the header", ", ".join(row))
        elif len(row) > len(names) and width(row) > len(names):
            reason = f"it has {width(row)} cells and the header has {len(names)}; a cell may need quotes"
            yield Unreadable(reason, " | ".join(row))
        elif row:
            record = dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
            for name in unnamed:
                if not record[name].strip():
                    del record[name]
            yield record
