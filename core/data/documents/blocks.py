"""What the document readers share: blocks of text, and the forms of headings, list items and table rows."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

LONGEST_HEADING = 200
BOLD_LEVEL = 10
"""The level of a bold line that serves as a heading: below any real one."""
CJK = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
"""The scripts that have no spaces between words, as ranges for a character class."""
SENTENCE_END = re.compile("[.!?:…。\uff01\uff1f\uff1a][\"'”’)»」]*$")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u2060\ufeff\ufffe\uffff\ud800-\udfff]")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_BREAK_IN_CJK = re.compile(f"(?<=[{CJK}])\n(?=[{CJK}])")


@dataclass(frozen=True)
class Block:
    """A heading, a paragraph, a list item, a table row or a piece of code."""

    kind: Literal["heading", "paragraph", "item", "row", "code"]
    text: str
    page: int | None = None
    level: float = 0
    """Of a heading. It ends the sections whose level is at least its own."""
    header: str = ""
    """Of a row: its table's first row. That row itself has none."""
    after_break: bool = False
    """Whether it follows a page that was ended early."""


def clean(text: str) -> str:
    """Spell out ligatures, compose accents, and drop colour codes and characters that do not show."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text).translate(_LIGATURES).replace("\xa0", " "))


def one_line(text: str) -> str:
    return " ".join(_BREAK_IN_CJK.sub("", clean(text)).split())


def row_text(cells: Iterable[str]) -> str:
    return " | ".join(map(one_line, cells)).strip().rstrip("| ")


def item_text(text: str, depth: int, number: int | None) -> str:
    return f"{'  ' * min(depth, 8)}{'-' if number is None else f'{number}.'} {text}"


def could_be_heading(text: str) -> bool:
    """Tell whether a line that only its look sets apart is short enough for a heading, and no statement."""
    is_statement = text.endswith((".", ",", ";", ":", "。"))
    return len(text) <= LONGEST_HEADING // 2 and "\n" not in text and any(map(str.isalpha, text)) and not is_statement
