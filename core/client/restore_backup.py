"""Putting a backup into a home. It needs no engine, as a damaged home may have none that starts."""

import contextlib
import itertools
import json
import shutil
import sqlite3
import time
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from ..common.errors import ConflictError, GreenroomError, InvalidInputError, UnavailableError
from ..common.home import Home, insist
from ..common.units import format_bytes
from ..schema.backups import DATABASE, FOLDERS, REPLACED_VERSIONS, SETTINGS, Restored
from ..schema.settings import Settings
from . import launch
from .backup_files import BackupFile
from .client import Client
from .files import StrPath, open_file, read_toml
from .remote import LOCAL, URL_VARIABLE, RemoteEngine
from .transport import ByteProgress, Cancel, OnProgress


def restore(
    file: StrPath, home: StrPath | None = None, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
) -> Restored:
    """Check a backup, stop the home's engine, move what the home holds aside, and put the backup in its place."""
    found = Home.find(home)
    if home is None and (remote := RemoteEngine.chosen(found)):
        raise ConflictError(
            f"You are attached to the engine at {remote.url}, whose home can only be restored on its own machine. "
            f"Restore it there, or set {URL_VARIABLE}={LOCAL} to restore this machine's."
        )
    try:
        with open_file(file) as source, FileLock(found.root / "restore.lock", timeout=0):
            return _restore(BackupFile(source, str(file)), found, on_progress, cancel)
    except Timeout:
        raise ConflictError(f"Something else is at work in {found.root}. Let it finish, and try again.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot restore into {found.root}: {error}. The home is as it was.") from None


def _restore(backup: BackupFile, home: Home, on_progress: OnProgress | None, cancel: Cancel | None) -> Restored:
    backup.require_restorable()
    unpacked, stopped = home.root / ".restoring", False
    shutil.rmtree(unpacked, ignore_errors=True)
    if backup.bytes > (free := shutil.disk_usage(home.root).free):
        raise InvalidInputError(
            f"The backup needs {format_bytes(backup.bytes)}, and the disk of {home.root} has {format_bytes(free)}. "
            "Free some space, and try again."
        )
    try:
        backup.unpack(unpacked, ByteProgress("Checking and unpacking the backup", backup.bytes, on_progress, cancel))
        _check_database(backup, unpacked / DATABASE)
        warnings = [*backup.manifest.warnings, *_check_settings(unpacked / SETTINGS, home)]
        if launch.is_running(home):
            stopped = True
            # It may be on its way down already.
            with contextlib.suppress(UnavailableError), Client.connect(home.root, start=False) as client:
                client.stop_engine()
        with launch.without_engine(home):
            _list_versions(home.root)
            aside = _exchange(home.root, unpacked)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    for path in filter(Path.is_file, home.root.glob("versions/*/*/**/*")):
        with contextlib.suppress(OSError):
            path.chmod(0o444)
    facts = dict(backup.manifest) | {"warnings": warnings}
    return Restored(**facts, home=str(home.root), moved_to=aside and str(aside), stopped_engine=stopped)


def _check_database(backup: BackupFile, path: Path) -> None:
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            backup.require_format(database.execute("PRAGMA user_version").fetchone()[0])
            database.execute("SELECT count(*) FROM archetypes").fetchall()
            verdict = database.execute("PRAGMA quick_check(1)").fetchone()[0]
    except sqlite3.DatabaseError as error:
        verdict = str(error)
    if verdict != "ok":
        raise backup.damaged(f"its database is not sound ({verdict})")


def _check_settings(path: Path, home: Home) -> list[str]:
    """Warn of invalid settings without refusing the backup: a path from another system is quickly corrected."""
    try:
        Settings.parse(read_toml(path) if path.exists() else {})
    except GreenroomError as error:
        problem = str(error).replace(str(path), SETTINGS)
        return [f"The engine will not start until you correct {home.settings}: {problem}"]
    return []


def _list_versions(root: Path) -> None:
    """Note the versions that the home knows, as the backup may be older than some, and would give their names again."""
    bodies: list[str | bytes] = []
    # So that a damaged database is left as it is. The versions' own files tell of what it or its log cannot.
    address = f"{(root / DATABASE).absolute().as_uri()}?mode=ro&immutable=1"
    for table in ("versions", "reserved_versions", "deleted_versions"):
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            bodies += [body for (body,) in database.execute(f"SELECT body FROM {table} WHERE body NOT NULL")]
    for pattern in ("versions/*/*/metadata.json", "trash/*/*/metadata.json", "trash/*/metadata.json"):
        for file in root.glob(pattern):
            with contextlib.suppress(OSError):
                bodies.append(file.read_bytes())
    if not bodies:
        return
    # Added to, in case no engine has started since the last restore.
    with (root / REPLACED_VERSIONS).open("a", encoding="utf-8") as listed:
        for body in bodies:
            with contextlib.suppress(ValueError):
                listed.write(f"\n{json.dumps(json.loads(body))}")


def _exchange(root: Path, unpacked: Path) -> Path | None:
    """Swap the home's files for the backup's. The database leaves first and arrives last, so no crash mixes them."""
    names = [SETTINGS, *FOLDERS, "indexes"]
    present = [*sorted(root.glob(f"{DATABASE}*")), *(path for path in root.iterdir() if path.name in names)]
    stem = time.strftime("%Y%m%d-%H%M%S")
    places = (root / "replaced" / (f"{stem}-{count}" if count else stem) for count in itertools.count())
    aside = next(place for place in places if not place.exists())
    moves = [(path, aside / path.name) for path in present]
    moves += [(unpacked / name, root / name) for name in (*names, DATABASE) if (unpacked / name).exists()]
    if present:
        aside.mkdir(parents=True)
    done = []
    try:
        for source, target in moves:
            insist(partial(source.rename, target))
            done.append((source, target))
    except BaseException:
        try:
            for source, target in reversed(done):
                target.rename(source)
        except OSError as error:
            raise GreenroomError(
                f"The restore stopped part way ({error}). What the home held is in {root} and {aside}. Restore again."
            ) from None
        with contextlib.suppress(OSError):
            aside.rmdir()
        raise
    return aside if present else None
