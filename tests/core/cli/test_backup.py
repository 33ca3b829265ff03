"""Backups by the command and the client, against real engines."""

import hashlib
import json
import os
import sqlite3
import zipfile
from pathlib import Path

import pytest

from greenroom.core.cli.main import run
from greenroom.core.client import (
    Cancel,
    CancelledError,
    Client,
    ConflictError,
    DamagedError,
    GreenroomError,
    UnavailableError,
    launch,
    restore,
)
from greenroom.core.common.home import Home
from greenroom.core.schema.backups import MANIFEST, belongs_in_backup
from tests.support.engines import eventually
from tests.support.runs import LETTERS, plug_in


@pytest.fixture
def backup(client, shared_home, tiny_base, tmp_path):
    client.add_archetype("ada", base=tiny_base, system_prompt="Größe")
    client.update_settings(max_tokens=7)
    plug_in(shared_home, LETTERS)
    client.add_sample_dataset()
    return Path(client.backup(tmp_path / "b.zip").path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def rewritten(backup, files, *, listed=True, **facts):
    with zipfile.ZipFile(backup) as old:
        members = {name: old.read(name) for name in old.namelist()}
    manifest = json.loads(members.pop(MANIFEST)) | facts
    members = {name: content for name, content in (members | files).items() if content is not None}
    if listed:
        manifest["sha256"] = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    with zipfile.ZipFile(backup, "w") as new:
        for name, content in (members | {MANIFEST: json.dumps(manifest)}).items():
            new.writestr(name, content)


def test_it_is_private_holds_no_secret_and_overwrites_only_when_told(backup, client, shared_home, cli):
    token = json.loads((shared_home / "engine.json").read_text())["token"]
    before = backup.read_bytes()
    assert token.encode() not in before
    assert client.api_access().key.encode() not in before
    assert os.name != "posix" or backup.stat().st_mode & 0o777 == 0o600
    assert "is there already" in cli("backup", backup, code=1)["error"]["message"]
    assert "is a folder" in cli("backup", backup.parent, "--overwrite", code=1)["error"]["message"]
    assert backup.read_bytes() == before
    made = cli("backup", backup, "--overwrite")
    assert (made["archetypes"], made["bytes"]) == (1, backup.stat().st_size)


def test_a_backup_of_a_damaged_home_does_not_take_an_earlier_ones_place(
    backup, client, shared_home, three_adapters, tmp_path
):
    client.import_version("ada", three_adapters[0])
    before = backup.read_bytes()
    (shared_home / "versions/ada/v1.0.0/adapter_model.safetensors").unlink()
    with pytest.raises(ConflictError, match="not overwritten.*is missing"):
        client.backup(backup, overwrite=True)
    assert backup.read_bytes() == before and not client.backup(tmp_path / "other.zip").whole


def test_a_cancelled_one_leaves_the_earlier_file_and_nothing_on_the_engine(backup, client, shared_home):
    # More than the sockets hold, so that the engine is still sending.
    plug_in(shared_home, "#" * 40_000_000, "large.py")
    before, cancel, staged = contents(backup.parent), Cancel(), set((shared_home / "staging").iterdir())
    with pytest.raises(CancelledError):
        client.backup(backup, overwrite=True, on_progress=lambda _: cancel.cancel(), cancel=cancel)
    assert contents(backup.parent) == before
    eventually(lambda: set((shared_home / "staging").iterdir()) <= staged)


def test_it_mends_a_home_whose_engine_cannot_start_and_then_one_that_runs(backup, client, home, monkeypatch, capsys):
    broken = {"greenroom.db": b"rot" * 999, "greenroom.db-wal": b"rot", "settings.toml": b"= ["}
    monkeypatch.setenv("GREENROOM_HOME", str(Home.find(home).root))
    for name, content in broken.items():
        (home / name).write_bytes(content)
    with pytest.raises(UnavailableError, match="could not start"):
        Client.connect()

    assert run(["restore", str(backup), "--json"]) == 0
    first = json.loads(capsys.readouterr().out)
    assert (contents(Path(first["moved_to"])), first["stopped_engine"]) == (broken, False)
    with Client.connect() as mended:
        assert (mended.archetypes(), mended.settings()) == (client.archetypes(), client.settings())
        assert mended.data_rows(mended.datasets()[0]) == client.data_rows(client.datasets()[0])
        assert "reward_letters" in [reward.name for reward in mended.rewards()]
        mended.remove_archetype("ada")
        key = mended.api_access().key

    second = restore(backup)
    assert second.stopped_engine
    assert second.moved_to != first["moved_to"]
    with Client.connect() as again:
        assert ([found.name for found in again.archetypes()], again.api_access().key) == (["ada"], key)


def test_a_bad_backup_changes_nothing(backup, home, tmp_path):
    def newer_database():
        (tmp_path / "db").write_bytes(zipfile.ZipFile(backup).read("greenroom.db"))
        database = sqlite3.connect(tmp_path / "db")
        database.execute("PRAGMA user_version = 999")
        database.close()
        rewritten(backup, {"greenroom.db": (tmp_path / "db").read_bytes()})

    good = backup.read_bytes()
    faults = [
        (lambda: backup.write_bytes(good[: len(good) // 2]), DamagedError, "not a zip"),
        (lambda: backup.write_bytes(good[:9000] + bytes([good[9000] ^ 1]) + good[9001:]), DamagedError, "CRC"),
        (lambda: zipfile.ZipFile(backup, "w").close(), DamagedError, "it has no greenroom-backup.json"),
        (lambda: rewritten(backup, {"settings.toml": b""}, listed=False), DamagedError, "does not match its checksum"),
        (lambda: rewritten(backup, {"settings.toml": None}, listed=False), DamagedError, "not those that it lists"),
        (lambda: rewritten(backup, {"greenroom.db": None}), DamagedError, "no database"),
        (lambda: rewritten(backup, {"greenroom.db": b""}), DamagedError, "not sound"),
        (lambda: rewritten(backup, {}, runs="many"), DamagedError, "cannot be read"),
        (lambda: rewritten(backup, {"later/x": b""}, format=999), ConflictError, "Upgrade Greenroom"),
        (newer_database, ConflictError, "Upgrade Greenroom"),
        (lambda: rewritten(backup, {"plugins/../../../out": b""}), DamagedError, "not a place in a home"),
        (lambda: rewritten(backup, {str(tmp_path / "out"): b""}), DamagedError, "not a place in a home"),
        (lambda: rewritten(backup, {"identity.json": b""}), DamagedError, "not a place in a home"),
    ]
    restore(backup, home)
    before = contents(home)
    for spoil, kind, words in faults:
        backup.write_bytes(good)
        spoil()
        with pytest.raises(kind, match=words):
            restore(backup, home)
        assert contents(home) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["plugins/C:x", "plugins/x.py:stream", "plugins/nul.py", "plugins/a\\b", "runs/x "])
def test_windows_has_more_ways_out_of_a_folder(name, monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert belongs_in_backup("plugins/größe.py")
    assert not belongs_in_backup(name)


def test_a_move_that_fails_is_undone(backup, home, monkeypatch):
    def rename(source, target):
        if source.parent.name == ".restoring" and source.name == "greenroom.db":
            raise PermissionError("it is in use")
        return source.replace(target)

    restore(backup, home)
    (home / "settings.toml").write_text("max_tokens = 9")
    before = contents(home)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(GreenroomError, match="The home is as it was"):
        restore(backup, home)
    assert contents(home) == before


def test_settings_that_would_stop_the_engine_are_pointed_out(backup, home):
    rewritten(backup, {"settings.toml": b"log_folder = 'nowhere'"})
    assert "will not start until you correct" in restore(backup, home).warnings[-1]


def test_a_remote_home_is_saved_here_and_not_restored_from_here(remote_engine, home, tmp_path, monkeypatch):
    with remote_engine.client() as remote:
        remote.add_archetype("distant", base="~/base")
    monkeypatch.setenv("GREENROOM_URL", remote_engine.url)
    monkeypatch.setenv("GREENROOM_TOKEN", remote_engine.token)
    assert run(["backup", str(tmp_path / "far.zip")]) == 0
    with pytest.raises(ConflictError, match="on its own machine"):
        restore(tmp_path / "far.zip")
    assert restore(tmp_path / "far.zip", home).archetypes == 1
    assert not launch.is_running(Home.find(home))
