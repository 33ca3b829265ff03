"""A version's name never goes to other weights."""

import contextlib
import shutil
import sqlite3

import pytest

from greenroom.core.app import Engine
from greenroom.core.client import restore
from greenroom.core.common.errors import ConflictError
from greenroom.core.services.backups import BackupSnapshot
from greenroom.core.store.database import MIGRATIONS, Database


def test_an_archetype_that_is_added_again_goes_on_counting_and_its_first_version_is_live(
    driver, train_by, three_adapters
):
    driver.add("ada", adapter=three_adapters[0])
    driver.engine.archetypes.remove("ada")
    assert driver.add("ada", adapter=three_adapters[1]).live_version == "v1.0.1"
    driver.engine.archetypes.remove("ada")
    driver.add("ada")
    assert train_by("ada", "sft", max_steps=2).version == "v1.0.2"
    assert driver.engine.store.archetypes.get("ada").live_version == "v1.0.2"


def test_a_removed_archetypes_names_take_only_their_own_weights_back(here, there):
    first, _ = here.version(1), here.version(2)
    here.push("ada@v1.0.0")
    there.version(3), there.version(4)
    there.push("ada@v1.0.1")
    here.engine.storage.delete_version("ada@v1.0.1")
    here.engine.archetypes.remove("ada")
    with pytest.raises(ConflictError, match="never given to other weights"):
        here.pull("ada@v1.0.1")
    here.pull("ada@v1.0.0")
    assert here.store.versions.of("ada") == [first]
    assert here.version(5).version == "v1.0.2"


def test_a_home_that_pulls_an_early_version_leaves_the_stores_later_names_alone(here, there):
    for seed in range(3):
        here.push(f"ada@{here.version(seed).version}")
    there.pull("ada@v1.0.0")
    there.push(f"ada@{there.version(9).version}")
    there.pull("ada@v1.0.2")
    assert [version.version for version in there.store.versions.of("ada")] == ["v1.0.0", "v1.0.2", "v1.0.3"]


@pytest.mark.parametrize("damaged", [False, True])
def test_restoring_an_earlier_backup_frees_no_name(here, tmp_path, damaged):
    home, backup = here.store.home, tmp_path / "b.zip"
    here.version(1)
    with here.store.staging.folder() as folder:
        backup.write_bytes(b"".join(BackupSnapshot(here.store, folder).chunks()))
    later, _ = here.version(2), here.version(3)
    here.push("ada@v1.0.1")
    here.engine.storage.delete_version("ada@v1.0.2")
    here.engine.close()
    if damaged:
        (home.root / "greenroom.db").write_bytes(b"nonsense" * 1000)
    else:
        shutil.rmtree(home.root / "trash")
    restore(backup, home.root), restore(backup, home.root)
    shutil.rmtree(home.root / "replaced")
    with contextlib.closing(Engine(home)) as engine:
        again = type(here)(engine, here.url)
        assert again.version(4).version == "v1.0.3"
        again.pull("ada@v1.0.1")
        assert again.store.versions.of("ada")[1] == later


def test_names_that_only_an_earlier_releases_runs_tell_of_are_reserved(tmp_path):
    (earlier := tmp_path / "migrations").mkdir()
    for script in sorted(MIGRATIONS.glob("*.sql"))[:12]:
        shutil.copy(script, earlier)
    Database(path := tmp_path / "greenroom.db", earlier).close()
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for version in ('"v1.0.4"', "null"):
            body = f'{{"archetype": "gone", "version": {version}}}'
            database.execute("INSERT INTO runs VALUES (NULL, 'completed', ?)", [body])
    with contextlib.closing(Database(path)) as database:
        assert list(map(tuple, database.rows("SELECT * FROM reserved_versions"))) == [("gone", "v1.0.4", None)]
