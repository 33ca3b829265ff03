"""Imported files, kept by the hash of their contents so that a run can be repeated after the original has moved."""

from pathlib import Path

from ..schema.data import Dataset
from ..schema.errors import DamagedError, NotFoundError
from .database import Database
from .feed import Feed
from .files import put_in_place


class DatasetStore:
    def __init__(self, database: Database, feed: Feed, root: Path) -> None:
        self._database = database
        self._feed = feed
        self._root = root

    def all(self) -> list[Dataset]:
        return self._database.records(Dataset, "SELECT body FROM datasets ORDER BY rowid DESC")

    def get(self, dataset: str) -> Dataset:
        found = self._database.records(Dataset, "SELECT body FROM datasets WHERE id = ?", dataset)
        if not found:
            raise NotFoundError(f"There is no dataset {dataset[:80]!r}. Import the file again.")
        return found[0]

    def path(self, dataset: Dataset) -> Path:
        path = self._root / dataset.id
        if not path.is_file() or path.stat().st_size != dataset.bytes:
            raise DamagedError(f"The stored copy of {dataset.name} is missing or altered. Import the file again.")
        return path

    def add(self, dataset: Dataset, staged: Path) -> None:
        put_in_place(staged, self._root / dataset.id)
        self._database.execute("INSERT OR REPLACE INTO datasets VALUES (?, ?)", dataset.id, dataset.model_dump_json())
        self._feed.changed("datasets")
