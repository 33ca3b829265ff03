"""Files attached to a chat message. They are quoted in its text, so whatever stores or exports a message has them."""

import re
from collections.abc import Iterable

from pydantic import Field

from ..common.encoding import Encoding
from ..common.records import Record
from ..common.units import plural
from .data import UploadedFile

MAX_ATTACHED_CHARACTERS = 1_000_000
_LABEL = "Attached file: "
_OPENING = re.compile(f"{_LABEL}(.+)\n(`{{3,}})\n")


class AttachmentRequest(UploadedFile):
    encoding: Encoding | None = Field(default=None, description="Of a text file. By default it is detected.")


class Attachment(Record):
    """The text of a file, to send with a message."""

    name: str
    text: str
    warnings: list[str] = Field(default=[], description="What could not be read, or was guessed.")

    @property
    def extent(self) -> str:
        return plural(len(self.text), "character")


def with_attachments(typed: str, attachments: Iterable[Attachment]) -> str:
    """Return a message that quotes each file, and then has the typed text: a question is best asked last."""
    parts = []
    for attachment in attachments:
        # Longer than any in the file, which therefore cannot end its own quotation.
        fence = "`" + max(re.findall("`{3,}", attachment.text), key=len, default="``")
        parts.append(f"{_LABEL}{' '.join(attachment.name.split()) or 'unnamed'}\n{fence}\n{attachment.text}\n{fence}")
    return "\n\n".join(filter(None, [*parts, typed]))


def split_attachments(message: str) -> tuple[str, list[Attachment]]:
    """Return a message's typed text and its attachments, undoing `with_attachments`."""
    attachments, start = [], 0
    while opening := _OPENING.match(message, start):
        closing = re.compile(f"\n{opening[2]}(?:\n\n|\\Z)").search(message, opening.end())
        if closing is None:
            break
        attachments.append(Attachment(name=opening[1], text=message[opening.end() : closing.start()]))
        start = closing.end()
    return message[start:], attachments
