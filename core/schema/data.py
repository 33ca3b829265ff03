"""Imported data, and what can be learned from it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ..common.encoding import Encoding
from ..common.errors import InvalidInputError, did_you_mean
from ..common.records import Input, Record, RowId
from .names import Name

ROLES = ("system", "prompt", "response", "messages", "chosen", "rejected", "reward", "text")
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".md", ".xlsx", ".parquet", ".arrow")
"""The text formats may also end in .gz."""
EDITION = 2
"""Of the rules by which a new dataset's files become rows."""
JOIN = " + "
"""Between the columns of a role that takes several."""

Kind = Literal["chat", "preference", "prompts", "text", "scored"]
RowState = Literal["usable", "edited", "excluded", "skipped"]
Content = dict[str, Any]
"""A row in TRL's conversational form. By kind: `{messages}`, `{prompt, chosen, rejected}`, `{prompt, …}`, `{text}` or
`{messages, reward, group}`. All but `text` hold lists of messages, and may have `tools` beside them."""


def _known_roles(columns: dict[str, str]) -> dict[str, str]:
    for role in columns:
        if role not in ROLES:
            raise InvalidInputError(f"'{role}' is not a role.{did_you_mean(role, ROLES)} Roles: {', '.join(ROLES)}.")
    return columns


def _joined(columns: Any) -> Any:
    return JOIN.join(columns) if isinstance(columns, list | tuple) and all(type(c) is str for c in columns) else columns


ColumnMap = Annotated[dict[str, Annotated[str, BeforeValidator(_joined)]], AfterValidator(_known_roles)]
"""Role -> a column, a field inside one (`input.messages`), or several of those (a list, or `context + question`)."""


class Upload(Record):
    id: str = Field(description="Good for one use, until the engine stops.")
    bytes: int


class UploadedFile(Input):
    upload: str
    name: str = Field(description="Its ending is a hint to the format.")


class NewDataset(Input):
    """Either uploaded files, or a Hub dataset."""

    name: str = Field(description="A label; with no files, the Hub id, as owner/name[:CONFIG][@SPLIT].")
    files: list[UploadedFile] = []
    left_out: list[str] = Field(default=[], description="A folder's other files, to be named in the warnings.")
    encoding: Encoding | None = Field(default=None, description="Of the text files. Left out: it is detected.")


class Recoding(Input):
    encoding: Encoding


class DataFile(Record):
    name: str
    sha256: str
    bytes: int
    encoding: str | None = Field(default=None, description="What it is read as, if it is text.")
    held_out: bool = Field(default=False, description="A validation or test split, beside files to train on.")


class Dataset(Record):
    """Data kept by the hash of its contents. It never changes: an edit makes another dataset."""

    id: str
    name: str
    bytes: int
    files: list[DataFile]
    records: int
    columns: list[str]
    guess: dict[str, str] = Field(description="The map used when none is given; empty if the columns are ambiguous.")
    hint: dict[str, str] = Field(default={}, description="Where they are: a start for the user to correct.")
    fields: list[str] = Field(default=[], description="Nested fields that a map can name, as seen in the first rows.")
    first_row: list[str] = Field(
        default=[], description="Of a table, if it may be data. A map that names `column 1` and so on reads it as data."
    )
    headerless: bool = Field(default=False, description="The first row is certainly data, whatever a map calls it.")
    split_column: str | None = Field(default=None, description="The one that says which rows are held out.")
    edition: int = Field(default=1, description="Of the rules that it was imported by, and is read by for good.")
    warnings: list[str] = []
    original: str | None = Field(default=None, description="The dataset that this is an edit of.")
    changed_rows: int = 0
    created_at: float

    @property
    def encoding(self) -> str | None:
        """The first among its files that is not Unicode."""
        named = (file.encoding for file in self.files if file.encoding)
        return next((name for name in named if not name.startswith(("utf", "ascii"))), None)

    @property
    def label(self) -> str:
        """Its name, and what tells it from the same file read in another encoding."""
        return f"{self.name} ({self.encoding})" if self.encoding else self.name


class DataQuery(Input):
    map: ColumnMap = {}


class SkippedRow(Record):
    row: int = Field(description="Counts records from 1.")
    reason: str


class DataReport(Record):
    kind: Kind
    dialect: str = Field(description="What the rows were recognised as, in words.")
    rows: int = Field(description="Usable rows.")
    held_out_rows: int = Field(default=0, description="Those of them that are from a validation or test split.")
    skipped: list[SkippedRow] = Field(description="The first 10,000, with excluded rows.")
    skipped_rows: int
    warnings: list[str]
    map: dict[str, str]
    preview: list[Content] = Field(description="The first usable rows that are not held out.")


class RowsQuery(DataQuery):
    offset: RowId = 0
    limit: int = Field(default=200, ge=1, le=1000)
    search: str = Field(default="", max_length=1000, description="Plain text; case is ignored.")
    state: RowState | None = Field(default=None, description="Only such rows. Edited rows count as usable too.")


class RowSummary(Record):
    index: int = Field(description="Names the row. It differs from `row` where one record holds several rows.")
    row: int
    state: RowState
    reason: str | None = None
    held_out: bool = False
    prompt: str = Field(default="", description="The start of the last prompt or the text, on one line.")
    reply: str = Field(default="", description="The same for the last, or the chosen, reply.")
    reward: float | None = None


class RowPage(Record):
    total: int = Field(description="Rows that match, on all pages.")
    rows: list[RowSummary]


class RowQuery(DataQuery):
    index: RowId


class RowDetail(RowSummary):
    content: Content | None = Field(description="None for a skipped row.")
    source: str = Field(default="", description="The start of a skipped row's record.")


class EditRequest(DataQuery):
    replace: dict[RowId, Content] = Field(default={}, description="By index. A skipped row can be mended so.")
    exclude: list[RowId] = []
    restore: list[RowId] = Field(default=[], description="An excluded row comes back; an edited one is as imported.")


class ExportRequest(DataQuery):
    kind: Kind | None = Field(default=None, description="Left out: the data's own.")
    format: Literal["jsonl", "csv"] = "jsonl"
    max_pairs: int | None = Field(default=None, ge=1, description="For scored rows exported as preference. Unset: all.")


class Export(Record):
    id: str = Field(description="Fetch it once, from /api/exports/ID.")
    kind: Kind
    rows: int
    skipped: list[SkippedRow]
    skipped_rows: int
    warnings: list[str]


class TokenQuery(DataQuery):
    archetype: Name = Field(description="Gives the tokenizer, the template and the system prompt.")
    max_length: int | None = Field(default=None, ge=2, description="Left out: as in a run, the model's context.")


class RowTokenQuery(TokenQuery):
    index: RowId


class Lengths(Record):
    """Rows by their length in tokens."""

    model: str
    rows: int
    measured: int = Field(description="Fewer than `rows` where a seeded sample stands for them.")
    edges: list[int] = Field(description="Bin i holds lengths from edges[i] up to, but not including, edges[i + 1].")
    counts: list[int]
    median: int
    longest: int = Field(description="Of the measured rows and those with the most text.")
    max_length: int = Field(description="The one asked for, or the model's context if that is less.")
    cut: int = Field(description="Measured rows longer than that.")


class Span(Record):
    """One token; or several, where it takes them all to make a character or the cut-off part is long."""

    text: str
    use: Literal["trained", "masked", "cut"]
    tokens: int = 1


class TokenSequence(Record):
    title: str
    tokens: int
    trained: int
    cut: int
    spans: list[Span]


class TokenView(Record):
    """A row as the trainer is given it. A template that rewrites earlier turns makes several sequences of one."""

    model: str
    sequences: list[TokenSequence]
