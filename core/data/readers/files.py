"""Opens a file, finds its encoding, and chooses its reader: by its contents first, then by its name."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO, TextIO

from ...common.encoding import codec_name, detect_encoding
from ...common.errors import InvalidInputError
from ...schema.data import SUFFIXES, DataFile, Dataset
from .delimited import names_columns, read_delimited
from .json_files import read_json
from .prose import read_prose
from .records import BadFileError, Record, SourceFile, check_unpacked

_JSON_LINES = (".jsonl", ".ndjson")
_WARNING = "It is not UTF-8, and was read as Windows-1252."
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read_records(source: SourceFile, scratch: Path) -> Iterator[Record]:
    """Yield a file's records. `scratch` is a folder for an unpacked copy."""
    path, name = source.path, source.name
    try:
        if _starts_with(path, b"\x1f\x8b"):
            path = _unpack(path, scratch / "unpacked")
        yield from _read(path, suffix_of(name), source)
    except BadFileError as error:
        raise InvalidInputError(f"{name} {error}") from None
    except UnicodeError as error:
        raise InvalidInputError(
            f"{name} is cut short, or is not {source.encoding} ({error}). Save it as UTF-8, or give its --encoding."
        ) from None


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


def _read(path: Path, suffix: str, source: SourceFile) -> Iterator[Record]:
    if not path.stat().st_size:
        return
    # These two libraries are imported late: most files, and the engine's start, do without them.
    if _starts_with(path, b"PK\x03\x04"):
        from .workbook import read_workbook

        source.encoding = None
        yield from read_workbook(path, source)
    elif (parquet := _starts_with(path, b"PAR1")) or _starts_with(path, b"\xff" * 4) or _starts_with(path, b"ARROW1"):
        from .columnar import read_columnar

        source.encoding = None
        yield from read_columnar(path, source, parquet=parquet)
    elif _starts_with(path, b"\xd0\xcf\x11\xe0"):
        raise BadFileError("is an old or password-protected Office file. Save it as .xlsx without a password.")
    elif suffix in (".xlsx", ".parquet", ".arrow"):
        raise BadFileError(f"is not really a {suffix} file. Give it its true ending, or save it again.")
    else:
        with _open_text(path, source) as file:
            yield from _read_text(file, suffix, source)


def _open_text(path: Path, source: SourceFile) -> TextIO:
    """Open a text file with universal newlines. Invalid bytes become lone surrogates, and their row is skipped."""
    if source.encoding is None:
        with path.open("rb") as file:
            source.encoding = _unicode_encoding(file) if source.first_edition else detect_encoding(file)
        if source.encoding is None:
            raise BadFileError(
                "is not text, nor a format that Greenroom reads. Save it as CSV, JSON Lines or xlsx; "
                "if it is text, give its --encoding."
            )
        if not source.encoding.startswith(("utf", "ascii")):
            source.warn(f"It is not UTF-8, and was read as {source.encoding}. If letters look wrong, give --encoding.")
    elif source.encoding == "utf-8" and _starts_with(path, codecs.BOM_UTF8):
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
    if suffix in (".txt", ".md"):
        return read_prose(file, source, suffix == ".md")
    raise BadFileError(f"is not a format that Greenroom reads. Those are: {', '.join(SUFFIXES)}, and .gz of them.")


def noted_encoding(dataset: Dataset, file: DataFile) -> str | None:
    """Return the encoding that a first-edition import noted only in a warning. Without one, it was Unicode."""
    noted = any(warning.startswith((_WARNING, f"{file.name}: {_WARNING}")) for warning in dataset.warnings)
    return "Windows-1252" if noted else None


def _unicode_encoding(file: BinaryIO) -> str:
    import chardet

    found = chardet.detect(file.read(4096), include_encodings=_UNICODE, no_match_encoding=None)["encoding"]
    return codec_name(found or "utf-8")
