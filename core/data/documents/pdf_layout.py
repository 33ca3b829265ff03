"""Finds the headings, paragraphs, lists, tables and code among a PDF's lines of text."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...common.text import column_key
from .blocks import CJK, LONGEST_HEADING, SENTENCE_END, Block, could_be_heading, one_line, row_text
from .passages import FULL_TOKENS, SENTENCE_GAP, count_tokens
from .pdf_survey import LARGER, PdfLine, PdfPage, PdfSurvey

Box = list[PdfLine]
"""Lines one below another: a paragraph, a heading or a cell."""
_BULLET = "[•◦▪▫■□●○‣\u2043∙·\ue000-\uf8ff]"
_MARKER = re.compile(rf"(?:(?P<bullet>{_BULLET} ?|[-–*] )|\(?\d{{1,3}}[.)] |\(?[a-z]\) )")
_SECTION_NUMBER = re.compile(r"(\d{1,3}|[A-Z])(\.\d{1,3})*\.?")
_TALLEST_CELL = 25
_NOT_IN_OUTLINE = 20
_MOST_FRONT_PAGES = 3
_LONGEST_HELD = 6000
_MOST_REORDERED = 500
_FULL_PAGE = 0.6


class PdfLayout:
    """Turns pages into blocks. It holds back each page's last block, which may go on overleaf."""

    def __init__(self, survey: PdfSurvey, outline: Iterable[tuple[int, int, str]]) -> None:
        self._survey, self._leading = survey, survey.leading
        self._size, self._bold, self._monospaced = survey.body
        self._outline: dict[int, dict[str, int]] = defaultdict(dict)
        for page, level, title in outline:
            self._outline[page][column_key(title)] = level
        self._bookmarks: dict[str, int] = {}
        self._held: Block | None = None
        self._held_box: Box = []
        self._header = ""
        self._columns: list[float] = []
        """The left edges of the present table's columns."""
        self._cells: list[str] = []
        self._headings = 0
        self._front_pages = min(_MOST_FRONT_PAGES, *self._outline) if self._outline else 0
        """Until the outline begins, large type on these pages is the title, and then its authors and date."""
        self._list_left = 0.0
        self._ended_early = False

    def add(self, page: PdfPage) -> Iterator[Block]:
        self._bookmarks = self._outline.get(page.number, {})
        for place, row in enumerate(_in_reading_order(_rows(self._boxes(self._with_markers(page.lines))))):
            if self._extends_row(row, page.number):
                continue
            block = self._block(row, page.number)
            if block is None:
                continue
            if not place and self._ended_early:
                block = replace(block, after_break=True)
            elif self._held and self._goes_on(self._held, block, row[0]):
                text = self._survey.joined(self._held.text, block.text)
                # A paragraph that will be cut anyway only ends its sentence, so that the rest keeps its own page.
                gap = SENTENCE_GAP.search(text, len(self._held.text)) if count_tokens(text) > FULL_TOKENS else None
                if gap or len(self._held.text) < _LONGEST_HELD:
                    self._held = replace(self._held, text=text[: gap.start()] if gap else text)
                    block = replace(block, kind="paragraph", text=text[gap.start() :]) if gap else None
            if block:
                yield from self.end()
                self._held = block
            self._held_box = row[-1]
        self._ended_early = max((line.y for line in page.lines), default=0) < _FULL_PAGE * page.height

    def end(self) -> Iterator[Block]:
        if self._held:
            yield self._held

    def _goes_on(self, held: Block, block: Block, box: Box) -> bool:
        """Tell whether a box at the top of a page or a column goes on with the sentence before it."""
        last = self._held_box[-1]
        is_at_top = held.page != block.page or box[0].y < last.y
        is_open = held.kind in ("paragraph", "item") and not SENTENCE_END.search(held.text)
        is_full = last.right - last.left > 15 * last.size or block.text[0].islower()
        return is_at_top and is_open and is_full and block.kind == "paragraph" and _same_size(last, box[0])

    def _with_markers(self, lines: list[PdfLine]) -> list[PdfLine]:
        """Join each bullet, and each number of an item or a heading, to the text beside it."""
        joined: list[PdfLine] = []
        for line in lines:
            if joined and abs((mark := joined[-1]).y - line.y) < 0.6 * line.size and mark.left < line.left:
                is_number = _SECTION_NUMBER.fullmatch(mark.text) and (line.bold or line.size > LARGER * self._size)
                text = "•" if mark.text == "o" else mark.text
                if (_MARKER.fullmatch(f"{text} ") or is_number) and line.left - mark.right < 3 * line.size:
                    line = line._replace(text=f"{text} {line.text}", left=joined.pop().left)
            joined.append(line)
        return joined

    def _boxes(self, lines: list[PdfLine]) -> Iterator[Box]:
        box: Box = []
        right = 0.0
        for line in lines:
            if box and not self._is_next(box, line, max(right, line.right)):
                yield box
                box, right = [], 0.0
            box.append(line)
            right = max(right, line.right)
        if box:
            yield box

    def _is_next(self, box: Box, line: PdfLine, right: float) -> bool:
        """Tell whether a line is the next of a box, whose right edge is at `right`."""
        last = box[-1]
        step = (line.y - last.y) / max(line.size, last.size)
        is_below = 0.6 < step < max(self._leading, 1.2) * 1.2 and line.left < last.right and last.left < line.right
        if not is_below or not _same_size(last, line):
            return False
        if self._is_code(box) and line.monospaced:
            return True
        if self._bookmark(line.text) is not None or (len(box) == 1 and self._bookmark(last.text) is not None):
            return False
        had_room, has_ended = _had_room(last, line, right), SENTENCE_END.search(last.text)
        if marker := _MARKER.match(line.text):
            return not (had_room or has_ended or _MARKER.match(box[0].text) or re.match(_BULLET, marker[0]))
        is_indented = line.left - last.left > line.size / 2 and not _MARKER.match(last.text)
        if last.bold != line.bold and (had_room or (has_ended and line.bold)):
            return False
        return not (has_ended and (had_room or is_indented))

    def _is_code(self, box: Box) -> bool:
        return not self._monospaced and all(line.monospaced for line in box)

    def _bookmark(self, text: str) -> int | None:
        """Return the level at which the outline has this text on this page, with or without its number."""
        if not self._bookmarks or len(text) > LONGEST_HEADING or text.endswith("."):
            return None
        number, _, rest = text.partition(" ")
        bare = rest if _SECTION_NUMBER.fullmatch(number) else text
        return self._bookmarks.get(column_key(text), self._bookmarks.get(column_key(bare)))

    def _text(self, box: Box) -> str:
        return functools.reduce(self._survey.joined, (line.text for line in box))

    def _block(self, row: list[Box], page: int) -> Block | None:
        if len(row) > 1:
            return self._row(row, page)
        (box,), text = row, self._text(row[0])
        first, level = box[0], self._bookmark(text)
        is_large = first.size > LARGER * self._size and len(box) <= 3 and any(map(str.isalpha, text))
        is_bold = not self._bold and all(line.bold for line in box) and first.size * LARGER > self._size
        stands_out = (is_large and not text.endswith(".")) or (is_bold and could_be_heading(text))
        if level is not None or (stands_out and (page > self._front_pages or not self._headings)):
            self._headings += 1
            self._front_pages = self._front_pages if level is None else 0
            # Size ranks the headings, since an outline may leave out the title and the lowest of them.
            rank = -100 * round(first.size) + (_NOT_IN_OUTLINE if level is None else level)
            return Block("heading", one_line(text), page, level=rank)
        if self._is_code(box):
            left = min(line.left for line in box)
            lines = (" " * min(round((line.left - left) / (0.6 * line.size)), 80) + line.text for line in box)
            return Block("code", "\n".join(lines), page)
        if marker := _MARKER.match(text):
            in_list = self._held is not None and self._held.kind == "item"
            self._list_left = min(self._list_left, first.left) if in_list else first.left
            indent = "  " * (first.left - self._list_left > first.size)
            return Block("item", indent + (f"- {text[marker.end() :]}" if marker["bullet"] else text), page)
        return Block("paragraph", self._paragraph(box), page)

    def _paragraph(self, box: Box) -> str:
        """Join a paragraph's lines, but for those that were ended on purpose, as in an address or a plain list."""
        text, right = box[0].text, max(line.right for line in box)
        is_narrow = right - box[0].left < 12 * box[0].size
        for last, line in itertools.pairwise(box):
            is_ended = (is_narrow or _had_room(last, line, right)) and not line.text[0].islower()
            text = f"{text}\n{line.text}" if is_ended else self._survey.joined(text, line.text)
        return text

    def _places(self, row: list[Box]) -> list[int]:
        """Return the nearest column to each box."""
        columns = range(len(self._columns))
        return [min((abs(self._columns[place] - box[0].left), place) for place in columns)[1] for box in row]

    def _extends_row(self, row: list[Box], page: int) -> bool:
        """Add boxes to the held row, if they are its cells' further paragraphs or their rest overleaf."""
        if not (self._held and self._held.kind == "row") or (len(row) > 1 and self._held.page == page):
            return False
        placed = list(zip(self._places(row), row, strict=True))
        is_aligned = all(place and abs(self._columns[place] - box[0].left) < 2 for place, box in placed)
        if not is_aligned or len(self._held.text) > _LONGEST_HELD:
            return False
        for place, box in placed:
            self._cells[place] = self._survey.joined(self._cells[place], self._text(box))
        self._held = replace(self._held, text=row_text(self._cells))
        return True

    def _row(self, row: list[Box], page: int) -> Block | None:
        cells, is_first = list(map(self._text, row)), not (self._held and self._held.kind == "row")
        if not is_first and row_text(cells) == self._header:
            return None
        if is_first or len(row) >= len(self._columns) or len(set(places := self._places(row))) < len(row):
            self._columns = [box[0].left for box in row]
        else:
            # An empty cell leaves no box.
            cells = [cells[places.index(place)] if place in places else "" for place in range(len(self._columns))]
        self._cells, self._header = cells, row_text(cells) if is_first else self._header
        return Block("row", row_text(cells), page, header="" if is_first else self._header)


def _same_size(one: PdfLine, other: PdfLine) -> bool:
    # Code within a line is often set smaller.
    tolerance = 1.25 if one.monospaced != other.monospaced else LARGER
    return max(one.size, other.size) < tolerance * min(one.size, other.size)


def _had_room(last: PdfLine, line: PdfLine, right: float) -> bool:
    """Tell whether a line's first word would have fitted on the one before, which was then not wrapped."""
    letters = 1 if re.match(f"[{CJK}]", line.text) else min(len(line.text.split()[0]) + 1, len(line.text))
    return right - last.right > (line.right - line.left) * letters / len(line.text) + 2 * line.size


def _is_beside(before: Box, box: Box) -> bool:
    """Tell whether two boxes are cells of a row: side by side, and aligned at their tops, middles or bottoms."""
    tops, bottoms = before[0].y - box[0].y, before[-1].y - box[-1].y
    is_aligned = min(abs(tops), abs(tops + bottoms) / 2, abs(bottoms) if min(len(before), len(box)) == 1 else 99)
    is_apart = max(line.right for line in before) <= min(line.left for line in box) + 1
    return is_apart and is_aligned < 0.6 * box[0].size and min(len(before), len(box)) <= _TALLEST_CELL


def _rows(boxes: Iterable[Box]) -> Iterator[list[Box]]:
    row: list[Box] = []
    for box in boxes:
        if row and not _is_beside(row[-1], box):
            yield row
            row = []
        row.append(box)
    if row:
        yield row


def _in_reading_order(rows: Iterable[list[Box]]) -> list[list[Box]]:
    """Move each row ahead of any below it in its column. Browsers draw floating and scrolling parts last."""
    placed: list[tuple[float, float, float, list[Box]]] = []
    for row in rows:
        top, left, right = row[0][0].y, min(line.left for line in row[0]), max(line.right for line in row[-1])
        earlier = enumerate(placed if len(placed) < _MOST_REORDERED else ())
        below = (place for place, (y, start, end, _) in earlier if y > top + 1 and start < right and left < end)
        placed.insert(next(below, len(placed)), (top, left, right, row))
    return [row for *_, row in placed]
