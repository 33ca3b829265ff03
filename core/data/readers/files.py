"""Which reader a file needs. Its contents decide, and its name breaks ties."""

import gzip
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TextIO

from ...schema.data import SUFFIXES
from ...schema.errors import InvalidInputError
from .delimited import names_columns, read_delimited
from .encoding import open_text
from .json_files import read_json
from .records import MAX_ROW_CHARACTERS, BadFileError, Record, Warn, check_unpacked, lines_of, row_too_long

_JSON_LINES = (".jsonl", ".ndjson")


def read_records(path: Path, name: str, scratch: Path, warn: Warn) -> Iterator[Record]:
    """`scratch` is a folder for an unpacked copy."""
    try:
        if _starts_with(path, b"\x1f\x8b"):
            path = _unpack(path, scratch / "unpacked")
        yield from _read(path, PurePath(name.lower().removesuffix(".gz")).suffix, warn)
    except BadFileError as error:
        raise InvalidInputError(f"{name} {error}") from None
    except UnicodeError as error:
        raise InvalidInputError(f"{name} is damaged or cut short ({error}). Save it again as UTF-8.") from None


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _unpack(path: Path, target: Path) -> Path:
    packed = path.stat().st_size
    try:
        with gzip.open(path) as source, target.open("wb") as sink:
            while chunk := source.read(1 << 20):
                sink.write(chunk)
                check_unpacked(sink.tell(), packed)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFileError(f"is a damaged or incomplete gzip file ({error}). Fetch it again.") from None
    return target


def _read(path: Path, suffix: str, warn: Warn) -> Iterator[Record]:
    if not path.stat().st_size:
        return
    # These two libraries are imported late: most files, and the engine's start, do without them.
    if _starts_with(path, b"PK\x03\x04"):
        from .workbook import read_workbook

        yield from read_workbook(path, warn)
    elif (parquet := _starts_with(path, b"PAR1")) or _starts_with(path, b"\xff" * 4) or _starts_with(path, b"ARROW1"):
        from .columnar import read_columnar

        yield from read_columnar(path, parquet=parquet)
    elif _starts_with(path, b"\xd0\xcf\x11\xe0"):
        raise BadFileError("is an old or password-protected Office file. Save it as .xlsx without a password.")
    elif suffix in (".xlsx", ".parquet", ".arrow"):
        raise BadFileError(f"is not really a {suffix} file. Give it its true ending, or save it again.")
    else:
        with open_text(path, warn) as file:
            yield from _read_text(file, suffix, warn)


def _read_text(file: TextIO, suffix: str, warn: Warn) -> Iterator[Record]:
    opening = file.read(4096).lstrip()
    file.seek(0)
    if suffix in (".json", *_JSON_LINES) or "".join(opening[:200].split()).startswith(('{"', '[{"')):
        return read_json(file, suffix in _JSON_LINES, warn)
    # Excel saves "Unicode text" as a .txt with tabs.
    if suffix in (".csv", ".tsv") or (suffix != ".md" and names_columns(opening.partition("\n")[0])):
        return read_delimited(file, "\t" if suffix == ".tsv" else ",", warn)
    if suffix in (".txt", ".md"):
        return _read_prose(file, warn)
    raise BadFileError(f"is not a format that Greenroom reads. Those are: {', '.join(SUFFIXES)}, and .gz of them.")


def _read_prose(file: TextIO, warn: Warn) -> Iterator[Record]:
    def paragraphs() -> Iterator[Iterator[str]]:
        file.seek(0)
        return (lines for blank, lines in itertools.groupby(lines_of(file), key=str.isspace) if not blank)

    if len(list(itertools.islice(paragraphs(), 2))) < 2:
        warn("It has no blank lines, so each line is a row.")
        yield from ({"text": line.rstrip("\n")} for lines in paragraphs() for line in lines)
        return
    warn("Each paragraph, up to a blank line, is a row.")
    for lines in paragraphs():
        kept, size = [], 0
        for line in lines:
            kept.append(line)
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise row_too_long()
        yield {"text": "".join(kept).rstrip("\n")}
