"""Reads CSV and TSV, as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TextIO

from .records import MAX_ROW_CHARACTERS, Record, SourceFile, Unreadable, Warn, lines_of, row_too_long
from .tables import DELIMITERS, LOOKAHEAD, Cells, find_header, known_names, table_records, width

FORMULA = re.compile(r"'*[=+\-@\t\r]")
"""Matches a cell that a spreadsheet would run. Exports put an apostrophe before it, and imports remove that."""

_BROKEN_CELL_LINES = 200
_SAMPLE_LINES = 2000
_SAMPLE_CHARACTERS = 2_000_000
_QUOTED_HEADER = re.compile(r'"\w+"(,"\w+")*\n')

csv.field_size_limit(2 * MAX_ROW_CHARACTERS)


class _Lines(Iterator[str]):
    """Feeds lines to the csv module, and keeps those of the current row so that they can be read again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._again: deque[str] = deque()
        self.taken: list[str] = []
        self._size = 0

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self._size = len(line) + (self._size if self.taken else 0)
        if self._size > MAX_ROW_CHARACTERS:
            raise row_too_long()
        self.taken.append(line)
        return line

    def take_broken_cell(self, delimiter: str) -> bool:
        """Go on to the quote that closes a cell whose inner quotes were not doubled, if there is one nearby."""
        quotes = sum(line.count('"') for line in self.taken)
        while quotes % 2 and len(self.taken) < _BROKEN_CELL_LINES and (line := next(self, None)):
            quotes += line.count('"')
        # A quote just after a delimiter opens the cell of some later row.
        last = self.taken[-1].rstrip("\n")
        return not quotes % 2 and (last.endswith('"') or f'"{delimiter}' in last) and f'{delimiter}"' not in last

    def keep_first_only(self) -> str:
        self._again.extendleft(reversed(self.taken[1:]))
        return self.taken[0].rstrip("\n")


def _rows(lines: Iterable[str], delimiter: str, padded: bool = False) -> Iterator[Cells | Unreadable]:
    source = _Lines(lines)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=padded)
    while True:
        source.taken.clear()
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error:
            if delimiter != "\t" and source.take_broken_cell(delimiter) and len(source.taken) > 1:
                reason = f"its {len(source.taken)} lines have a quote that is not doubled inside a quoted cell"
                yield Unreadable(reason, "".join(source.taken))
                continue
            # An open quote swallows the lines after it, which are rows in their own right.
            line = source.keep_first_only()
            if delimiter == "\t":
                # Many programs write TSV with no quoting at all.
                yield line.split("\t")
            else:
                yield Unreadable("it has a quote that is not closed, or not doubled inside a quoted cell", line)


def _score(sample: list[str], delimiter: str) -> tuple[int, float, bool]:
    """Score a delimiter: known names in the header, the share of rows that fit it, and whether it gives columns."""
    rows = list(itertools.islice(filter(None, _rows(sample, delimiter)), LOOKAHEAD))
    place = find_header(rows)
    if place is None or not isinstance(header := rows[place], list):
        return 0, 0, False
    fitting = [isinstance(row, list) and width(row) <= width(header) <= len(row) for row in rows[place:]]
    named, columns = known_names(header), width(header) > 1
    return named, sum(fitting) / len(rows) if named or columns else 0, columns


def names_columns(line: str) -> bool:
    return any(known_names(line.replace('"', "").split(delimiter)) > 1 for delimiter in DELIMITERS)


def read_delimited(file: TextIO, preferred: str, source: SourceFile) -> Iterator[Record]:
    lines, sample, size = lines_of(file), [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) >= _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
            break
    if sample and (declared := re.fullmatch(r'"?sep=([^"\n])"?\s*', sample[0], re.IGNORECASE)):
        delimiter, sample = declared[1], sample[1:]
    else:
        delimiter = max(preferred + DELIMITERS, key=lambda delimiter: _score(sample, delimiter))
    head = list(itertools.islice(_rows(sample, delimiter), LOOKAHEAD))
    header = head[find_header(head) or 0] if head else []
    padded = isinstance(header, list) and len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    rows = _rows(itertools.chain(sample, lines), delimiter, padded and delimiter != " ")
    if file.encoding == "utf-8-sig" and sample and _QUOTED_HEADER.fullmatch(sample[0]):
        rows = (row if isinstance(row, Unreadable) else list(map(_unguard, row)) for row in rows)
    return table_records(_noting_merges(rows, source.warn) if delimiter == "\t" else rows, source)


def _noting_merges(rows: Iterable[Cells | Unreadable], warn: Warn) -> Iterator[Cells | Unreadable]:
    """Warn of merged rows: in an unquoted TSV, a cell that starts with a quote swallows rows up to the next quote."""
    merged = 0
    for row in rows:
        merged += isinstance(row, list) and any("\t" in cell and "\n" in cell for cell in row)
        yield row
    if merged:
        warn(f"Rows with tabs and line ends inside quotes: {merged:,}. If the quotes are plain text, rows were merged.")


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
