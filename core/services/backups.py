"""Backs up the home: takes a snapshot at one moment, and streams it as a zip file while the engine works on."""

import contextlib
import hashlib
import io
import os
import shutil
import sqlite3
import time
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ..common.errors import DamagedError
from ..common.units import MB
from ..common.version import VERSION
from ..models.bases import is_folder
from ..schema.backups import DATABASE, MANIFEST, SETTINGS, BackupManifest, belongs_in_backup
from ..schema.data import Dataset
from ..schema.training import Run
from ..store.store import Store
from ..store.tables.versions import CONFIG, WEIGHTS
from ..training.checkpoints import PREFIX
from .storage.disk import DEFAULT_FOLDER


class _Outbox(io.RawIOBase):
    """Takes what zipfile writes, until it is sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


class BackupSnapshot:
    """A copy of the database in `folder`, with hard links to the files, which are never changed in place."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._files = {DATABASE: folder / DATABASE}
        self._expected: dict[str, str] = {}
        self._warnings: list[str] = []
        self._damage: list[str] = []
        source = sqlite3.connect(store.home.root / DATABASE, isolation_level=None)
        try:
            # Versions and datasets come and go only in transactions, so this holds them still with their rows.
            with store.database.transaction():
                source.execute("BEGIN")
                self._read_at = time.time()
                source.execute("SELECT count(*) FROM archetypes").fetchall()
                self._hold_files()
            self._copy_database(source)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            raise DamagedError(f"The database is damaged ({error}). Restore an earlier backup.") from None
        finally:
            source.close()
        for name in (SETTINGS, "plugins"):
            self._hold(store.home.root / name, name)
        self.bytes = sum(path.stat().st_size for path in self._files.values() if path.exists())

    def _hold_files(self) -> None:
        store, models = self._store, set()
        for archetype in store.archetypes.all():
            models.add(archetype.base)
            for version in store.versions.of(archetype.name):
                name = f"versions/{archetype.name}/{version.version}"
                self._expected |= {f"{name}/{WEIGHTS}": version.sha256, f"{name}/{CONFIG}": version.config_sha256}
                self._hold(store.versions.folder(version), name)
                models.add(version.base)
        for dataset in store.database.records(Dataset, "SELECT body FROM datasets"):
            for file in dataset.files:
                self._expected[name := f"datasets/{file.sha256}"] = file.sha256
                self._hold(store.home.root / name, name)
        for run in store.runs.all():
            if run.active or run.resumable:
                self._hold_checkpoints(run)
            for step in (checkpoint.step for checkpoint in run.checkpoints):
                self._hold(store.runs.weights_folder(run.run, step), f"runs/{run.run}/weights/{step}", fleeting=True)
        self._hold(store.home.root / DEFAULT_FOLDER, DEFAULT_FOLDER)
        for kind, folders in (("model", filter(is_folder, models)), ("plug-in", store.settings.current.plugin_folders)):
            self._warnings += [f"The {kind} folder {folder} is not in the backup." for folder in sorted(folders)]

    def _hold_checkpoints(self, run: Run) -> None:
        root, name = self._store.runs.folder(run.run), f"runs/{run.run}"

        def saved() -> set[Path]:
            """List the checkpoints, and the results of earlier stages."""
            found = (Path(parent) for parent, _, _ in os.walk(root))
            return {folder for folder in found if folder.name.startswith(PREFIX) or folder.name == "adapter"}

        # A job may be replacing one. It cannot go on to another, as it would have to store a step first.
        while True:
            folders, before = saved(), dict(self._files)
            try:
                for folder in folders:
                    self._hold(folder, f"{name}/{folder.relative_to(root).as_posix()}", fleeting=True)
            except FileNotFoundError:
                if saved() == folders:
                    raise
            if saved() == folders:
                return
            self._files = before

    def _hold(self, path: Path, name: str, *, fleeting: bool = False) -> None:
        if name in self._files or not path.exists() or path.name == "__pycache__":
            return
        if "/" in name and (not belongs_in_backup(name) or (path.is_dir() and path.is_symlink())):
            self._warnings.append(f"{name!r} is not in the backup: it is hidden, oddly named or a link to a folder.")
        elif path.is_dir():
            for inner in sorted(path.iterdir()):
                self._hold(inner, f"{name}/{inner.name}", fleeting=fleeting)
        elif path.is_file():
            held = self._folder / os.urandom(8).hex()
            try:
                held.hardlink_to(path.resolve())
            except OSError:
                # It is on another disk, or one without links.
                held = Path(shutil.copyfile(path, held)) if fleeting else path
            self._files[name] = held

    def _copy_database(self, source: sqlite3.Connection) -> None:
        with contextlib.closing(sqlite3.connect(self._files[DATABASE], isolation_level=None)) as copy:
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            # A restored run finds its checkpoints in the home, wherever they were.
            copy.execute(
                "UPDATE runs SET body = json_remove(body, '$.checkpoint_root') "
                "WHERE json_extract(body, '$.checkpoint_root') IS NOT NULL"
            )
            self._counts = {
                table: copy.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
                for table in ("archetypes", "versions", "runs")
            }
            self._format = copy.execute("PRAGMA user_version").fetchone()[0]

    def chunks(self) -> Generator[bytes, None, None]:
        """Yield the archive in pieces. Nothing is compressed, since weights hardly shrink."""
        outbox, digests = _Outbox(), {}
        with zipfile.ZipFile(outbox, "w") as archive:
            for name, path in self._files.items():
                digest = hashlib.sha256()
                with archive.open(self._entry(name), "w", force_zip64=True) as member:
                    for piece in self._read(name, path):
                        digest.update(piece)
                        member.write(piece)
                        yield outbox.take()
                digests[name] = digest.hexdigest()
            for name, expected in self._expected.items():
                if digests.get(name) != expected:
                    state = "does not match its checksum" if name in digests else "is missing"
                    self._damage.append(f"{name} {state} in the home, and so in this backup. Keep earlier backups.")
            manifest = BackupManifest(
                release=VERSION,
                format=self._format,
                created_at=self._read_at,
                warnings=[*self._warnings, *self._damage],
                whole=not self._damage,
                sha256=digests,
                **self._counts,
            )
            archive.writestr(self._entry(MANIFEST), manifest.model_dump_json(indent=1))
        yield outbox.take()

    def _entry(self, name: str) -> zipfile.ZipInfo:
        return zipfile.ZipInfo(name, time.localtime(self._read_at)[:6])

    def _read(self, name: str, path: Path) -> Iterator[bytes]:
        """Yield a file in pieces. A failure is only noted, as one bad file must not keep the rest from being saved."""
        try:
            with path.open("rb") as file:
                while piece := file.read(MB):
                    yield piece
        except OSError as error:
            if name == DATABASE:
                raise
            self._damage.append(f"{name} could not be read ({error.strerror}), so it is incomplete in this backup.")
