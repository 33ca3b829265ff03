"""SQLite in WAL mode, with numbered migrations."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ..common.errors import ConflictError, DamagedError
from ..common.records import Record
from .integrity import damaged, format_of, is_damage

MIGRATIONS = Path(__file__).with_name("migrations")
R = TypeVar("R", bound=Record)


class Database:
    """One connection, shared by the engine's threads under a lock."""

    def __init__(self, path: Path, migrations: Path = MIGRATIONS, described: Sequence[Path] = ()) -> None:
        """Open and migrate the database. It is never created anew while one of the `described` folders has files."""
        scripts = sorted(migrations.glob("*.sql"))
        found = format_of(path, len(scripts), described)
        self._path = path
        self._damage: str | None = None
        self._lock = threading.RLock()
        self._after_commit: list[Callable[[], object]] = []
        self._connection = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._connection.row_factory = sqlite3.Row
        # SQLite's own lower() folds ASCII alone.
        self._connection.create_function("casefold", 1, str.casefold, deterministic=True)
        try:
            self._migrate(path, found, scripts)
        except BaseException:
            self._connection.close()
            raise

    def _migrate(self, path: Path, found: int, scripts: list[Path]) -> None:
        self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON;")
        if 0 < found < len(scripts):
            self._keep_copy(path.with_name(f"{path.name}.format-{found}"))
        for number, script in enumerate(scripts[found:], start=found + 1):
            sql = script.read_text(encoding="utf-8")
            self._connection.executescript(f"BEGIN; {sql}; PRAGMA user_version = {number}; COMMIT;")

    def _keep_copy(self, path: Path) -> None:
        """Back up the database before a migration, since the earlier release refuses a newer format."""
        draft = path.with_name(f"{path.name}.draft")
        try:
            draft.unlink(missing_ok=True)
            with contextlib.closing(sqlite3.connect(draft)) as copy:
                self._connection.backup(copy)
            draft.replace(path)
        except (OSError, sqlite3.OperationalError) as error:
            raise ConflictError(
                f"The database is copied before it is upgraded, and {path} cannot be written ({error}). "
                "Free some space, and try again."
            ) from None
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @property
    def in_transaction(self) -> bool:
        """Tell whether the calling thread is inside a transaction."""
        with self._lock:
            return self._connection.in_transaction

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes together, or none of them. A nested transaction joins the outer one."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            self._connection.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._connection.commit()
            except BaseException:
                self._connection.rollback()
                raise
            finally:
                actions, self._after_commit = self._after_commit, []
            for action in actions:
                action()

    def snapshot(self) -> AbstractContextManager[object]:
        """Block writes, for reads that must agree with each other. All writes go through this connection's lock."""
        return self._lock

    def after_commit(self, action: Callable[[], object]) -> None:
        """Run an action now or, in a transaction, after the commit, so that nobody hears of an undone change."""
        with self._lock:
            if self._connection.in_transaction:
                self._after_commit.append(action)
            else:
                action()

    def execute(self, sql: str, *values: Any) -> int:
        """Run a statement, and return the id of any inserted row. Once damage has been seen, writes are refused."""
        with self._lock:
            if self._damage:
                raise damaged(self._path, self._damage)
            return self._run(sql, values)[0]

    def rows(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            return self._run(sql, values)[1]

    def _run(self, sql: str, values: Sequence[Any]) -> tuple[int, list[sqlite3.Row]]:
        try:
            cursor = self._connection.execute(sql, values)
            return cursor.lastrowid or 0, cursor.fetchall()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self._damage = str(error).partition(" with text")[0]
            raise damaged(self._path, self._damage) from None

    def record(self, kind: type[R], sql: str, *values: Any) -> R | None:
        return next(iter(self.records(kind, sql, *values)), None)

    def records(self, kind: type[R], sql: str, *values: Any) -> list[R]:
        """Run a query, and parse the JSON in each row's first column as `kind`."""
        try:
            return [kind.model_validate_json(row[0]) for row in self.rows(sql, *values)]
        except ValidationError as error:
            if error.errors()[0]["type"] != "json_invalid":
                raise
            raise DamagedError(f"A row of {self._path} is damaged. Restore the home from a backup.") from error
