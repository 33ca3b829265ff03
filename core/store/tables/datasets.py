"""Stores imported files by the hash of their contents, so that a run can be repeated after the original has moved."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pydantic import Field

from ...common.errors import DamagedError, NotFoundError
from ...common.records import Record
from ...schema.data import Content, Dataset
from ..database import Database
from ..events import EventBus, PublishingStore
from ..files import put_in_place, sha256_of

_NAMED_ELSEWHERE = """
    SELECT json_extract(body, '$.dataset') FROM runs
    UNION SELECT json_extract(body, '$.validation_dataset') FROM runs
    UNION SELECT atom FROM runs, json_tree(body, '$.recipe.stages') WHERE key IN ('data', 'validation_data')
    UNION SELECT json_extract(body, '$.dataset') FROM benchmarks
    UNION SELECT json_extract(body, '$.dataset') FROM suites
    UNION SELECT json_extract(body, '$.request.dataset') FROM trace_sets
    UNION SELECT coalesce(json_extract(body, '$.request.prompts'), json_extract(body, '$.request.documents'))
        FROM generation_jobs WHERE json_extract(body, '$.dataset') IS NULL
    UNION SELECT atom FROM automation, json_tree(body, '$.recipe.stages') WHERE key IN ('data', 'validation_data')
"""


class Edits(Record):
    """Replaced and excluded rows, by their position under the edited dataset's map."""

    replaced: dict[int, Content] = Field(default_factory=dict)
    excluded: list[int] = Field(default_factory=list)


class DatasetStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, root: Path, indexes: Path) -> None:
        super().__init__(database, events)
        self._root = root
        self._indexes = indexes
        self._sweep()

    def all(self) -> list[Dataset]:
        return self._database.records(Dataset, "SELECT body FROM datasets WHERE listed ORDER BY rowid DESC")

    def find(self, dataset: str) -> Dataset | None:
        return self._database.record(Dataset, "SELECT body FROM datasets WHERE id = ?", dataset)

    def get(self, dataset: str) -> Dataset:
        if not (found := self.find(dataset)):
            raise NotFoundError(f"There is no dataset {dataset[:80]!r}. Import the file again.")
        return found

    def edits(self, dataset: str) -> Edits | None:
        return self._database.record(Edits, "SELECT edits FROM datasets WHERE id = ? AND edits IS NOT NULL", dataset)

    def files(self, dataset: Dataset) -> list[tuple[str, Path]]:
        """Return each file's name and path, after verifying its hash."""
        for file in dataset.files:
            if not (self._root / file.sha256).is_file() or sha256_of(self._root / file.sha256) != file.sha256:
                raise DamagedError(f"The stored copy of {file.name} is missing or altered. Import the file again.")
        return [(file.name, self._root / file.sha256) for file in dataset.files]

    def index_path(self, dataset: Dataset, variant: str) -> Path:
        return self._indexes / f"{dataset.id}.{variant[:16]}"

    def add(self, dataset: Dataset, staged: Sequence[Path], *, listed: bool = True) -> None:
        """Store a dataset's staged files. An unlisted one is deleted at the next start, unless a run names it."""
        with self._database.transaction():
            for file, path in zip(dataset.files, staged, strict=True):
                put_in_place(path, self._root / file.sha256)
            if listed:
                self._list(dataset, None)
            else:
                sql = "INSERT OR IGNORE INTO datasets VALUES (?, 0, ?, NULL)"
                self._database.execute(sql, dataset.id, dataset.model_dump_json())

    def add_edit(self, dataset: Dataset, edits: Edits | None, replacing: Dataset) -> None:
        """List an edited dataset in place of the edit that it continues. An original stays listed."""
        with self._database.transaction():
            if replacing.original:
                self._database.execute("UPDATE datasets SET listed = 0 WHERE id = ?", replacing.id)
            self._list(dataset, edits)

    def _list(self, dataset: Dataset, edits: Edits | None) -> None:
        values = dataset.id, dataset.model_dump_json(), edits and edits.model_dump_json()
        self._database.execute("INSERT OR REPLACE INTO datasets VALUES (?, 1, ?, ?)", *values)
        self._events.changed("datasets")

    def remove(self, dataset: str) -> None:
        with self._database.transaction():
            self._database.execute("UPDATE datasets SET listed = 0 WHERE id = ?", self.get(dataset).id)
            self._events.changed("datasets")
            self._sweep(only_of=self.get(dataset).original or dataset)

    def _sweep(self, only_of: str | None = None) -> None:
        """Delete what is neither listed nor needed. Past edits go at start, as a client may still hold their ids."""
        named = {row[0] for row in self._database.rows(_NAMED_ELSEWHERE)} | {dataset.id for dataset in self.all()}
        stored = self._database.records(Dataset, "SELECT body FROM datasets")
        named |= {dataset.original for dataset in stored if dataset.id in named}
        unneeded = [d for d in stored if d.id not in named and only_of in (None, d.id, d.original)]
        kept_files = {file.sha256 for dataset in stored if dataset not in unneeded for file in dataset.files}
        for dataset in unneeded:
            self._database.execute("DELETE FROM datasets WHERE id = ?", dataset.id)
            files = [self._root / file.sha256 for file in dataset.files if file.sha256 not in kept_files]
            # Not before, or a crash or a full disk would leave the dataset listed without its files.
            self._database.after_commit(partial(_delete, [*files, *self._indexes.glob(f"{dataset.id}.*")]))


def _delete(paths: Sequence[Path]) -> None:
    for path in paths:
        # Windows refuses while a reader has it open.
        with contextlib.suppress(OSError):
            path.unlink()
