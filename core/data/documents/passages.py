"""Cuts a document's blocks into passages, along its headings and by tokens."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .blocks import CJK, LONGEST_HEADING, Block

FULL_TOKENS = 280
"""A passage is filled up to this, its heading included."""
MOST_TOKENS = 320
"""Joining a tiny passage to it may take it up to this."""
TINY_TOKENS = 40
_LONGEST_PREFIX = 80
_COUNTED_AT_ONCE = 100_000
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,8}|[A-Z]{1,3}|\n\s*| {2,}|[!-/:-@\[-`{-~]{1,2}|\S")
_EXTRA_TOKENS = (
    (re.compile(f"[{CJK}]"), 0.9),
    (re.compile("[\u0900-\u1dff\uac00-\ud7af\U00010000-\U0010ffff]"), 1.8),
    (re.compile("[\xc0-\u024f]"), 2),
)
"""Tokens beyond one for a character. An accent also stands for the other words of its language, which split more."""
SENTENCE_GAP = re.compile(r"""(?<=[.!?…] )(?![a-z])|(?<=[.!?]["”’)] )|(?<=[。\uff01\uff1f])(?![”」])|(?<=\n)""")
_LINE_GAP, _WORD_GAP = re.compile(r"(?<=\n)"), re.compile(r"(?<=[ \uff0c、])")


class Passage(NamedTuple):
    text: str
    page: int | None
    heading: str


class _Part(NamedTuple):
    """Text of one section."""

    path: tuple[str, ...]
    body: str
    page: int | None


def count_tokens(text: str) -> int:
    """Estimate the tokens of a small English vocabulary, which takes other scripts nearly byte by byte."""
    if len(text) > _COUNTED_AT_ONCE:
        starts = range(0, len(text), _COUNTED_AT_ONCE)
        return sum(count_tokens(text[start : start + _COUNTED_AT_ONCE]) for start in starts)
    extra = 0 if text.isascii() else sum(len(script.findall(text)) * tokens for script, tokens in _EXTRA_TOKENS)
    return len(_TOKEN.findall(text)) + round(extra)


def cut_passages(blocks: Iterable[Block]) -> Iterator[Passage]:
    """Yield the passages. One that joins sections has the page and the heading of the longest."""
    for parts in _join_tiny(_parts(blocks)):
        main = max(parts, key=lambda part: len(part.body))
        # A few headings with nothing under them say nothing. Many are a list, or text in a heading's style.
        if main.body or count_tokens(_text(parts)) >= TINY_TOKENS:
            yield Passage(_text(parts), main.page, " > ".join(main.path))


def _title(path: tuple[str, ...]) -> str:
    """Return the line that a passage starts with: its headings, or the inner ones if they are long."""
    while len(path) > 1 and count_tokens(" > ".join(path)) > _LONGEST_PREFIX:
        path = path[1:]
    return " > ".join(path)


def _text(parts: list[_Part]) -> str:
    lines, path = [], None
    for part in parts:
        title = _title(part.path if part.body else part.path[-1:])
        lines += [title if part.path != path else "", part.body]
        path = part.path
    return "\n\n".join(filter(None, lines))


def _pieces(text: str, room: int, gaps: tuple[re.Pattern[str], ...]) -> Iterator[str]:
    """Cut a text into pieces that fit, at the first kind of gap that is enough."""
    if not gaps:
        step = max(1, min(room, room * len(text) // count_tokens(text)))
        yield from (text[start : start + step] for start in range(0, len(text), step))
        return
    piece, used = "", 0
    cuts = itertools.chain([0], (gap.start() for gap in gaps[0].finditer(text)), [len(text)])
    for unit in (text[start:end] for start, end in itertools.pairwise(cuts)):
        size = count_tokens(unit)
        if piece and used + size > room:
            yield piece
            piece, used = "", 0
        if size > room:
            yield from _pieces(unit, room, gaps[1:])
        else:
            piece, used = piece + unit, used + size
    yield piece


def _runs_on(before: Block, block: Block) -> bool:
    """Tell whether two blocks are of one list or one table."""
    return before.kind == block.kind and (block.kind == "item" or bool(block.header))


class _Section:
    """Packs the blocks under one heading into parts."""

    def __init__(self, path: tuple[str, ...], page: int | None) -> None:
        self._path, self._page = path, page
        self._room = max(FULL_TOKENS - count_tokens(_title(path)), FULL_TOKENS // 2)
        self._held: list[Block] = []
        self._used = 0

    def add(self, block: Block) -> Iterator[_Part]:
        if block.after_break:
            yield from self._flush(len(self._held))
        room = self._room - count_tokens(_repeated(block))
        texts: Iterable[str] = [block.text]
        if count_tokens(block.text) > room:
            texts = _pieces(block.text, room, (_LINE_GAP if block.kind == "code" else SENTENCE_GAP, _WORD_GAP))
        for text in filter(None, map(str.rstrip, texts)):
            piece, size = replace(block, text=text), count_tokens(text) + 1
            if self._used + size > self._room:
                yield from self._flush(self._best_cut(piece))
            self._used += size + (0 if self._held else count_tokens(_repeated(block)))
            self._held.append(piece)

    def end(self, *, has_subsection: bool) -> Iterator[_Part]:
        if self._held:
            yield from self._flush(len(self._held))
        elif self._path and not has_subsection:
            yield _Part(self._path, "", self._page)

    def _best_cut(self, coming: Block) -> int:
        """Return how many held blocks to let go, so that a list, a table or a lead-in stays with what follows."""
        blocks, cut = [*self._held, coming], len(self._held)
        while cut and (_runs_on(blocks[cut - 1], blocks[cut]) or blocks[cut - 1].text.endswith((":", "\uff1a"))):
            cut -= 1
        fits = count_tokens(join_blocks(blocks[cut:])) <= self._room
        return cut if fits and count_tokens(join_blocks(blocks[:cut])) >= TINY_TOKENS else len(self._held)

    def _flush(self, count: int) -> Iterator[_Part]:
        gone, self._held = self._held[:count], self._held[count:]
        self._used = count_tokens(join_blocks(self._held))
        if gone:
            yield _Part(self._path, join_blocks(gone), gone[0].page)


def _repeated(block: Block) -> str:
    """Return the header that a row takes with it to a new passage."""
    return f"{block.header}\n" if block.header and count_tokens(block.header) <= _LONGEST_PREFIX else ""


def join_blocks(blocks: list[Block]) -> str:
    texts = []
    for before, block in zip([None, *blocks], blocks, strict=False):
        texts += [_repeated(block) if before is None else "\n" if _runs_on(before, block) else "\n\n", block.text]
    return "".join(texts)


def _parts(blocks: Iterable[Block]) -> Iterator[_Part]:
    above: list[Block] = []
    section = _Section((), None)
    for block in (block for block in blocks if block.text.strip()):
        if block.kind != "heading" or len(block.text) > LONGEST_HEADING:
            yield from section.add(block)
            continue
        yield from section.end(has_subsection=bool(above) and block.level > above[-1].level)
        above = [*(heading for heading in above if heading.level < block.level), block]
        section = _Section(tuple(heading.text for heading in above), block.page)
    yield from section.end(has_subsection=False)


def _join_tiny(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    """Group the parts, so that a tiny one is with a neighbour where there is room."""
    group: list[_Part] = []
    for part in parts:
        is_tiny = min(count_tokens(part.body), sum(count_tokens(one.body) for one in group)) < TINY_TOKENS
        if group and not (is_tiny and count_tokens(_text([*group, part])) <= MOST_TOKENS):
            yield group
            group = []
        group.append(part)
    if group:
        yield group
