"""Reads Markdown, with markdown-it, and plain text."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ..readers.records import MAX_NESTING, BadFileError, lines_of
from .blocks import Block, clean, could_be_heading, one_line
from .html import read_fragment

_CHUNK_LINES = 500
_CHUNK_CHARACTERS = 20_000
_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(?:#.*\n|\n)*[\w\"'-]+[ \t]*[:=](?s:.*?)\n(?:\1|\.\.\.)[ \t]*\n")
_DEFINITION = re.compile(r" {0,3}\[[^]^][^]]*\]:")
_HEADING_ID = re.compile(r"\s*\{:? *#[\w-]+[^{}]*\}$")
_INLINE_TAG = re.compile(
    r"<!--|</?(a|abbr|b|br|code|del|div|em|font|i|img|ins|kbd|li|mark|ol|p|s|small|span|strong|su[bp]|u|ul)[\s/>]", re.I
)
_UNDERLINE = re.compile(r"\s*([=~-])\1{2,}\s*")
_HASHES = re.compile(r"(#{1,6}) +(\S.*)")
_WRAPPED = 50


def _drop_markup(tokens: Iterable[Token]) -> None:
    """Drop struck-out text, and keep as text what only looks like a tag, as in `List<String>`."""
    for token in tokens:
        for child in token.children or ():
            if child.type == "html_inline" and not _INLINE_TAG.match(child.content):
                child.type = "text"
            elif child.type == "s_open":
                child.attrSet("hidden", "")


def read_markdown(file: TextIO) -> Iterator[Block]:
    """Yield the blocks of Markdown. It is parsed a part at a time, since its tokens take far more room than it does."""
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
    # The targets are dropped anyway, and a link that is refused would stay in the text with its own.
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    links: dict[str, Any] = {}
    for line in filter(_DEFINITION.match, lines_of(file)):
        parser.parse(line, links)
    file.seek(0)
    front = _FRONT_MATTER.match(file.read(_CHUNK_CHARACTERS).removeprefix("\ufeff"))
    file.seek(0)
    # A footnote of one word would be taken for a link's target.
    lines = (f"\\{line}" if line.startswith("[^") else line for line in map(clean, lines_of(file)))
    rest = itertools.islice(lines, front[0].count("\n") if front else 0, None)
    held: list[str] = []
    while True:
        more = list(itertools.islice(rest, max(_CHUNK_LINES, len(held))))
        held += more
        tokens = parser.parse("".join(held), links)
        if any(token.level >= MAX_NESTING - 1 for token in tokens):
            # The parser has passed over the rest.
            raise BadFileError("has lists or quotations that are nested too deeply. Flatten them.")
        if more:
            # The last block may go on in lines that have not been read.
            starts = [(place, token.map[0]) for place, token in enumerate(tokens) if token.map and not token.level]
            place, line_number = starts[-1] if starts else (0, len(held))
            tokens, held = tokens[:place], held[line_number:]
        _drop_markup(tokens)
        for block in read_fragment(parser.renderer.render(tokens, parser.options, links)):
            is_heading = block.kind == "heading"
            yield Block("heading", _HEADING_ID.sub("", block.text), level=block.level) if is_heading else block
        if not more:
            return


def _paragraphs(file: TextIO) -> Iterator[list[str]]:
    """Yield the lines between blank ones, in several lists if there are very many."""
    held: list[str] = []
    size = 0
    for line in (clean(line).rstrip() for line in itertools.chain(lines_of(file), [""])):
        if held and (not line or size > _CHUNK_CHARACTERS):
            yield held
            held, size = [], 0
        if line:
            held.append(line)
            size += len(line)


def _unwrapped(lines: list[str]) -> str:
    """Join the lines that were broken within a sentence."""
    texts = lines[:1]
    for before, line in itertools.pairwise(lines):
        runs_on = len(before) >= _WRAPPED and line[0].islower() and not before.endswith((".", "!", "?"))
        texts += [" " if runs_on else "\n", line]
    return "".join(texts)


def read_plain(file: TextIO) -> Iterator[Block]:
    """Yield the blocks of plain text. A line that is underlined, or stands alone after `#`, is a heading."""
    for lines in _paragraphs(file):
        if _UNDERLINE.fullmatch(lines[0]):
            lines = lines[1:]
        if len(lines) > 1 and (rule := _UNDERLINE.fullmatch(lines[1])) and could_be_heading(lines[0]):
            yield Block("heading", one_line(lines[0]), level="=-~".index(rule[1]) + 1)
            lines = lines[2:]
        elif len(lines) == 1 and (marked := _HASHES.fullmatch(lines[0])):
            yield Block("heading", one_line(marked[2]), level=len(marked[1]))
            continue
        yield Block("paragraph", _unwrapped(lines))
