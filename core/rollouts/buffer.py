"""The experience buffer, where batches wait for the trainer: in memory, in SQLite or in files. Not thread-safe."""

import contextlib
import sqlite3
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..store.files import put_in_place
from .types import ExperienceBatch

Buffer = MutableMapping[int, ExperienceBatch]
"""By step. One that is found damaged counts as missing, and is played again."""


def _parse(step: int, text: str | bytes) -> ExperienceBatch:
    try:
        return ExperienceBatch.model_validate_json(text)
    except ValidationError:
        raise KeyError(step) from None


class _Files(Buffer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __getitem__(self, step: int) -> ExperienceBatch:
        try:
            return _parse(step, (self._folder / f"{step}.json").read_bytes())
        except FileNotFoundError:
            raise KeyError(step) from None

    def __setitem__(self, step: int, batch: ExperienceBatch) -> None:
        (draft := self._folder / "draft").write_text(batch.model_dump_json(), encoding="utf-8")
        put_in_place(draft, self._folder / f"{step}.json")

    def __delitem__(self, step: int) -> None:
        (self._folder / f"{step}.json").unlink()

    def __iter__(self) -> Iterator[int]:
        return iter([int(path.stem) for path in self._folder.glob("*.json") if path.stem.isdecimal()])

    def __len__(self) -> int:
        return len([*iter(self)])


class _SqliteBuffer(Buffer):
    def __init__(self, folder: Path) -> None:
        self._path = folder / "batches.db"
        folder.mkdir(parents=True, exist_ok=True)
        self._run("CREATE TABLE IF NOT EXISTS batches (step INTEGER PRIMARY KEY, body TEXT NOT NULL)")

    def _run(self, sql: str, *values: object) -> list[Any]:
        with contextlib.closing(sqlite3.connect(self._path)) as connection, connection:
            return connection.execute(sql, values).fetchall()

    def __getitem__(self, step: int) -> ExperienceBatch:
        for (body,) in self._run("SELECT body FROM batches WHERE step = ?", step):
            return _parse(step, body)
        raise KeyError(step)

    def __setitem__(self, step: int, batch: ExperienceBatch) -> None:
        self._run("INSERT OR REPLACE INTO batches VALUES (?, ?)", step, batch.model_dump_json())

    def __delitem__(self, step: int) -> None:
        self._run("DELETE FROM batches WHERE step = ?", step)

    def __iter__(self) -> Iterator[int]:
        return iter([step for (step,) in self._run("SELECT step FROM batches")])

    def __len__(self) -> int:
        return len([*iter(self)])


def open_buffer(storage_type: str, folder: Path, steps_done: int) -> Buffer:
    """Open a buffer, dropping batches that were trained on, or that were sampled by weights after the checkpoint."""
    buffer: Buffer = (
        _Files(folder) if storage_type == "file" else _SqliteBuffer(folder) if storage_type == "sql" else {}
    )
    for step in list(buffer):
        if step <= steps_done or (batch := buffer.get(step)) is None or batch.version > steps_done:
            del buffer[step]
    return buffer
