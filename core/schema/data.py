"""Imported files and what can be learned from them."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from .base import Input, Record
from .errors import InvalidInputError, did_you_mean

ROLES = ("system", "prompt", "response", "messages")


def _known_roles(columns: dict[str, str]) -> dict[str, str]:
    for role in columns:
        if role not in ROLES:
            raise InvalidInputError(f"'{role}' is not a role.{did_you_mean(role, ROLES)} Roles: {', '.join(ROLES)}.")
    return columns


ColumnMap = Annotated[dict[str, str], AfterValidator(_known_roles)]
"""Role -> column."""


class Upload(Record):
    id: str = Field(description="Good for one use, until the engine stops.")
    bytes: int


class NewDataset(Input):
    upload: str
    name: str = Field(description="The file's name; its ending gives the format.")


class Dataset(Record):
    """A file kept by the hash of its contents."""

    id: str
    name: str
    bytes: int
    columns: list[str]
    guess: dict[str, str] = Field(description="The map used when none is given; empty if the columns are ambiguous.")
    created_at: float


class InspectRequest(Input):
    map: ColumnMap = {}


class SkippedRow(Record):
    row: int = Field(description="Counts records from 1.")
    reason: str


class DataReport(Record):
    kind: str
    rows: int = Field(description="Usable rows.")
    skipped: list[SkippedRow]
    warnings: list[str]
    map: dict[str, str]
    preview: list[dict[str, Any]] = Field(description="The first usable rows, in TRL's conversational form.")
