"""Reads a file whole, to attach it to a chat message: a document's text, or any other text file as it is."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...schema.attachments import MAX_ATTACHED_CHARACTERS, Attachment, AttachmentRequest
from ...schema.data import MARKDOWN_SUFFIXES, MAX_TEXT_DOCUMENT_BYTES
from ...store.files import Staging
from ..readers.files import open_text, suffix_of, unpacked
from ..readers.records import BadFileError, SourceFile
from .blocks import Block
from .passages import join_blocks
from .reading import is_document, read_blocks, undecoded

_DEEPEST_HEADING = 6


def read_attachment(staging: Staging, request: AttachmentRequest, task: OperationContext) -> Attachment:
    with staging.take_transfer(request.upload) as path, staging.folder() as scratch:
        file = SourceFile(request.name, path, request.encoding)
        try:
            text = _text_of(file, scratch, task)
        except (BadFileError, UnicodeError) as error:
            cause = error if isinstance(error, BadFileError) else undecoded(file)
            raise InvalidInputError(f"{file.name} {cause}") from None
    if len(text) > MAX_ATTACHED_CHARACTERS:
        limit = f"{MAX_ATTACHED_CHARACTERS:,} characters, the limit for an attachment"
        raise InvalidInputError(f"{file.name} has over {limit}. Attach a part of it.")
    if not text.strip():
        raise InvalidInputError(f"{file.name} has no text. Check that it is the file you meant.")
    return Attachment(name=file.name, text=text, warnings=[f"{file.name}: {remark}" for remark in file.remarks])


def _text_of(file: SourceFile, scratch: Path, task: OperationContext) -> str:
    """Return a file's text, or enough of it to show that it is too long."""
    # Models read Markdown as it is, and extracting its text would lose its links and front matter.
    if is_document(file) and suffix_of(file.name) not in MARKDOWN_SUFFIXES:
        return join_blocks(list(_first_blocks(file, scratch, task)))
    path = unpacked(file.path, scratch, MAX_TEXT_DOCUMENT_BYTES)
    with open_text(path, file, "PDF, DOCX or UTF-8 text") as text:
        text.reconfigure(errors="strict")
        return text.read(MAX_ATTACHED_CHARACTERS + 1)


def _first_blocks(file: SourceFile, scratch: Path, task: OperationContext) -> Iterator[Block]:
    room = MAX_ATTACHED_CHARACTERS
    with contextlib.closing(read_blocks(file, scratch, task)) as blocks:
        for block in (block for block in blocks if block.text.strip()):
            task.check()
            marks = "#" * min(max(round(block.level), 1), _DEEPEST_HEADING)
            yield replace(block, text=f"{marks} {block.text}") if block.kind == "heading" else block
            if (room := room - len(block.text)) < 0:
                return
