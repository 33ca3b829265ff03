"""Error analysis: what a version gets wrong on a suite, and the training rows nearest to an error."""

from pydantic import Field

from ..common.records import Input, Record
from .data import RowSummary
from .evaluation import SuiteName
from .names import VersionName


class ErrorsRequest(Input):
    version: VersionName | None = Field(default=None, description="Default: the live version.")
    suite: SuiteName | None = Field(default=None, description="Default: held-out, else the archetype's first.")
    run: bool = Field(default=True, description="Off: use stored results only, so that no model is loaded.")


class ScoredItem(Record):
    item: int = Field(description="The row of the suite's file, from 1, or the number of the episode.")
    prompt: str
    expected: str | None
    got: str
    score: float | None = Field(description="None means unscored.")
    confidence: float | None = None
    note: str = Field(default="", description="What a judge said, which fields are wrong, or why it is unscored.")


class LabelScore(Record):
    label: str
    n: int = Field(description="The items that have this label.")
    precision: float | None = Field(description="None if the model never gave it.")
    recall: float


class Confusion(Record):
    expected: str
    got: str
    count: int


class FieldScore(Record):
    field: str
    n: int
    accuracy: float


class ErrorReport(Record):
    archetype: str
    version: str
    suite: str
    metric: str
    n: int = Field(description="The scored items.")
    score: float
    wrong: list[ScoredItem] = Field(description="Worst first. By loss, which has no right or wrong, the worst twenty.")
    others: list[ScoredItem] = Field(description="The remaining items.")
    labels: list[LabelScore] = []
    confusions: list[Confusion] = Field(default=[], description="Mistakes only, the most frequent first.")
    fields: list[FieldScore] = []
    valid: float | None = Field(default=None, description="For JSON: the share of replies that are JSON.")
    warnings: list[str] = []


class SimilarRequest(Input):
    text: str = Field(max_length=100_000)
    version: VersionName | None = Field(default=None, description="Default: the live version.")
    count: int = Field(default=10, ge=1, le=200)


class SimilarRow(RowSummary):
    similarity: float = Field(description="From 0 to 1, by the characters that the texts share.")


class SimilarRows(Record):
    dataset: str = Field(description="The version's training data, or the latest edit of it.")
    dataset_name: str
    map: dict[str, str]
    rows: list[SimilarRow] = Field(description="`held_out` marks those that the version was scored on.")
