"""Importing files, and reading them back as usable rows."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ..schema.data import DataReport, Dataset, SkippedRow
from ..schema.errors import InvalidInputError
from ..store.files import sha256_of
from ..store.store import Store
from .dialects import BadRowError, Messages, guess_map, resolve_map, to_messages
from .readers import Unreadable, read_records

SAMPLE = "support-triage.csv"
PREVIEW_ROWS = 5


@dataclass(frozen=True)
class Row:
    number: int
    messages: Messages


class Library:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, upload: str, name: str) -> Dataset:
        with self._store.staging.take_upload(upload) as path:
            return self._adopt(path, name)

    def add_sample(self) -> Dataset:
        with self._store.staging.folder() as folder:
            sample = resources.files("greenroom.resources") / "samples" / SAMPLE
            return self._adopt(shutil.copyfile(str(sample), folder / SAMPLE), SAMPLE)

    def _adopt(self, path: Path, name: str) -> Dataset:
        columns: dict[str, None] = {}
        for record in read_records(path, name):
            if not isinstance(record, Unreadable):
                columns.update(dict.fromkeys(record))
        if not columns:
            raise InvalidInputError(f"{name} has no readable row. Check that it is the file you meant.")
        dataset = Dataset(
            id=sha256_of(path),
            name=name,
            bytes=path.stat().st_size,
            columns=list(columns),
            guess=guess_map(list(columns)),
            created_at=time.time(),
        )
        self._store.datasets.add(dataset, path)
        return dataset

    def read(self, dataset_id: str, given: Mapping[str, str]) -> tuple[list[Row], DataReport]:
        dataset = self._store.datasets.get(dataset_id)
        columns = resolve_map(dataset.name, dataset.columns, given)
        rows, skipped = [], []
        for number, record in enumerate(read_records(self._store.datasets.path(dataset), dataset.name), start=1):
            try:
                if isinstance(record, Unreadable):
                    raise BadRowError(record.reason)
                rows.append(Row(number, to_messages(record, columns)))
            except BadRowError as error:
                skipped.append(SkippedRow(row=number, reason=str(error)))
        if not rows:
            raise InvalidInputError(f"{dataset.name} has no usable row. Row 1 was skipped because {skipped[0].reason}.")
        preview = [{"messages": row.messages} for row in rows[:PREVIEW_ROWS]]
        return rows, DataReport(kind="chat", rows=len(rows), skipped=skipped, warnings=[], map=columns, preview=preview)
