"""The first pass over a dataset's files, which learns its columns, their likely roles and its splits."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..common.errors import InvalidInputError
from ..common.text import column_key, storable
from ..schema.data import PASSAGE_COLUMNS
from . import column_names as words
from .dialects.cells import lists_messages
from .dialects.formats import CHOSEN_NAME, REJECTED_NAME, recognise
from .dialects.mapping import Roles, kind_of, nested_fields
from .dialects.values import is_blank, is_missing
from .readers.records import MAX_COLUMNS, SourceFile, Unreadable
from .readers.tables import known_names, numbered_columns
from .scanning import MOST_LAYOUTS, DataSource
from .split_names import holds_out

_SAMPLED_ROWS = 500
_SAMPLED_CELLS = 20_000
_SAMPLED_CHARACTERS = 200
_MOST_FIELDS = 100
_ASKS = re.compile(
    "ask|question|prompt|query|request|instruction|input|customer|user|message|ticket|frage|demande|pregunta|domanda"
    "|pergunta|vraag|pytanie|soru|вопрос|问题|質問"
)
_ANSWERS = re.compile(
    "say|answer|response|reply|output|completion|label|agent|assistant|antwo|lösung|réponse|respuesta|risposta"
    "|resposta|odpowied|cevap|ответ|回答|答案"
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_QUESTION_MARKS = ("?", "\uff1f")


class ColumnScan(NamedTuple):
    """What the scan found, as fields of `Dataset`."""

    records: int
    columns: list[str]
    guess: Roles
    hint: Roles
    fields: list[str]
    split_column: str | None
    first_row: list[str]
    headerless: bool


def _shortened(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell[:_SAMPLED_CHARACTERS] + cell[_SAMPLED_CHARACTERS:][-1:]
    if isinstance(cell, dict):
        return {key: _shortened(inner) for key, inner in list(cell.items())[:5]}
    return [_shortened(inner) for inner in cell[:1]] if isinstance(cell, list) else cell


class _Layouts:
    """Counts the records that have each set of keys, and keeps a sample of their values."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.columns: dict[str, str] = {}
        self.counts = Counter[tuple[str, ...]]()
        self.samples: dict[tuple[str, ...], dict[str, Any]] = {}
        self.split_columns: list[str] = []

    def add(self, record: dict[str, Any]) -> None:
        layout = tuple(record)
        if not (count := self.counts[layout]):
            for column in layout:
                self.columns.setdefault(key := column_key(column), storable(column.strip()))
                if key in words.SPLIT and column not in self.split_columns:
                    self.split_columns.append(column)
            if len(self.columns) > MAX_COLUMNS:
                raise InvalidInputError(
                    f"{self._name} has over {MAX_COLUMNS:,} columns, the limit. Is it a list of rows?"
                )
            if len(self.samples) >= MOST_LAYOUTS:
                return
            self.samples[layout] = dict(record)
        elif count < 100:
            # A column's first value may be missing.
            sample = self.samples[layout]
            sample |= {key: record[key] for key, value in sample.items() if is_missing(value)}
        self.counts[layout] = count + 1

    def guess(self) -> Roles:
        readings = ((recognise(self.samples[layout]), rows) for layout, rows in self.counts.most_common())
        roles = _commonest_reading(readings)
        return {role: self.columns.get(column_key(name), storable(name)) for role, name in roles.items()}


def _commonest_reading(readings: Iterable[tuple[Roles, int]]) -> Roles:
    """Return the roles of the commonest kind of row. Prompts without replies weigh less: they are often broken rows."""
    weights = Counter[str | None]()
    first_by_kind: dict[str | None, Roles] = {}
    for roles, rows in readings:
        kind = kind_of(roles)
        weights[kind] += rows if kind in ("prompts", "text") else 20 * rows
        first_by_kind.setdefault(kind, roles)
    return first_by_kind[weights.most_common(1)[0][0]]


def scan_columns(source: DataSource, name: str) -> ColumnScan:
    layouts, count, first_problem = _Layouts(name), 0, None
    first_records: list[dict[str, Any]] = []
    held_out = Counter[str]()
    for file, _, record in source.records(f"Reading {name}"):
        count += 1
        if isinstance(record, Unreadable):
            first_problem = first_problem or record.reason
            continue
        layouts.add(record)
        for column in layouts.split_columns:
            held_out[column] += file.held_out or holds_out(column_key(column), record.get(column))
        if count <= _SAMPLED_ROWS and count * len(record) <= _SAMPLED_CELLS:
            first_records.append({storable(key.strip()): _shortened(cell) for key, cell in record.items()})
    if not layouts.columns:
        cause = f"Row 1 was skipped because {first_problem}." if first_problem else "It is empty, or only a header."
        raise InvalidInputError(f"{name} has no usable row. {cause} Check that it is the file you meant.")
    columns, roles = list(layouts.columns.values()), layouts.guess()
    if columns == PASSAGE_COLUMNS:
        roles = {"text": "text"}
    values = defaultdict(list)
    for record in first_records:
        for column, cell in record.items():
            values[column].append(cell)
    fields = dict.fromkeys(storable(name) for sample in layouts.samples.values() for name in nested_fields(sample))
    splitting = (storable(column.strip()) for column, rows in held_out.items() if 0 < rows < layouts.counts.total())
    found = ColumnScan(
        records=count,
        columns=columns,
        guess=roles,
        hint={} if roles else _suggest_roles({column: values[column] for column in columns}),
        fields=list(fields)[:_MOST_FIELDS],
        split_column=next(splitting, None),
        first_row=[],
        headerless=False,
    )
    return _with_first_row(found, source.files, first_records)


def _with_first_row(found: ColumnScan, files: Iterable[SourceFile], records: list[dict[str, Any]]) -> ColumnScan:
    """Correct the scan if a table's first row, which was read as its header, may be data."""
    firsts = [file.first_row for file in files]
    first, width = firsts[0], len(firsts[0])
    rows = [list(record.values()) for record in records if len(record) == width]
    if not rows or any(len(other) != width for other in firsts):
        return found
    below = list(zip(*rows, strict=True))
    verdict = _is_data(first, below)
    if verdict is False or (len(firsts) > 1 and first in firsts[1:]) or (found.guess and not verdict):
        return found
    names = [storable(" ".join(cell.split())) for cell in first]
    if not (verdict or _looks_like_data(first, below)):
        return found._replace(first_row=found.columns) if len(found.columns) == width else found
    numbered = numbered_columns(width)
    hint = _suggest_roles({name: [cell, *cells] for name, cell, cells in zip(numbered, first, below, strict=True)})
    return found._replace(
        records=found.records + len(firsts),
        columns=numbered,
        guess={},
        # With no names, a prompt and its reply can only be told by the order that every tool writes them in.
        hint=hint or (dict(zip(("prompt", "response"), numbered, strict=True)) if width == 2 else {}),
        first_row=names,
        headerless=bool(verdict),
    )


def _only(names: Sequence[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _standing_out(scores: Mapping[str, float]) -> str | None:
    """Return the column with by far the highest score, if any has one."""
    first, second, *_ = [*sorted(scores.values(), reverse=True), 0, 0]
    return next(name for name in scores if scores[name] == first) if first > 1.5 * second else None


def _suggest_roles(samples: Mapping[str, Sequence[Any]]) -> Roles:
    """Suggest roles for the user to confirm, from each column's name and first values, never from their order."""
    keys = {name: key for name in samples if (key := column_key(name)) not in (*words.METADATA, *words.SPLIT)}
    if list(samples) == numbered_columns(len(samples)):
        keys = dict.fromkeys(samples, "")
    cells = {name: [str(cell).strip() for cell in samples[name] if not is_blank(cell)] for name in keys}
    roles: Roles = {}

    def free() -> list[str]:
        return [name for name in keys if name not in roles.values() and not REJECTED_NAME.fullmatch(keys[name])]

    def assign(role: str, name: str | None) -> None:
        if name and role not in roles:
            roles[role] = name

    def texts() -> list[str]:
        """Return the free columns of text: not numbers, nor conversations, where nothing says which is the good one."""
        filled = (name for name in free() if cells[name] and not any(map(lists_messages, samples[name])))
        return [name for name in filled if not all(map(_NUMBER.fullmatch, cells[name]))]

    if rejected := _only([name for name in keys if REJECTED_NAME.fullmatch(keys[name])]):
        assign("chosen", _only([name for name in free() if CHOSEN_NAME.fullmatch(keys[name])]))
    reply = "chosen" if "chosen" in roles else "response"
    assign("prompt", _only([name for name in free() if keys[name] in words.PROMPT]))
    assign(reply, next((name for key in words.RESPONSE for name in free() if keys[name] == key), None))
    assign("prompt", _only([name for name in texts() if _ASKS.search(keys[name]) and not _ANSWERS.search(keys[name])]))
    assign(reply, _only([name for name in texts() if _ANSWERS.search(keys[name])]))
    asking = {name: sum(cell.endswith(_QUESTION_MARKS) for cell in cells[name]) for name in texts()}
    assign("prompt", _standing_out(asking))
    # A column of classes repeats itself.
    assign(reply, _standing_out({name: len(cells[name]) - len(set(cells[name])) for name in texts()}))
    if roles or len(free()) == 1:
        assign("prompt", _only(texts()))
    if "prompt" in roles:
        assign(reply, _only(texts()) or _only([name for name in free() if not any(map(lists_messages, samples[name]))]))
    if reply == "chosen" and rejected:
        roles["rejected"] = rejected
    is_whole = reply == "chosen" or ("prompt" in roles and (reply in roles or not free()))
    return {role: roles[role] for role in ("prompt", reply, "rejected") if role in roles} if is_whole else {}


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) >= 3 or cell.endswith((".", "!", "。", *_QUESTION_MARKS))


def _is_data(first_row: Sequence[str], below: Sequence[Sequence[Any]]) -> bool | None:
    """Tell whether a table's first row is data: True if certainly, False if it has known names, else None."""
    cells = [cell.strip() for cell in first_row]
    known = known_names(cells)
    if known > 1 or not all(cells) or set(map(column_key, cells)) & set(map(column_key, numbered_columns(len(cells)))):
        return False
    # A name is not among its own column's values.
    recurs = any(cell in (str(value).strip() for value in column) for cell, column in zip(cells, below, strict=True))
    if known:
        return recurs and any(map(_is_sentence, cells))
    return (recurs and cells != list(map(str, range(len(cells))))) or None


def _looks_like_data(first_row: Sequence[str], below: Sequence[Sequence[Any]]) -> bool:
    """Tell whether a first row has sentences or numbers, and no cell far shorter than its column's, as a name is."""
    lengths = [statistics.median([len(str(value)) for value in column] or [0]) for column in below]
    if any(len(cell) < min(usual, 60) / 3 for cell, usual in zip(first_row, lengths, strict=True)):
        return False
    return any(_is_sentence(cell.strip()) or _NUMBER.fullmatch(cell.strip()) for cell in first_row)
