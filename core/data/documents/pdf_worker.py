"""A program that prints a PDF's outline, and then each page's lines of text, as JSON Lines.

It is run as a script and imports nothing of Greenroom's, so that it starts quickly.
"""

import ctypes
import itertools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

_PAGES_AT_ONCE = 50
_MOST_BOOKMARKS = 20_000
_MONOSPACED = re.compile(rb"mono(?!type)|courier|consol|menlo|cmtt|sftt|typewriter", re.IGNORECASE)
_BOLD = re.compile(rb"bold|black|heavy|cmbx|sfbx|-medi\b", re.IGNORECASE)
_BREAKING_HYPHEN = 2
"""PDFium's code for a hyphen at the end of a line."""


class _Word(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    size: float
    bold: bool
    monospaced: bool
    after_space: bool
    """Whether the file has a space before it. PDFium also makes them up, for gaps."""
    angle: int
    unmapped: bool


def _word(page: Any, text: str, first: int, last: int, after_space: bool) -> _Word:
    """Measure a word, in a frame in which it runs from left to right."""
    matrix, x, y, font = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double(), ctypes.create_string_buffer(128)
    raw.FPDFText_GetMatrix(page, first, matrix)
    raw.FPDFText_GetCharOrigin(page, first, x, y)
    raw.FPDFText_GetFontInfo(page, first, font, len(font), None)
    angle = math.atan2(matrix.b, matrix.a)
    cos, sin = math.cos(angle), math.sin(angle)
    boxes = [page.get_charbox(index, loose=True) for index in (first, last)]
    edges = [box[side] * cos + box[side + 1] * sin for box in boxes for side in (0, 2)]
    return _Word(
        text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore"),
        min(edges),
        max(edges),
        y.value * cos - x.value * sin,
        max(1.0, abs(raw.FPDFText_GetFontSize(page, first)) * math.hypot(matrix.c, matrix.d)),
        bool(_BOLD.search(font.value)),
        bool(_MONOSPACED.search(font.value)),
        after_space,
        round(math.degrees(angle) / 15) * 15 % 360,
        raw.FPDFText_HasUnicodeMapError(page, first) == 1 and not text.isalpha(),
    )


def _words(page: Any) -> Iterator[_Word]:
    count, text, first, after_space = page.count_chars(), "", 0, False
    for index in range(count + 1):
        code = raw.FPDFText_GetUnicode(page.raw, index) if index < count else 10
        if code <= sys.maxunicode and not chr(code).isspace():
            first = first if text else index
            text += "-" if code == _BREAKING_HYPHEN else chr(code)
            if code == _BREAKING_HYPHEN:
                yield _word(page, text, first, index, after_space)
                text, after_space = "", False
            continue
        if text:
            yield _word(page, text, first, index - 1, after_space)
            text, after_space = "", False
        after_space |= index < count and raw.FPDFText_IsGenerated(page.raw, index) == 0


def _follows(before: _Word, word: _Word) -> bool:
    """Tell whether a word goes on with a line, and is not on the next one or in another column."""
    size = max(before.size, word.size)
    gap = max(word.left - before.right, before.left - word.right)
    # Justified text stretches its spaces, most of all after a sentence.
    is_near = gap < (2 if word.after_space else 0.9) * (1.5 if before.text.endswith(".") else 1) * size
    if before.monospaced and word.monospaced:
        # Code is aligned by whole spaces.
        spaces = gap * len(before.text) / max(before.right - before.left, 1)
        is_near |= word.after_space or (spaces < 12 and abs(spaces - round(spaces)) < 0.05)
    return abs(word.baseline - before.baseline) < 0.6 * size and is_near


def _line(words: list[_Word], top: float) -> list[Any]:
    main = max(words, key=lambda word: (not word.monospaced, len(word.text)))
    left, right = min(word.left for word in words), max(word.right for word in words)
    places = [round(value, 1) for value in (left, right, top - main.baseline, main.size)]
    looks = [all(word.bold for word in words), all(word.monospaced for word in words)]
    return [" ".join(word.text for word in words), *places, *looks]


def _page(page: Any) -> dict[str, Any]:
    words = list(_words(page.get_textpage()))
    # Text at another angle than most is a watermark, or a stamp in the margin.
    angle = max((angles := Counter(word.angle for word in words)), key=angles.__getitem__, default=0)
    left, bottom, right, top = page.get_bbox()
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    low, high = sorted((bottom * cos - left * sin, top * cos - right * sin))
    is_garbled = sum(word.unmapped for word in words) > 0.7 * len(words) > 0
    lines: list[list[_Word]] = []
    for word in (word for word in words if word.angle == angle and word.text and not is_garbled):
        if not lines or not _follows(lines[-1][-1], word):
            lines.append([])
        lines[-1].append(word)
    pictures = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])
    has_picture = is_garbled or next(pictures, None) is not None
    return {"height": high - low, "lines": [_line(line, high) for line in lines], "has_picture": has_picture}


def _outline(document: Any) -> Iterator[tuple[int, int, str]]:
    for bookmark in itertools.islice(document.get_toc(), _MOST_BOOKMARKS):
        if (target := bookmark.get_dest()) and (index := target.get_index()) is not None:
            try:
                yield index + 1, bookmark.level, bookmark.get_title()
            except UnicodeError:
                continue


def _records(path: str) -> Iterator[dict[str, Any]]:
    try:
        document = pdfium.PdfDocument(path)
    except pdfium.PdfiumError as error:
        yield {"encrypted": error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)}
        return
    yield {"pages": len(document), "outline": list(_outline(document))}
    for index in range(len(document)):
        if index % _PAGES_AT_ONCE == _PAGES_AT_ONCE - 1:
            # PDFium keeps all that it has parsed until the document is closed.
            document.close()
            document = pdfium.PdfDocument(path)
        try:
            page = document[index]
            yield _page(page)
            page.close()
        except pdfium.PdfiumError:
            yield {"height": 0, "lines": [], "has_picture": True}


if __name__ == "__main__":
    for record in _records(sys.argv[1]):
        print(json.dumps(record, allow_nan=False), flush=True)
