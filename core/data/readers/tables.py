"""Converts rows of cells, from CSV or a workbook, to records. It finds the header below any title."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ...common.text import column_key
from ...common.units import plural
from .. import column_names as words
from .records import MAX_COLUMNS, BadFileError, Record, SourceFile, Unreadable, Warn

Cells = list[str]
LOOKAHEAD = 60
"""The header is looked for among this many rows."""
DELIMITERS = ",;\t|"
_DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}")
_MOST_NOTES = 10
_LONGEST_NAME = 80


def width(cells: Cells) -> int:
    """Count a row's cells, without the empty ones that spreadsheets pad it with."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _known(cells: Cells) -> set[str]:
    # A cell with a delimiter in it is several cells read wrongly, although its key drops punctuation.
    names = (cell for cell in cells if len(cell) <= _LONGEST_NAME and not any(mark in cell for mark in DELIMITERS))
    return set(map(column_key, names)) & words.KNOWN_COLUMNS


def known_names(cells: Cells) -> int:
    return len(_known(cells))


def _names_a_pair(cells: Cells) -> bool:
    asks = (*words.PROMPT, *words.LIKE_PROMPT, *words.CHOSEN)
    answers = (*words.RESPONSE, *words.LIKE_RESPONSE, *words.REJECTED)
    return not (_known(cells).isdisjoint(asks) or _known(cells).isdisjoint(answers))


def find_header(rows: Sequence[Cells | Unreadable]) -> int | None:
    """Return the position of the header among a table's first rows."""
    cells = {place: row for place, row in enumerate(rows) if isinstance(row, list) and width(row)}
    if not cells:
        return None
    counts = Counter(map(width, cells.values()))
    usual = max(counts, key=lambda count: (counts[count], count))

    def spans_table(row: Cells) -> bool:
        """Tell a header from a title, which has one cell. A header may leave an index or a notes column unnamed."""
        known, filled = known_names(row), sum(bool(cell.strip()) for cell in row)
        if not known and filled == 2 and _DATE.fullmatch(row[1].strip()):
            # Such as "Exported, 2026-01-31".
            return False
        return known > 1 or (width(row) >= usual and (filled > 1 or usual == 1 or known == 1))

    first = next((place for place, row in cells.items() if spans_table(row)), min(cells))
    if _names_a_pair(cells[first]):
        return first
    # Notes above a table can be as wide as it is. Then the header shows by its names, but so might a row of data.
    for place, row in cells.items():
        if first < place <= first + _MOST_NOTES:
            after_gap, unknown = place - 1 not in cells, not known_names(cells[first])
            if (_names_a_pair(row) and (after_gap or unknown)) or (unknown and after_gap and known_names(row)):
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


def numbered_columns(count: int) -> list[str]:
    return [f"column {number}" for number in range(1, count + 1)]


def table_records(rows: Iterable[Cells | Unreadable], source: SourceFile) -> Iterator[Record]:
    rows, warn = iter(rows), source.warn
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
    if source.header:
        source.first_row = header[: width(header)]
    else:
        header, place = numbered_columns(width(header)), place - 1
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
