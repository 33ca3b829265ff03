"""Reads a dataset's files, and makes index entries of their records under a map."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..common.operation import OperationContext
from ..common.text import column_key, keyed
from ..schema.data import JOIN, Dataset
from .dialects.formats import recognise
from .dialects.mapping import Roles, guess, kind_of
from .dialects.resolving import reads_first_row
from .dialects.rows import Dialect
from .dialects.values import BadRowError
from .index import SOURCE_CHARACTERS, IndexEntry, skipped_entry, usable_entry
from .readers.files import noted_encoding, read_records
from .readers.records import Record, SourceFile, Unreadable
from .split_names import holds_out

MOST_LAYOUTS = 1000
_REPORT_EVERY = 2000
_FILES_NAMED = 3
_SCORED_AMONG_PLAIN = "it has a score, and most rows have none; import the scored rows apart"


@dataclass
class DataSource:
    """A dataset's files, read one after another as one stream of records."""

    files: Sequence[SourceFile]
    scratch: Path
    task: OperationContext

    @classmethod
    def of(cls, dataset: Dataset, paths: Sequence[Path], roles: Roles, scratch: Path, task: OperationContext) -> Self:
        """Return a stored dataset's files, to be read as they were when it was imported."""
        header, first_edition, files = not reads_first_row(dataset, roles), dataset.edition == 1, []
        for file, path in zip(dataset.files, paths, strict=True):
            encoding = file.encoding or noted_encoding(dataset, file)
            files.append(SourceFile(file.name, path, encoding, header, file.held_out, first_edition))
        return cls(files, scratch, task)

    def records(self, doing: str, total: int | None = None) -> Iterator[tuple[SourceFile, int, Record]]:
        """Yield each record with its file and its number in that file."""
        count = 0
        for file in self.files:
            for number, record in enumerate(read_records(file, self.scratch), start=1):
                count += 1
                if count % _REPORT_EVERY == 0:
                    self.task.check()
                    self.task.report(f"{doing} · {count:,} records", count, total)
                yield file, number, record

    def remarks(self) -> list[str]:
        """Return the remarks from reading the files. One that applies to several files is given once."""
        subjects = defaultdict(list)
        for file in self.files:
            for remark in dict.fromkeys(file.remarks):
                subjects[remark].append(file.name)
        if len(self.files) == 1:
            return list(subjects)
        about = (", ".join(one) if len(one) <= _FILES_NAMED else f"{len(one):,} files" for one in subjects.values())
        return [f"{files}: {remark}" for files, remark in zip(about, subjects, strict=True)]


def _own_dialect(record: dict[str, Any], roles: Roles, main: Dialect, first_edition: bool) -> Dialect:
    own = guess(record) if first_edition else recognise(record)
    # One record's cells may hide a passage that the scan of many has found.
    prompt = roles.get("prompt", "")
    if not first_edition and own.keys() == roles.keys() and JOIN in prompt and {*prompt.split(JOIN)} <= {*record}:
        own |= {"prompt": prompt}
    # A scored record among plain ones is told apart, or a bad answer would be learned as a good one.
    is_own = kind_of(own) == main.kind or (kind_of(own), main.kind) == ("scored", "chat")
    return Dialect(own, first_edition) if is_own else main


def entries(source: DataSource, dataset: Dataset, roles: Roles) -> Iterator[IndexEntry]:
    """Yield the index entries. Under a guessed map each set of keys gets its own, so a dataset may mix dialects."""
    first_edition, guessed = dataset.edition == 1, roles == dataset.guess
    main, split_key = Dialect(roles, first_edition), dataset.split_column and column_key(dataset.split_column)
    by_layout: dict[tuple[str, ...], Dialect] = {}
    position, several = 0, len(source.files) > 1

    for row, (file, number, record) in enumerate(source.records(f"Indexing {dataset.name}", dataset.records), start=1):
        held_out, where = file.held_out, f" ({file.name}, record {number})" if several else ""
        if isinstance(record, Unreadable):
            yield skipped_entry(position, row, record.reason + where, record.source, held_out)
            position += 1
            continue
        if split_key and not held_out:
            held_out = holds_out(split_key, keyed(record).get(split_key))
        dialect = by_layout.get(layout := tuple(record), main)
        if guessed and layout not in by_layout and len(by_layout) < MOST_LAYOUTS:
            dialect = by_layout[layout] = _own_dialect(record, roles, main, first_edition)
        for found in dialect.rows(record) if dialect.kind == main.kind else [BadRowError(_SCORED_AMONG_PLAIN)]:
            try:
                if isinstance(found, BadRowError):
                    raise found
                yield usable_entry(position, row, found, held_out)
            except BadRowError as error:
                shown = "\n".join(f"{key}: {str(cell)[:SOURCE_CHARACTERS]}" for key, cell in record.items())
                yield skipped_entry(position, row, f"{error}{where}", shown, held_out)
            position += 1
