"""Chooses each document's reader, and writes the passages of them all to one file."""

import contextlib
import zipfile
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...schema.data import DOCUMENT_SUFFIXES, HTML_SUFFIXES, MARKDOWN_SUFFIXES, MAX_DOCUMENT_BYTES, oversized
from ..export import json_line
from ..readers.files import open_text, starts_with, suffix_of, unpacked
from ..readers.records import BadFileError, SourceFile
from .blocks import Block
from .passages import cut_passages

_CAUSES_SHOWN = 5


def is_document(file: SourceFile) -> bool:
    """Tell whether a file can only be a document, by its name or its contents. Plain text may also be a list."""
    if suffix_of(file.name) in DOCUMENT_SUFFIXES or starts_with(file.path, b"%PDF-"):
        return True
    with (
        contextlib.suppress(zipfile.BadZipFile, RuntimeError, ValueError, OSError),
        zipfile.ZipFile(file.path) as archive,
    ):
        return "word/document.xml" in archive.namelist()
    return False


def write_passages(
    files: Sequence[SourceFile], refused: Mapping[str, str], target: Path, task: OperationContext
) -> list[str]:
    """Write the documents' passages as JSON Lines, and return a line for each that was not read, or not wholly.

    `refused` has the causes, by name, for those that the client did not send.
    """
    if not files and not refused:
        raise InvalidInputError("There is no document to read. Upload at least one.")
    failures = [f"{name} {cause}" for name, cause in refused.items()]
    with target.open("wb") as sink:
        for done, file in enumerate(files):
            task.report(f"Reading {file.name}", done, len(files))
            start = sink.tell()
            try:
                for text, page, heading in cut_passages(read_blocks(file, target.parent, task)):
                    task.check()
                    sink.write(json_line({"text": text, "file": file.name, "page": page, "heading": heading}))
                if sink.tell() == start:
                    raise BadFileError("has no text to learn from. Check that it is the file you meant.")
            except (BadFileError, UnicodeError) as error:
                failures.append(f"{file.name} {error if isinstance(error, BadFileError) else undecoded(file)}")
                file.remarks.clear()
                sink.truncate(sink.seek(start))
        if sink.tell():
            return [*failures, *(f"{file.name}: {remark}" for file in files for remark in file.remarks)]
    if len(failures) == 1:
        raise InvalidInputError(failures[0])
    raise InvalidInputError(
        " ".join([f"None of the {len(failures):,} documents can be read.", *failures[:_CAUSES_SHOWN]])
    )


def undecoded(file: SourceFile) -> str:
    return f"is cut short, or is not {file.encoding}. Save it as UTF-8, or give its --encoding."


def read_blocks(file: SourceFile, scratch: Path, task: OperationContext) -> Generator[Block, None, None]:
    # The readers are imported late: most imports, and the engine's start, do without their libraries.
    path, suffix = unpacked(file.path, scratch, MAX_DOCUMENT_BYTES), suffix_of(file.name)
    if cause := oversized(file.name, path.stat().st_size):
        raise BadFileError(cause)
    if not path.stat().st_size:
        return
    if starts_with(path, b"\xd0\xcf\x11\xe0"):
        raise BadFileError("is an encrypted or old Office file. Save it as .docx, without a password.")
    if starts_with(path, b"%PDF-") or (suffix == ".pdf" and not starts_with(path, b"PK\x03\x04")):
        from .pdf import read_pdf

        yield from read_pdf(path, file, scratch, task)
    elif starts_with(path, b"PK\x03\x04") or suffix == ".docx":
        from .docx import read_docx

        yield from read_docx(path)
    elif suffix in (*HTML_SUFFIXES, *MARKDOWN_SUFFIXES, ".txt", ""):
        from .html import read_html
        from .text import read_markdown, read_plain

        with open_text(path, file, "UTF-8 text") as text:
            text.reconfigure(errors="strict")
            if suffix in HTML_SUFFIXES:
                yield from read_html(text.read())
            else:
                yield from read_markdown(text) if suffix in MARKDOWN_SUFFIXES else read_plain(text)
    else:
        raise BadFileError("is not a document that Greenroom reads. Save it as PDF, DOCX, HTML, Markdown or .txt.")
