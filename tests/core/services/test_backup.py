"""The engine's side of a backup: one moment's state, whatever happens while it is sent."""

import contextlib
import io
import json
import os
import shutil
import zipfile

import pytest

from greenroom.core.app import Engine
from greenroom.core.client import restore
from greenroom.core.common.errors import DamagedError
from greenroom.core.common.home import Home
from greenroom.core.schema.backups import MANIFEST
from greenroom.core.services.backups import BackupSnapshot
from greenroom.core.store.tables.versions import BEFORE_REFIT
from tests.support.driver import EngineDriver
from tests.support.runs import at_step, weights_of


def archive_of(store, meanwhile=lambda: None):
    with store.staging.folder() as folder:
        snapshot = BackupSnapshot(store, folder)
        meanwhile()
        return b"".join(snapshot.chunks())


def warnings_of(content):
    return "\n".join(json.loads(zipfile.ZipFile(io.BytesIO(content)).read(MANIFEST))["warnings"])


@pytest.mark.parametrize("links", [True, False])
def test_a_run_backed_up_in_its_course_ends_on_the_same_weights_in_another_home(
    driver, train_by, tiny_base, tmp_path, monkeypatch, links
):
    def refuse(*_):
        raise OSError("another disk")

    store, held, snapshots = driver.engine.store, contextlib.ExitStack(), []
    store.settings.update({"checkpoint_root": str(tmp_path / "elsewhere")})
    driver.add("a")
    if not links:
        monkeypatch.setattr("pathlib.Path.hardlink_to", refuse)
    at_step(monkeypatch, 3, lambda: snapshots.append(BackupSnapshot(store, held.enter_context(store.staging.folder()))))
    with held:
        run = train_by("a", "sft", max_steps=8, save_steps=1, learning_rate=1e-2)
        shutil.rmtree(tmp_path / "elsewhere")
        (tmp_path / "b.zip").write_bytes(b"".join(snapshots[0].chunks()))

    assert restore(tmp_path / "b.zip", tmp_path / "other").moved_to is None
    with contextlib.closing(Engine(Home.find(tmp_path / "other"))) as engine:
        assert (engine.store.runs.get(run.run).status, engine.store.archetypes.get("a").versions) == ("interrupted", [])
        before = engine.store.runs.detail(run.run).metrics
        other = EngineDriver(engine, tiny_base)
        assert other.wait(engine.jobs.resume(run.run).run).status == "completed"
        assert engine.store.runs.detail(run.run).metrics[:2] == before[:2], "it began again"
        assert weights_of(other, "a") == weights_of(driver, "a")


def test_what_is_removed_while_it_is_sent_is_in_it_all_the_same(driver, train_by, tmp_path):
    driver.add("a")
    train_by("a", "sft", max_steps=2)
    (tmp_path / "b.zip").write_bytes(archive_of(driver.engine.store, lambda: driver.engine.archetypes.remove("a")))
    restore(tmp_path / "b.zip", tmp_path / "other")
    kept = [path.name for path in (tmp_path / "other" / "runs" / "1").iterdir()]
    assert kept == ["weights"], "an ended run needs nothing to resume from"
    with contextlib.closing(Engine(Home.find(tmp_path / "other"))) as engine:
        engine.store.versions.verify(engine.store.archetypes.get("a").versions[0])


def test_damage_in_the_home_and_files_left_out_are_named(driver, train_by):
    store = driver.engine.store
    driver.add("a")
    run = train_by("a", "sft", max_steps=2)
    weights = store.versions_folder / "a" / "v1.0.0" / "adapter_model.safetensors"
    weights.chmod(0o644)
    weights.write_bytes(b"rot")
    (store.home.root / "datasets" / run.dataset).unlink()
    (store.home.plugins / ".env").write_text("KEY=hunter2")
    content = archive_of(store)
    assert b"hunter2" not in content
    for part in ("safetensors does not match", f"{run.dataset} is missing", "'plugins/.env' is not in", "model folder"):
        assert part in warnings_of(content)


def test_a_damaged_database_makes_no_backup(store):
    for number in range(300):
        store.events.note("load", f"{number:0100}")
    store.database.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    with (store.home.root / "greenroom.db").open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(b"\xff" * 4096)
    with pytest.raises(DamagedError, match="Restore an earlier backup"):
        archive_of(store)


def test_a_restored_versions_files_are_read_only_and_its_folders_can_be_entered(driver, three_adapters, tmp_path):
    store, version = driver.engine.store, driver.add("a", adapter=three_adapters[0]).versions[0]
    shutil.copytree(three_adapters[1], store.versions.folder(version) / BEFORE_REFIT)
    with store.staging.folder() as folder:
        (tmp_path / "b.zip").write_bytes(b"".join(BackupSnapshot(store, folder).chunks()))
    restore(tmp_path / "b.zip", tmp_path / "other")
    inner = tmp_path / "other" / "versions" / "a" / version.version / BEFORE_REFIT
    assert inner.stat().st_mode & 0o100 and {file.stat().st_mode & 0o777 for file in inner.iterdir()} == {0o444}
