"""Reads JSON and JSON Lines a record at a time, telling them apart by their contents."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ...common.text import column_key
from ..column_names import KNOWN_COLUMNS, MESSAGES
from ..dialects.parts import is_message
from .records import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BadFileError,
    Record,
    SourceFile,
    Unreadable,
    float_as_written,
    lines_of,
    nests_too_deep,
    row_too_long,
)

_CHUNK = 1 << 18
# Between records, comment lines and Markdown fences count as space: JSON pasted from a chat has them.
_SPACE = re.compile(r"(\s*(//|#|```)[^\n]*(\n|$))*+\s*")
_LAST_COMMA = re.compile(r",\s*\}$")
_WRAPPER = re.compile(r'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,)*\s*"([^"]*)"\s*:\s*(?=\[\s*\{)')
_RECORDS = re.compile(r"\[\s*(\{|\Z)")
_TOO_DEEP = f"it nests more than {MAX_NESTING} levels deep"
# Not strict: a raw tab inside a string can mean only one thing.
_DECODER = json.JSONDecoder(strict=False, parse_float=float_as_written)
_FIRST_DECODER = json.JSONDecoder(strict=False)


def _record(value: Any, source: str) -> Record:
    # Counting brackets is far cheaper than walking the value, and rules most rows out.
    if isinstance(value, dict | list) and source.count("{") + source.count("[") > MAX_NESTING and nests_too_deep(value):
        return Unreadable(_TOO_DEEP, source)
    if isinstance(value, dict):
        return value
    items = value if isinstance(value, list) else ()
    if items and all(isinstance(item, dict) and {"role", "from"} & item.keys() for item in items):
        return {"messages": value}
    return {"text": value} if isinstance(value, str) else Unreadable("it is not a JSON object", source)


def _line(line: str, decoder: json.JSONDecoder = _DECODER) -> list[Record]:
    """Parse a line that holds one record, or a list of them."""
    line = line.strip().removesuffix(",")
    try:
        value = decoder.decode(line[:-8] + _LAST_COMMA.sub("}", line[-8:]))
    except RecursionError:
        return [Unreadable(_TOO_DEEP, line)]
    except ValueError as error:
        place = f"{error.msg}, at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return [Unreadable(f"it is not valid JSON ({place})", line)]
    record = _record(value, line)
    several = isinstance(record, Unreadable) and isinstance(value, list) and value and isinstance(value[0], dict)
    return [_record(item, line) for item in value] if several else [record]


def _holds_data(line: str) -> bool:
    return not line.isspace() and not line.startswith(("//", "#", "```"))


def _opens_with_too_long_a_line(file: TextIO) -> bool:
    """Measure the first line piece by piece, as a whole document is often written on one."""
    length = 0
    while length < MAX_ROW_CHARACTERS and (piece := file.readline(_CHUNK)) and not piece.endswith("\n"):
        length += len(piece)
    file.seek(0)
    return length >= MAX_ROW_CHARACTERS


def _is_json_lines(file: TextIO, named_so: bool) -> bool:
    """Tell whether the file has whole records on lines of their own, and no document around them."""
    if _opens_with_too_long_a_line(file):
        return False
    starts = (line for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), "") if _holds_data(line))
    lines = list(itertools.islice(starts, 1))
    if lines and len(lines[0]) < MAX_ROW_CHARACTERS:
        lines += itertools.islice(starts, 2)
    file.seek(0)
    if not lines:
        return True
    first = lines[0].strip()
    if len(lines) > 1 and isinstance(_line(first)[0], dict):
        return True
    if named_so and len(lines) > 1 and first.startswith('{"') and lines[1].startswith('{"'):
        return not first.endswith("[")
    # A damaged first line, as against the opening of a document that spans lines.
    opens_document = first.startswith("[") or first == "{" or first.endswith(("[", "{", ","))
    return not opens_document and len(lines) > 1 and (named_so or lines[1].startswith("{"))


class _Stream:
    """Decodes JSON values one after another, from a file that may be larger than memory."""

    def __init__(self, file: TextIO, decoder: json.JSONDecoder) -> None:
        self._file, self._decoder = file, decoder
        self.text = file.read(_CHUNK).removeprefix("\ufeff")
        self.place = 0
        self._lines_before = 0

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self.text) - self.place))
        self._lines_before += self.text.count("\n", 0, self.place)
        self.text, self.place = self.text[self.place :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Return the next character that is not white space; empty at the end."""
        # Near the end of what has been read, a comment may be only half there.
        while self._space_end() + 2 >= len(self.text) and self._read_more():
            if len(self.text) > 2 * MAX_ROW_CHARACTERS:
                raise row_too_long()
        self.place = self._space_end()
        return self.text[self.place : self.place + 1]

    def _space_end(self) -> int:
        space = _SPACE.match(self.text, self.place)
        return space.end() if space else self.place

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.place += found
        return found

    def invalid(self, problem: str, place: int | None = None) -> BadFileError:
        line = self._lines_before + self.text.count("\n", 0, self.place if place is None else place) + 1
        return BadFileError(f"is not valid JSON: {problem}, on line {line:,}. Correct it there.")

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self.text, self.place)
            except RecursionError:
                raise BadFileError(f"nests more than {MAX_NESTING} levels deep, the limit. Flatten it.") from None
            except json.JSONDecodeError as error:
                refusal = self.invalid(error.msg.removesuffix(" at"), error.pos)
                # Only an error at the very end, or in an open string, can be for want of the rest.
                if error.pos < len(self.text) - 16 and not error.msg.startswith("Unterminated"):
                    raise refusal from None
                if len(self.text) - self.place > MAX_ROW_CHARACTERS:
                    raise row_too_long() from None
                if not self._read_more():
                    raise refusal from None
            except ValueError:
                raise self.invalid("a number is too long") from None
            else:
                source, self.place = self.text[self.place : end], end
                if len(source) > MAX_ROW_CHARACTERS:
                    raise row_too_long()
                return value, source

    def next_list(self) -> str | None:
        """Return the key of the next list of records in the object that is being read."""
        while self.take(",") and self.peek() == '"':
            key = self.value()[0]
            self.take(":")
            self.peek()
            if _RECORDS.match(self.text, self.place):
                return str(key)
            self.value()
        return None

    def array(self) -> Iterator[Record]:
        self.take("[")
        while not self.take("]"):
            yield _record(*self.value())
            if not self.take(",") and self.peek() != "]":
                raise self.invalid("a ',' or ']' is missing" if self.peek() else "the file ends before its list does")


def _several_lists(names: list[str]) -> BadFileError:
    return BadFileError(f"holds several lists of rows: {', '.join(names)}. Save each as a file, and import the folder.")


def _unwrap(value: Any, source: str, origin: SourceFile) -> Iterator[Record]:
    """Yield a lone object as one record, unless it is a table by columns or a wrapper around a list of records."""
    record = _record(value, source)
    if isinstance(record, Unreadable):
        yield record
        return
    known = {key for key in record if column_key(key) in KNOWN_COLUMNS}
    lists = [key for key, item in record.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if not origin.first_edition and any(is_message(record[key][0]) for key in lists):
        # A conversation's messages are not rows.
        lists = []
    if by_rows := _transposed(record):
        yield from by_rows
    elif len(lists) > 1 and not known:
        raise _several_lists(lists)
    elif len(lists) == 1 and (not known or (known == {lists[0]} and _holds_conversations(record[lists[0]]))):
        origin.warn(f"The rows were read from its list '{lists[0]}'.")
        yield from (_record(item, "") for item in record[lists[0]])
    else:
        yield record


def _transposed(record: dict[str, Any]) -> list[Record]:
    """Return the rows of a table by columns: pandas' default, `{"prompt": {"0": …}}`, or lists of equal length."""
    columns = list(record.values())
    if columns and all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns):
        return [{name: column.get(row) for name, column in record.items()} for row in columns[0]]
    if all(isinstance(column, list) and column and len(column) == len(columns[0]) for column in columns) and any(
        isinstance(column[0], str) and column_key(name) in KNOWN_COLUMNS for name, column in record.items()
    ):
        return [dict(zip(record, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def _holds_conversations(items: list[Any]) -> bool:
    return not items[0].keys().isdisjoint(MESSAGES) and not {"reward", "trajectoryId"} & items[0].keys()


def read_json(file: TextIO, named_json_lines: bool, origin: SourceFile) -> Iterator[Record]:
    decoder = _FIRST_DECODER if origin.first_edition else _DECODER
    if _is_json_lines(file, named_json_lines):
        yield from (record for line in lines_of(file) if _holds_data(line) for record in _line(line, decoder))
        return
    stream = _Stream(file, decoder)
    # A wrapper too large to be a row is not read whole.
    wrapper = _WRAPPER.match(stream.text) if os.fstat(file.fileno()).st_size > MAX_ROW_CHARACTERS else None
    if wrapper and column_key(wrapper[1]) not in KNOWN_COLUMNS:
        stream.place = wrapper.end()
        yield from stream.array()
        if not origin.first_edition and (other := stream.next_list()):
            raise _several_lists([wrapper[1], other])
        origin.warn(f"The rows were read from its list '{wrapper[1]}'.")
        return
    first = True
    while character := stream.peek():
        if character == "[":
            yield from stream.array()
        else:
            value, source = stream.value()
            yield from _unwrap(value, source, origin) if first and not stream.peek() else [_record(value, source)]
        first = False
        stream.take(",")
