"""Audits: what is wrong with a dataset's labels and rows."""

from typing import Literal

from pydantic import Field

from ..common.records import Record
from .data import DataQuery
from .names import Name

AuditKind = Literal["label_spelling", "conflict", "doubtful_label", "near_duplicate"]


class AuditRequest(DataQuery):
    archetype: Name | None = Field(default=None, description="Its base reads the rows, to find doubtful labels.")


class AuditFinding(Record):
    row: int = Field(description="The record's number, from 1.")
    index: int = Field(description="The row's id, for an edit.")
    kind: AuditKind
    detail: str
    suggestion: str | None = Field(description="The label that it should have. With none, the remedy is to exclude it.")
    text: str = ""
    label: str | None = None


class LabelCount(Record):
    label: str
    n: int


class Audit(Record):
    dataset: str
    rows: int
    labels: list[LabelCount] = Field(description="The most frequent first. Empty unless the replies are labels.")
    findings: list[AuditFinding] = Field(description="By kind; doubtful labels with the most doubtful first.")
    warnings: list[str] = []
