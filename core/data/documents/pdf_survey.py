"""Learns what a PDF's pages have in common: the body's type, the running headers and footers, and the words."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from .blocks import CJK, SENTENCE_END, clean

LARGER = 1.12
"""Type of this many times another's size is a different size."""
_MARGIN = 0.15
_EDGE = 0.04
"""Small type this near the edge is what a browser adds when it prints, even to a single page."""
_MARGIN_ROWS = 3
_ENOUGH_LINES = 20
_MOST_WORDS = 100_000
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]{2,})[-\u2010]$")
_LEADER = re.compile(r" ?(?:\. ?){5,}+(\d{1,5}|[ivx]{1,5})?$")
_CJK = re.compile(f"[{CJK}]")
_PAGE_NUMBER = re.compile(r"[-–— ]*([Pp]age )?(?:(\d{1,5})|x{0,3}(?:ix|iv|v?i{1,3}|v|x))( ?(/|of) ?\d+)?[-–— ]*")


class PdfLine(NamedTuple):
    """Words on one baseline with no wide gap between them. Lengths are in points, and `y` runs down the page."""

    text: str
    left: float
    right: float
    y: float
    size: float
    bold: bool
    monospaced: bool


class PdfPage(NamedTuple):
    number: int
    height: float
    lines: list[PdfLine]
    """In the order that they are drawn, which is mostly that of reading."""
    has_picture: bool

    @classmethod
    def of(cls, number: int, record: dict[str, Any]) -> Self:
        lines = (PdfLine(clean(re.sub("\xad$", "-", text)).strip(), *rest) for text, *rest in record["lines"])
        return cls(number, record["height"], [line for line in lines if line.text], record["has_picture"])


def _in_margins(page: PdfPage) -> Iterator[PdfLine]:
    """Yield the lines near the top and the bottom that a gap sets apart from the rest."""
    for sign, edge in ((1, 0.0), (-1, page.height)):
        lines = sorted(page.lines, key=lambda line: sign * line.y)
        outer: list[PdfLine] = []
        for line, inner in itertools.zip_longest(lines, lines[1:]):
            outer.append(line)
            if abs(line.y - edge) > _MARGIN * page.height or len({round(one.y) for one in outer}) > _MARGIN_ROWS:
                break
            if inner is None or abs(inner.y - line.y) > 1.7 * line.size:
                yield from outer
                break


def _patterns(line: PdfLine, page: int) -> set[tuple[int, str]]:
    """Return what would recur of a running line: its place, with its text or with a number as a page's offset."""
    numbers = itertools.islice(re.finditer(r"\d{1,5}", line.text), 8 * (not SENTENCE_END.search(line.text)))
    texts = (f"{line.text[: found.start()]}<{int(found[0]) - page}>{line.text[found.end() :]}" for found in numbers)
    return {(round(line.y / 4), text) for text in (line.text, *texts)}


class PdfSurvey:
    def __init__(self) -> None:
        self._pages = 0
        self._types = Counter[tuple[float, bool, bool]]()
        self._leadings = Counter[float]()
        self._running = Counter[tuple[int, str]]()
        self._words: set[str] = set()
        self._mended: set[str] = set()
        """The words that the halves around a hyphen at a line's end would make."""

    def add(self, page: PdfPage) -> None:
        self._pages += 1
        margins = set(_in_margins(page))
        self._running.update({pattern for line in margins for pattern in _patterns(line, page.number)})
        for before, line in itertools.pairwise([None, *page.lines]):
            assert line
            self._types[line.size, line.bold, line.monospaced] += 1 if line in margins else len(line.text)
            is_wrapped = before and before.right - before.left > 15 * line.size and not SENTENCE_END.search(before.text)
            if before and is_wrapped and before.size == line.size and 0.9 < (line.y - before.y) / line.size < 2.6:
                self._leadings[round((line.y - before.y) / line.size, 1)] += 1
            if len(self._words) < _MOST_WORDS:
                # The halves of a broken word are not words.
                words = _WORD.findall(line.text.lower())
                start = bool(before and before.text.endswith("-"))
                if before and words and (half := _BROKEN_WORD.search(before.text[-60:])):
                    self._mended.add(half[1].lower() + words[0])
                self._words.update(words[start : len(words) - line.text.endswith("-")])

    @property
    def body(self) -> tuple[float, bool, bool]:
        """Return the size of most of the text, and whether it is bold and monospaced. Listings count for less."""
        return max(self._types, key=lambda one: self._types[one] / (10 if one[2] else 1), default=(10.0, False, False))

    @property
    def leading(self) -> float:
        """Return the distance between a paragraph's lines, as a multiple of the type's size."""
        return max(self._leadings, key=self._leadings.__getitem__, default=1.3)

    def without_margins(self, page: PdfPage) -> PdfPage:
        """Drop a page's running headers and footers, and its number."""
        size = self.body[0]

        def is_running(line: PdfLine) -> bool:
            repeats = max(self._running[pattern] for pattern in _patterns(line, page.number))
            if line.size > LARGER * size:
                # Unlike "Chapter 2" on the second page.
                return self._running[round(line.y / 4), line.text] >= max(3, 0.8 * self._pages)
            if line.size < size and min(line.y, page.height - line.y) < _EDGE * page.height:
                return True
            is_alone = all(other is line or abs(other.y - line.y) > line.size for other in page.lines)
            return repeats >= (2 if self._pages < 5 else 3) or (is_alone and bool(_PAGE_NUMBER.fullmatch(line.text)))

        running = [line for line in _in_margins(page) if is_running(line)]
        # A section's name beside the page number runs too, however few pages it has.
        rows = {round(line.y) for line in running if _PAGE_NUMBER.fullmatch(line.text)}
        lines = [line for line in page.lines if line not in running and round(line.y) not in rows]
        return page._replace(lines=lines)

    def without_contents(self, page: PdfPage) -> PdfPage:
        """Drop the lines of a table of contents or an index, whose dots lead to numbers of pages and not to prices."""
        leaders = [(line, found[1] or "") for line in page.lines if (found := _LEADER.search(line.text[-30:]))]
        numbers = [int(number) for _, number in leaders if number.isdigit()]
        if len(numbers) < 2 or max(numbers) > self._pages:
            return page
        rows = {round(line.y) + shift for line, _ in leaders for shift in (-1, 0, 1)}
        rows |= {round(line.y) for line in page.lines if line.text.lower() in ("contents", "table of contents")}
        return page._replace(lines=[line for line in page.lines if round(line.y) not in rows])

    @functools.cached_property
    def _hyphenates(self) -> bool:
        """Tell whether its words may be hyphenated: one that is broken also occurs whole, or it is too short to say."""
        return self._leadings.total() < _ENOUGH_LINES or not self._mended.isdisjoint(self._words)

    def joined(self, before: str, after: str) -> str:
        """Join two lines. A hyphen between them stays if the document's own words suggest that it belongs there."""
        if (first := _BROKEN_WORD.search(before[-60:])) and (second := _WORD.match(after)):
            head, tail = first[1].lower(), second[0].lower()
            words = sum(len(half) > 2 and half in self._words for half in (head, tail))
            is_compound = head + tail not in self._words and words >= (2 if self._hyphenates else 1)
            stays = is_compound or f"{head}-{tail}" in self._words or second[0][0].isupper() > first[1].isupper()
            return before + after if stays else before[:-1] + after
        is_tight = re.search(r"\w[-\u2010/]$", before[-2:]) or (_CJK.match(before[-1:]) and _CJK.match(after))
        return before + after if is_tight else f"{before} {after}"
