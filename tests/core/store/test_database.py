import shutil
import sqlite3

import pytest

from greenroom.core.common.errors import ConflictError, DamagedError
from greenroom.core.store.database import MIGRATIONS, Database


@pytest.fixture
def later(tmp_path):
    """The migrations of some later release."""
    folder = shutil.copytree(MIGRATIONS, tmp_path / "later")
    (folder / "900_more.sql").write_text("ALTER TABLE activity ADD COLUMN extra TEXT")
    return folder


def test_a_migration_keeps_the_rows_and_an_older_release_refuses_the_result_untouched(tmp_path, later):
    path = tmp_path / "db"
    database = Database(path)
    database.execute("INSERT INTO activity VALUES (1, 'kept')")
    database.close()
    database = Database(path, later)
    assert tuple(database.rows("SELECT body, extra FROM activity")[0]) == ("kept", None)
    database.close()
    before = path.read_bytes()
    with pytest.raises(ConflictError, match="Upgrade Greenroom"):
        Database(path)
    assert path.read_bytes() == before


def test_a_migration_that_fails_leaves_nothing_of_itself(tmp_path, later):
    (later / "900_more.sql").write_text("DROP TABLE activity; NONSENSE")
    with pytest.raises(Exception, match="NONSENSE"):
        Database(tmp_path / "db", later)
    assert Database(tmp_path / "db").rows("SELECT * FROM activity") == []


def test_a_damaged_file_is_named_and_not_overwritten(tmp_path):
    (tmp_path / "db").write_bytes(b"not a database" * 100)
    with pytest.raises(DamagedError, match="is damaged"):
        Database(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == b"not a database" * 100


def test_nobody_hears_of_a_change_that_was_undone(store):
    heard = []
    with store.events.listening(heard.append):
        with pytest.raises(ZeroDivisionError), store.database.transaction():
            store.events.note("load", "undone")
            _ = 1 / 0
        store.events.note("load", "done")
    assert (
        [event.activity.message for event in heard] == [entry.message for entry in store.events.recent(5)] == ["done"]
    )


def test_the_database_is_copied_before_a_migration_and_the_earlier_release_opens_the_copy(tmp_path, later):
    database = Database(tmp_path / "db")
    database.execute("INSERT INTO activity VALUES (1, 'kept')")
    number = database.rows("PRAGMA user_version")[0][0]
    assert list(tmp_path.glob("db.*")) == []
    # While the row is still in the write-ahead log, as after a crash.
    Database(tmp_path / "db", later).close()
    database.close()
    assert list(tmp_path.glob("db.*")) == [tmp_path / f"db.format-{number}"]
    assert [tuple(row) for row in Database(tmp_path / f"db.format-{number}").rows("SELECT * FROM activity")] == [
        (1, "kept")
    ]


def test_a_note_that_finds_no_room_fails_the_change_that_it_is_part_of_and_nothing_else(store):
    database, long = store.database, "x" * 100_000
    database.rows(f"PRAGMA max_page_count = {database.rows('PRAGMA page_count')[0][0]}")
    store.events.note("load", long)
    with pytest.raises(sqlite3.OperationalError, match="full"), database.transaction():
        store.conversations.add("The first half")
        store.events.note("load", long)
        store.conversations.add("The second half")
    assert store.conversations.all() == store.events.recent(1) == []
