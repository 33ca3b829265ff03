"""Batch inference: a file of prompts, each answered by several archetypes."""

from typing import Any, Literal

from pydantic import Field

from ..common.records import Input, Record, RowId
from ..common.units import plural
from .chat import Reply, Sampling
from .data import ColumnMap, SkippedRow


class NewBatch(Sampling):
    dataset: str
    map: ColumnMap = {}
    targets: list[str] = Field(min_length=1, max_length=1000)


class BatchTarget(Record):
    target: str = Field(description="NAME@VERSION. A bare name is pinned to the version that was live at the start.")
    fingerprint: str = Field(description="A hash of the weights, base, template and system prompt to use.")
    fallback: str | None = None
    sampling: Sampling | None = Field(default=None, description="Set if its defaults differ from the batch's.")


class Batch(Record):
    """A batch job. It has one item for each pair of a row and a target."""

    id: int
    dataset: str
    dataset_name: str
    map: dict[str, str]
    targets: list[BatchTarget]
    sampling: Sampling = Field(description="With the first target's defaults filled in, as they were at the start.")
    rows: int = 0
    columns: list[str] = Field(default=[], description="The keys of its items' `source`.")
    skipped: list[SkippedRow] = Field(default=[], description="The first 100 rows that hold no prompt.")
    skipped_rows: int = 0
    warnings: list[str] = []
    created_at: float
    status: Literal["running", "stopped", "completed"] = Field(
        default="stopped", description="Completed: every item has a reply or an error."
    )
    total: int = Field(default=0, description="The number of items.")
    answered: int = 0
    failed: int = 0
    cut_off: int = Field(default=0, description="The number of replies that were cut off at the length limit.")
    problems: list[str] = Field(default=[], description="Why the last run left a target's items unanswered.")

    @property
    def names(self) -> str:
        """Return its targets as text, each with the sampling options in which it differs."""

        def named(pinned: BatchTarget) -> str:
            differing = ((key, value) for key, value in pinned.sampling or () if value != getattr(self.sampling, key))
            own = [f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}" for key, value in differing]
            return f"{pinned.target} ({', '.join(own)})" if own else pinned.target

        return ", ".join(map(named, self.targets))

    @property
    def tally(self) -> str:
        cut = f", {self.cut_off:,} cut off at the length limit" if self.cut_off else ""
        return f"{self.answered:,} of {plural(self.total, 'item')} answered, {self.failed:,} failed{cut}"


class BatchItem(Record):
    index: int = Field(description="Its position in request order: by row, then by target.")
    row: int = Field(description="The record's number in the file, from 1.")
    target: str
    prompt: list[dict[str, Any]] = Field(description="The prompt, as messages.")
    tools: list[dict[str, Any]] | None = Field(default=None, description="The tools that the row offers.")
    held_out: bool = Field(default=False, description="Whether the row is from a validation or test split.")
    source: dict[str, Any] = Field(description="The row's other columns.")
    reply: Reply | None = Field(description="None until it is answered.")


class BatchItemsQuery(Input):
    offset: RowId = 0
    limit: int = Field(default=200, ge=1, le=1000)
    failed: bool = Field(default=False, description="Only the items that failed.")


class BatchExportRequest(Input):
    format: Literal["jsonl", "csv"] = "jsonl"
