"""Reads plain text, with a row for each paragraph or for each line."""

import itertools
from collections.abc import Iterator
from typing import TextIO

from .records import MAX_ROW_CHARACTERS, Record, SourceFile, lines_of, row_too_long

_SAMPLE_LINES = 5000
_LONG_BLOCK = 8
_SENTENCE_ENDS = tuple(".?!\"')”»…。\uff1f\uff01")


def _blocks(lines: Iterator[str]) -> Iterator[Iterator[str]]:
    return (block for blank, block in itertools.groupby(lines, key=str.isspace) if not blank)


def _is_list(blocks: list[list[str]]) -> bool:
    """Tell whether each line is a row: blank lines are too few to separate rows, and no sentence spans lines."""
    joins = [pair for block in blocks for pair in itertools.pairwise(block)]
    lines = len(joins) + len(blocks)
    if lines < 4 or (len(blocks) > 2 and lines / len(blocks) < max(_LONG_BLOCK, len(blocks) / 2)):
        return False
    indented = sum(after[0].isspace() for _, after in joins)
    running_on = sum(not line.endswith(_SENTENCE_ENDS) and not after[0].isupper() for line, after in joins)
    closed = sum(block[-1].endswith(_SENTENCE_ENDS) for block in blocks)
    return indented < len(joins) / 4 and not (running_on > len(joins) / 2 and closed > len(blocks) / 2)


def read_prose(file: TextIO, source: SourceFile, markdown: bool) -> Iterator[Record]:
    by_line = len(list(itertools.islice(_blocks(lines_of(file)), 2))) < 2
    if not (by_line or markdown or source.first_edition):
        file.seek(0)
        ends = (line[:100] + line[100:][-100:] for line in itertools.islice(lines_of(file), _SAMPLE_LINES))
        by_line = _is_list([[line.rstrip() for line in block] for block in _blocks(ends)])
    file.seek(0)
    source.warn("Each line is a row." if by_line else "Each paragraph, up to a blank line, is a row.")
    for lines in _blocks(lines_of(file)):
        if by_line:
            yield from ({"text": line.rstrip("\n")} for line in lines)
            continue
        kept, size = [], 0
        for line in lines:
            kept.append(line)
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise row_too_long()
        yield {"text": "".join(kept).rstrip("\n")}
