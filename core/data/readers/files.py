"""Opens a file, finds its encoding, and chooses its reader by its contents, then its name. Reads plain text itself."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO, TextIO

from ...common.encoding import codec_name, detect_encoding
from ...common.errors import InvalidInputError
from ...schema.data import DOCUMENT_SUFFIXES, SUFFIXES, DataFile, Dataset
from .delimited import names_columns, read_delimited
from .json_files import read_json
from .records import (
    MAX_ROW_CHARACTERS,
    MAX_UNPACKED_BYTES,
    BadFileError,
    Record,
    SourceFile,
    check_unpacked,
    lines_of,
    row_too_long,
)

_JSON_LINES = (".jsonl", ".ndjson")
_WARNING = "It is not UTF-8, and was read as Windows-1252."
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_LINES = 5000
_LONG_BLOCK = 8
_SENTENCE_ENDS = tuple(".?!\"')”»…。\uff1f\uff01")


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read_records(source: SourceFile, scratch: Path) -> Iterator[Record]:
    """Yield a file's records. `scratch` is a folder for an unpacked copy."""
    name = source.name
    try:
        yield from _read(unpacked(source.path, scratch), suffix_of(name), source)
    except BadFileError as error:
        raise InvalidInputError(f"{name} {error}") from None
    except UnicodeError as error:
        raise InvalidInputError(
            f"{name} is cut short, or is not {source.encoding} ({error}). Save it as UTF-8, or give its --encoding."
        ) from None


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def unpacked(path: Path, scratch: Path, most: int = MAX_UNPACKED_BYTES) -> Path:
    """Return the path of a gzip file's contents, in `scratch`; or any other file's own."""
    if not starts_with(path, b"\x1f\x8b"):
        return path
    packed, target = path.stat().st_size, scratch / "unpacked"
    try:
        with gzip.open(path) as source, target.open("wb") as sink:
            while chunk := source.read(1 << 20):
                sink.write(chunk)
                check_unpacked(sink.tell(), packed, most)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFileError(f"is a damaged or incomplete gzip file ({error}). Fetch it again.") from None
    return target


def _read(path: Path, suffix: str, source: SourceFile) -> Iterator[Record]:
    if not path.stat().st_size:
        return
    # These two libraries are imported late: most files, and the engine's start, do without them.
    if starts_with(path, b"PK\x03\x04"):
        from .workbook import read_workbook

        source.encoding = None
        yield from read_workbook(path, source)
    elif (parquet := starts_with(path, b"PAR1")) or starts_with(path, b"\xff" * 4) or starts_with(path, b"ARROW1"):
        from .columnar import read_columnar

        source.encoding = None
        yield from read_columnar(path, source, parquet=parquet)
    elif starts_with(path, b"\xd0\xcf\x11\xe0"):
        raise BadFileError("is an old or password-protected Office file. Save it as .xlsx without a password.")
    elif suffix in (".xlsx", ".parquet", ".arrow"):
        raise BadFileError(f"is not really a {suffix} file. Give it its true ending, or save it again.")
    else:
        with open_text(path, source) as file:
            yield from _read_text(file, suffix, source)


def open_text(path: Path, source: SourceFile, formats: str = "CSV, JSON Lines or xlsx") -> io.TextIOWrapper:
    """Open a text file with universal newlines. Invalid bytes become lone surrogates, and their row is skipped."""
    if source.encoding is None:
        with path.open("rb") as file:
            source.encoding = _unicode_encoding(file) if source.first_edition else detect_encoding(file)
        if source.encoding is None:
            raise BadFileError(
                f"is not text, nor a format that Greenroom reads. Save it as {formats}; "
                "if it is text, give its --encoding."
            )
        if not source.encoding.startswith(("utf", "ascii")):
            source.warn(f"It is not UTF-8, and was read as {source.encoding}. If letters look wrong, give --encoding.")
    elif source.encoding == "utf-8" and starts_with(path, codecs.BOM_UTF8):
        source.encoding = "utf-8-sig"
    return path.open(encoding=source.encoding, errors="surrogateescape")


def _read_text(file: TextIO, suffix: str, source: SourceFile) -> Iterator[Record]:
    start = file.read(4096).lstrip()
    file.seek(0)
    if suffix in (".json", *_JSON_LINES) or "".join(start[:200].split()).startswith(('{"', '[{"')):
        return read_json(file, suffix in _JSON_LINES, source)
    # Excel saves "Unicode text" as a .txt with tabs.
    if suffix in (".csv", ".tsv") or (suffix != ".md" and names_columns(start.partition("\n")[0])):
        return read_delimited(file, "\t" if suffix == ".tsv" else ",", source)
    # Markdown is now cut into passages when it is imported, but stored datasets still have it.
    if suffix in (".txt", ".md"):
        return _read_prose(file, source, suffix == ".md")
    readable = ", ".join((*SUFFIXES, *DOCUMENT_SUFFIXES))
    raise BadFileError(f"is not a format that Greenroom reads. Those are: {readable}, and .gz of them.")


def noted_encoding(dataset: Dataset, file: DataFile) -> str | None:
    """Return the encoding that a first-edition import noted only in a warning. Without one, it was Unicode."""
    noted = any(warning.startswith((_WARNING, f"{file.name}: {_WARNING}")) for warning in dataset.warnings)
    return "Windows-1252" if noted else None


def _unicode_encoding(file: BinaryIO) -> str:
    import chardet

    found = chardet.detect(file.read(4096), include_encodings=_UNICODE, no_match_encoding=None)["encoding"]
    return codec_name(found or "utf-8")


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


def _read_prose(file: TextIO, source: SourceFile, markdown: bool) -> Iterator[Record]:
    """Read plain text, with a row for each paragraph or for each line."""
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
