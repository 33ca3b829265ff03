"""Dataset generation: a teacher answers prompts, or writes rows from documents or from a description."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from ..common.errors import InvalidInputError
from ..common.records import Input, Record, RowId
from ..common.units import plural
from .budget import BudgetKeys, Spent, dollars
from .data import ColumnMap

SAMPLE_ROWS = 5
MOST_ROWS = 200_000
Start = Literal["prompts", "documents", "description", "batch"]
DropCause = Literal[
    "cut", "malformed", "refused", "unsupported", "other_label", "near_duplicate", "in_suite", "surplus"
]
DROP_CAUSES: dict[DropCause, str] = {
    "cut": "cut off at the length limit",
    "malformed": "malformed",
    "refused": "refused by the teacher",
    "unsupported": "not supported by the passage",
    "other_label": "given another label on a second reading",
    "near_duplicate": "nearly the same as another",
    "in_suite": "already in a suite",
    "surplus": "more than was asked for",
}
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=120)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=20_000)]


class NewGenerationJob(BudgetKeys):
    """What to generate. Give one of `prompts`, `documents`, `description` and `batch`."""

    teacher: str = Field(default="", description="NAME or NAME@VERSION. A batch with one target needs none.")
    prompts: str | None = Field(default=None, description="The id of a dataset whose prompts the teacher answers.")
    map: ColumnMap = {}
    documents: str | None = Field(default=None, description="The id of a dataset of passages.")
    description: Text = Field(default="", description="What the specialist is for.")
    batch: RowId | None = Field(default=None, description="A batch, whose replies are taken as they are.")
    labels: list[Label] = Field(default=[], max_length=200, description="Every reply is one of these.")
    json_schema: dict[str, Any] | None = Field(default=None, description="Every reply is JSON that fits this.")
    examples: list[Text] = Field(default=[], max_length=100, description="For a description: 'TEXT' or 'LABEL: TEXT'.")
    instructions: Text = Field(default="", description="For the teacher alone. They are not part of the rows.")
    passage_in_prompt: bool = Field(default=False, description="For documents: put the passage before its question.")
    rows: int | None = Field(
        default=None, ge=1, le=MOST_ROWS, description="Default: all that the source gives, or 200 for a description."
    )
    max_tokens: int | None = Field(default=None, ge=1, description="The limit for each of the teacher's replies.")
    seed: int = Field(default=0, ge=0, lt=2**32)
    name: str = Field(default="", max_length=200, description="The dataset's name. Default: made of its source's.")

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        folded = [label.casefold() for label in labels]
        if twice := next((label for label in labels if folded.count(label.casefold()) > 1), None):
            raise InvalidInputError(f"The label {twice!r} is given twice. Give each once.")
        if len(labels) == 1:
            raise InvalidInputError(f"{labels[0]!r} is the only label. Give two or more, with commas between them.")
        return labels

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(map(bool, (self.prompts, self.documents, self.description, self.batch is not None))) != 1:
            raise InvalidInputError("Give one thing to start from: prompts, documents, a description or a batch.")
        if not self.teacher and self.start != "batch":
            raise InvalidInputError("Name the archetype that is to be the teacher.")
        if self.labels and self.json_schema is not None:
            raise InvalidInputError("A reply is either a label or JSON. Give labels or a schema, not both.")
        for key, starts in _ONLY_FOR.items():
            if getattr(self, key) and self.start not in starts:
                raise InvalidInputError(f"{key} has no use when the start is {self.start}. Leave it out.")
        if self.description and self.rows and self.rows < len(self.labels):
            raise InvalidInputError(f"{plural(self.rows, 'row')} cannot cover {len(self.labels)} labels. Ask for more.")
        return self

    @property
    def start(self) -> Start:
        if self.batch is not None:
            return "batch"
        return "prompts" if self.prompts else "documents" if self.documents else "description"


_ONLY_FOR: dict[str, tuple[Start, ...]] = {
    "map": ("prompts",),
    "labels": ("prompts", "description", "batch"),
    "json_schema": ("prompts", "description", "batch"),
    "examples": ("description",),
    "instructions": ("prompts", "documents", "description"),
    "passage_in_prompt": ("documents",),
}


class GenerationJob(Record):
    id: int
    start: Start
    request: NewGenerationJob = Field(description="The request, with the teacher's version pinned.")
    name: str = Field(description="The name of the dataset that it makes.")
    fingerprint: str = Field(description="A hash of the teacher's weights, base, template and system prompt.")
    hosts: list[str] = Field(default=[], description="The other machines that its text may be sent to.")
    created_at: float
    status: Literal["running", "stopped", "completed"] = "stopped"
    items: int = Field(default=0, description="The prompts or passages that it starts from.")
    items_done: int = 0
    rows: int = Field(default=0, description="The rows that have passed the checks so far.")
    dropped: dict[DropCause, int] = {}
    spent: Spent = Field(default_factory=Spent)
    topics: dict[str, list[str]] = Field(default={}, description="For a description: each label's topics.")
    dataset: str | None = Field(default=None, description="The dataset's id, once it is completed.")
    warnings: list[str] = []
    problem: str | None = Field(default=None, description="Why it last stopped, unless it was cancelled or sampled.")

    @property
    def done(self) -> int:
        """Return its progress towards `total`."""
        return min(self.rows, self.request.rows) if self.request.rows else self.items_done

    @property
    def total(self) -> int:
        return self.request.rows or self.items

    @property
    def tally(self) -> str:
        """Return the rows that were kept, those dropped for each cause, and the cost, as text."""
        causes = ", ".join(f"{count:,} {DROP_CAUSES[cause]}" for cause, count in self.dropped.items())
        dropped = f", {sum(self.dropped.values()):,} dropped ({causes})" if causes else ""
        cost = f", {dollars(self.spent.cost)}" if self.spent.cost else ""
        return f"{plural(self.rows, 'row')} kept{dropped}, {plural(self.spent.tokens, 'token')}{cost}"


class GeneratedRow(Record):
    prompt: list[dict[str, Any]] = Field(default=[], description="The messages before the reply.")
    question: str = Field(default="", description="What the user asks, without any passage.")
    reply: str = ""
    tool_calls: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] | None = None
    dropped: DropCause | None = None
    error: str | None = Field(default=None, description="Why the teacher refused it.")
    model: str | None = Field(default=None, description="The model that wrote the reply.")
    confidence: float | None = Field(default=None, description="A label's probability, or a reply's for each token.")
    row: int | None = Field(default=None, description="The prompt's record in its file, from 1.")
    held_out: bool = Field(default=False, description="Whether that record is from a validation or test split.")
    file: str | None = None
    page: int | None = None
    heading: str | None = None
    passage: str | None = None
    topic: str | None = None
    style: str | None = None


class GeneratedRowsQuery(Input):
    offset: RowId = 0
    limit: int = Field(default=200, ge=1, le=1000)
    dropped: bool = Field(default=False, description="The rows that were dropped, in place of those that were kept.")


class GenerationRunRequest(Input):
    sample: bool = Field(default=False, description="Stop after five rows. They count towards the whole job.")
    caps: BudgetKeys | None = Field(default=None, description="New caps. Keys that are left out stay as they are.")


class TeacherQuery(Input):
    teacher: str


class TeacherHosts(Record):
    hosts: list[str] = Field(description="The other machines that the teacher's backends are on.")


def split_labels(text: str) -> list[str]:
    """Split typed labels at line ends, so that one may hold a comma; or else at commas, or at semicolons."""
    separator = next((mark for mark in "\n,;" if mark in text.strip()), ",")
    return [label.strip() for label in text.split(separator) if label.strip()]


def leaving_notice(hosts: list[str]) -> str:
    """Return the sentence that tells a user that text goes to other machines. Empty if it does not."""
    return f"Your text will leave this machine: the teacher may be asked at {' and '.join(hosts)}." if hosts else ""
