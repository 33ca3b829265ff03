"""Datasets: imports, column maps, rows, edits, exports and token views."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..common.encoding import Encoding
from ..common.errors import InvalidInputError, did_you_mean
from ..common.records import Input, Record, RowId
from ..common.units import MB, format_bytes, plural
from .names import Name

ROLES = ("system", "prompt", "response", "messages", "chosen", "rejected", "reward", "text")
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".xlsx", ".parquet", ".arrow")
"""The text formats may also end in .gz."""
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
MARKDOWN_SUFFIXES = (".md", ".markdown")
DOCUMENT_SUFFIXES = (".pdf", ".docx", *HTML_SUFFIXES, *MARKDOWN_SUFFIXES)
"""These are always cut into passages. A .txt file is only among documents."""
MAX_DOCUMENT_BYTES = 512 * MB
MAX_TEXT_DOCUMENT_BYTES = 32 * MB
PASSAGES_FILE = "passages.jsonl"
PASSAGE_COLUMNS = ["text", "file", "page", "heading"]
EDITION = 2
"""The version of the rules by which a new dataset's files become rows."""
MODEL_WRITTEN = "model_written"
"""The key and the column that mark a generated row: an object with its `teacher`, and where the row came from."""
JOIN = " + "
"""The separator between the columns of a role that takes several."""

Kind = Literal["chat", "preference", "prompts", "text", "scored"]
RowState = Literal["usable", "edited", "excluded", "skipped"]
Content = dict[str, Any]
"""A row in TRL's conversational form. By kind: `{messages}`, `{prompt, chosen, rejected}`, `{prompt, …}`, `{text}` or
`{messages, reward, group}`. All but `text` hold lists of messages, and may have `tools` beside them."""


def oversized(name: str, size: int) -> str | None:
    """Return why a document is too large, in words that follow its name. PDF and DOCX files hold pictures too."""
    limit = (
        MAX_DOCUMENT_BYTES if name.lower().removesuffix(".gz").endswith((".pdf", ".docx")) else MAX_TEXT_DOCUMENT_BYTES
    )
    return f"is over {format_bytes(limit)}, the limit for such a document. Split it." if size > limit else None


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
    name: str = Field(description="The file's name. Its extension is a hint to the format.")


class NewDataset(Input):
    """A dataset to import: either uploaded files, or a Hub dataset."""

    name: str = Field(description="A label; with no files, the Hub id, as owner/name[:CONFIG][@SPLIT].")
    files: list[UploadedFile] = []
    left_out: list[str] = Field(default=[], description="A folder's other files, to be named in the warnings.")
    encoding: Encoding | None = Field(default=None, description="The text files' encoding. Default: detected.")
    documents: bool = Field(default=False, description="Cut every file into passages, plain text too.")
    refused: dict[str, str] = Field(default={}, description="Documents that were not sent: why not, by name.")


class Recoding(Input):
    encoding: Encoding


class DataFile(Record):
    name: str
    sha256: str
    bytes: int
    encoding: str | None = Field(default=None, description="The encoding that it is read in, if it is text.")
    held_out: bool = Field(default=False, description="Whether it is a validation or test split.")


class Dataset(Record):
    """An imported dataset, identified by the hash of its contents. It is immutable: an edit makes another."""

    id: str
    name: str
    bytes: int
    files: list[DataFile]
    records: int
    columns: list[str]
    guess: dict[str, str] = Field(description="The map used when none is given; empty if the columns are ambiguous.")
    hint: dict[str, str] = Field(default={}, description="If they are ambiguous: a map for the user to confirm.")
    fields: list[str] = Field(default=[], description="Nested fields that a map can name, as seen in the first rows.")
    first_row: list[str] = Field(
        default=[], description="A table's first row, if it may be data. Mapping `column 1` and so on reads it so."
    )
    headerless: bool = Field(default=False, description="The first row is certainly data, whatever a map calls it.")
    split_column: str | None = Field(default=None, description="The column that marks rows as held out.")
    edition: int = Field(default=1, description="The version of the import rules, by which it is always read.")
    warnings: list[str] = []
    original: str | None = Field(default=None, description="The dataset that this is an edit of.")
    changed_rows: int = 0
    sources: list[str] = Field(default=[], description="The imported datasets that were merged into this one.")
    created_at: float

    @property
    def encoding(self) -> str | None:
        """Return the first of its files' encodings that is not Unicode."""
        named = (file.encoding for file in self.files if file.encoding)
        return next((name for name in named if not name.startswith(("utf", "ascii"))), None)

    @property
    def is_passages(self) -> bool:
        """Tell whether its rows were cut from documents."""
        return self.columns == PASSAGE_COLUMNS and [file.name for file in self.files] == [PASSAGES_FILE]

    @property
    def roots(self) -> set[str]:
        """Return its own id, and those of the datasets that it was edited or merged from."""
        return {self.original or self.id, *self.sources}

    @property
    def label(self) -> str:
        """Return its name, with the encoding that tells it from another import of the same file."""
        return f"{self.name} ({self.encoding})" if self.encoding else self.name


class DataQuery(Input):
    map: ColumnMap = {}


class SkippedRow(Record):
    row: int = Field(description="The record's number, from 1.")
    reason: str

    def describe(self) -> str:
        return f"Row {self.row} was skipped because {self.reason}."


def describe_skipped(skipped: list[SkippedRow], total: int) -> list[str]:
    """Describe some of `total` skipped rows, a line for each, and count the others."""
    rest = total - len(skipped)
    return [*(skip.describe() for skip in skipped), *[f"{plural(rest, 'more row')} skipped."] * bool(rest)]


class DataReport(Record):
    kind: Kind
    dialect: str = Field(description="What the rows were recognised as, in words.")
    rows: int = Field(description="Usable rows.")
    held_out_rows: int = Field(default=0, description="Usable rows that are from a validation or test split.")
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
    index: int = Field(description="The row's id. It differs from `row` where one record holds several rows.")
    row: int
    state: RowState
    reason: str | None = None
    held_out: bool = False
    prompt: str = Field(default="", description="The start of the last prompt or the text, on one line.")
    reply: str = Field(default="", description="The start of the last reply, or of the chosen one.")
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
    replace: dict[RowId, Content] = Field(default={}, description="New contents by index, also for skipped rows.")
    relabel: dict[RowId, str] = Field(default={}, description="New last replies, such as labels, by index.")
    rename: dict[str, str] = Field(default={}, description="A new label for all the rows that have an old one.")
    exclude: list[RowId] = []
    restore: list[RowId] = Field(default=[], description="An excluded row comes back; an edited one is as imported.")


class MergeRequest(DataQuery):
    others: list[str] = Field(default=[], max_length=100, description="Datasets' ids. Later rows replace earlier ones.")
    rows: list[Content] = Field(default=[], description="Rows to add after them.")
    name: str = Field(default="", max_length=200, description="Default: made of the datasets' names.")

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if not self.others and not self.rows:
            raise InvalidInputError("There is nothing to add. Give another dataset, or rows.")
        return self


class ExportRequest(DataQuery):
    kind: Kind | None = Field(default=None, description="Default: the dataset's own kind.")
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
    max_length: int | None = Field(default=None, ge=2, description="Default: the model's context, as in a run.")


class RowTokenQuery(TokenQuery):
    index: RowId


class Lengths(Record):
    """A histogram of row lengths, in tokens."""

    model: str
    rows: int
    measured: int = Field(description="The number of rows measured: a seeded sample of a large dataset.")
    edges: list[int] = Field(description="Bin i holds lengths from edges[i] up to, but not including, edges[i + 1].")
    counts: list[int]
    median: int
    longest: int = Field(description="The longest among the measured rows and the rows with the most text.")
    max_length: int = Field(description="The requested length, or the model's context if that is less.")
    cut: int = Field(description="Measured rows longer than that.")


class Span(Record):
    """One token's text; or several tokens', where they make one character or a long part is cut off."""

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
    """A row's tokens as the trainer gets them. A template that rewrites earlier turns gives several sequences."""

    model: str
    sequences: list[TokenSequence]
