"""A report for someone who helps with a problem."""

from collections.abc import Iterable
from typing import Self

from pydantic import Field

from ..common.diagnostics import redactor
from ..common.records import Record


class Diagnostics(Record):
    sections: dict[str, list[str]] = Field(description="Lines under their headings.")

    @property
    def text(self) -> str:
        return "\n\n".join("\n".join([f"## {title}", *lines]) for title, lines in self.sections.items())

    @classmethod
    def without_secrets(cls, sections: dict[str, list[str]], secrets: Iterable[str]) -> Self:
        redact = redactor(secrets)
        return cls(sections={title: list(map(redact, lines)) for title, lines in sections.items()})
