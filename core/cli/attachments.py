"""The --attach option, and reading its files."""

from pathlib import Path
from typing import Annotated

import typer

from ..client import Attachment, Client
from . import output

AttachOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--attach",
        metavar="FILE",
        help="A text file, or a PDF, DOCX or HTML document. May be repeated.",
        readable=False,
    ),
]


def read_attachments(client: Client, files: list[Path] | None, encoding: str | None) -> list[Attachment]:
    if not files:
        return []
    with output.progress() as show:
        attachments = [client.read_attachment(file, encoding=encoding, on_progress=show) for file in files]
    output.warn(warning for attachment in attachments for warning in attachment.warnings)
    return attachments
