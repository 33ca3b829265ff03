"""Damaged files are named, with the fix, in the command line and in the window, and are never written over."""

import contextlib
import shutil
import sqlite3

import pytest

from greenroom.core.cli.main import run
from greenroom.core.client import Client, DamagedError, GreenroomError
from greenroom.core.common.home import Home
from greenroom.core.store import integrity
from greenroom.core.store.store import Store
from tests.fault_injection.faults import RECIPE
from tests.support.engines import eventually, kill_engine
from tests.support.runs import ROWS, jsonl

DATABASE, PAGE = "greenroom.db", 4096
RESTORE = "Restore the home from a backup"


@pytest.fixture(scope="module")
def kept_homes(tmp_path_factory):
    """One home as a stop left it, and as a kill did: with its last changes still in the database's log."""
    folder = tmp_path_factory.mktemp("kept")
    # Only what the database alone can explain matters here, so no model is loaded.
    (folder / "stopped/versions/ada/v1.0.0").mkdir(parents=True)
    home = folder / "live"
    with Client.connect(home) as client:
        for number in range(40):
            client.new_conversation(f"{number} {'long ' * 30}")
        client.update_settings(max_tokens=5)
        client.stop_engine()
    shutil.copytree(home, folder / "stopped", dirs_exist_ok=True)
    with Client.connect(home) as client:
        client.add_trajectory(messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])
        kill_engine(client, home)
    shutil.copytree(folder / "stopped/versions", home / "versions")
    assert (home / f"{DATABASE}-wal").stat().st_size
    return {"stopped": folder / "stopped", "killed": home}


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def garble_conversations(path):
    offset = path.read_bytes().index(b"20 long") // PAGE * PAGE
    overwrite(path, offset, b"\xa5" * PAGE)


def raise_format(path):
    """As a later release would leave it if it were killed: the connection that wrote is never closed on these files."""
    source = shutil.copytree(path.parent, path.parent.with_name("later")) / DATABASE
    with contextlib.closing(sqlite3.connect(source)) as connection:
        connection.execute("PRAGMA user_version = 999")
        shutil.copy(f"{source}-wal", path.parent)


# The file, what is done to it, and the words of the cause and of the fix.
HARMS = {
    "cut short": (DATABASE, lambda path: path.write_bytes(path.read_bytes()[: 5 * PAGE]), "is damaged", RESTORE),
    "garbled header": (DATABASE, lambda path: overwrite(path, 0, b"\xa5" * 100), "is damaged", RESTORE),
    "garbled page": (DATABASE, garble_conversations, "is damaged", RESTORE),
    "zero bytes": (DATABASE, lambda path: path.write_bytes(b""), "it is empty, though", RESTORE),
    "one byte": (DATABASE, lambda path: path.write_bytes(b"S"), "it is empty, though", RESTORE),
    "missing": (DATABASE, lambda path: path.unlink(), "it is missing, though", RESTORE),
    "newer": (DATABASE, raise_format, "has format 999", "Upgrade Greenroom"),
    "settings cut short": ("settings.toml", lambda path: path.write_text('host = "127.0'), "line 1", "Correct "),
    "settings garbled": ("settings.toml", lambda path: path.write_bytes(b"\xa5\0\n" * 9), "cannot be used", "Correct "),
}
BY_COMMAND = {
    ("garbled page", "killed"),
    ("zero bytes", "stopped"),
    ("newer", "stopped"),
    ("settings garbled", "stopped"),
}


def contents(home):
    """Without the logs, the locks and SQLite's index of its log, which any start may touch."""
    files = (home / DATABASE, home / f"{DATABASE}-wal", home / "settings.toml")
    return [path.read_bytes() if path.exists() else b"" for path in files], sorted(home.glob("versions/*/*"))


@pytest.mark.parametrize("left", ["stopped", "killed"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_home_that_cannot_be_trusted_is_refused_untouched(harm, left, kept_homes, home, refusal):
    name, inflict, cause, fix = HARMS[harm]
    shutil.copytree(kept_homes[left], home)
    inflict(home / name)
    before = contents(home)
    if (harm, left) in BY_COMMAND:
        said = refusal("archetype", "list")
    else:
        # The same refusal, without the seconds that starting a process takes.
        with pytest.raises(GreenroomError) as refused:
            Store(Home.find(home), {})
        said = str(refused.value)
    assert all(words in said for words in (str(home / name), cause, fix)), said
    assert contents(home) == before


@pytest.mark.parametrize(
    "harm", [harm if harm == "garbled page" else pytest.param(harm, marks=pytest.mark.slow) for harm in HARMS]
)
def test_the_window_says_so_and_starts_once_the_file_is_back(harm, kept_homes, home, open_window):
    name, inflict, cause, fix = HARMS[harm]
    shutil.copytree(kept_homes["stopped"], home)
    inflict(home / name)
    before = contents(home)
    user = open_window(connected=False)
    for words in (str(home / name), cause, fix):
        user.sees(words)
    assert contents(home) == before
    (home / f"{DATABASE}-wal").unlink(missing_ok=True)
    shutil.copy(kept_homes["stopped"] / name, home)
    user.click("Start again")
    user.wait(lambda: len(user.store.conversations.value) == 40)


def test_a_database_too_large_to_check_at_the_start_is_not_written_once_damage_is_met(kept_homes, home, monkeypatch):
    shutil.copytree(kept_homes["stopped"], home)
    garble_conversations(home / DATABASE)
    monkeypatch.setattr(integrity, "CHECKED_UP_TO_BYTES", 0)
    store = Store(Home.find(home), {})
    before = contents(home)
    for use in (store.conversations.all, lambda: store.archetypes.remove("ada")):
        with pytest.raises(DamagedError, match=RESTORE):
            use()
    store.events.note("load", "Told, though not kept.")
    assert store.archetypes.all() == []
    assert contents(home) == before
    store.database.close()


def test_a_garbled_row_in_a_sound_page_is_named(home):
    store = Store(Home.find(home), {})
    store.events.note("load", "Soon garbled.")
    store.database.close()
    overwrite(home / DATABASE, (home / DATABASE).read_bytes().index(b'"Soon'), b"\0\0")
    store = Store(Home.find(home), {})
    with contextlib.closing(store.database), pytest.raises(DamagedError, match=f"{DATABASE} is damaged. {RESTORE}"):
        store.events.recent(1)


def test_settings_damaged_under_a_running_engine_are_not_replaced(client, shared_home, open_window, refusal):
    path, user = shared_home / "settings.toml", open_window()
    path.write_text("# Mine.\nmax_tokens = ")
    try:
        assert f"Correct {path}" in refusal("settings", "set", "temperature", "0.1")
        user.go("Settings")
        user.tab("Replies")
        user.type("Temperature", "0.2", enter=True)
        user.sees(f"Correct {path}")
        assert path.read_text() == "# Mine.\nmax_tokens = "
    finally:
        path.unlink()


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_a_damaged_adapter_never_answers_and_the_next_version_leaves_it_alone(
    name, client, shared_home, tiny_base, three_adapters, open_window, refusal
):
    client.add_archetype("ada", base=tiny_base, quantization="none", adapter=three_adapters[0])
    path = shared_home / "versions/ada/v1.0.0" / name
    path.chmod(0o644)
    overwrite(path, path.stat().st_size - 4, b"harm")
    before = path.read_bytes()
    told = (f"{path} does not match its checksum", "greenroom rollback ada")
    for command in (("chat", "ada", "Hello"), ("deploy", "ada@v1.0.0")):
        said = refusal(*command)
        assert all(words in said for words in told)
    user = open_window()
    user.go("Chat")
    user.type("Message", "Hello", enter=True)
    assert all(map(user.sees, told))

    client.rollback("ada")
    assert client.chat("ada", "Hello", max_tokens=1).version == "base"
    assert client.import_version("ada", three_adapters[1]).version == "v1.0.1"
    assert path.read_bytes() == before


def test_a_damaged_checkpoint_is_named_and_set_aside(client, shared_home, tiny_base, open_window, tmp_path, capsys):
    client.add_archetype("ada", base=tiny_base, quantization="none")
    keys = RECIPE | {"max_steps": 100_000}
    number = client.train("ada", jsonl(tmp_path / "rows.jsonl", ROWS["sft"]), **keys).run
    eventually(lambda: client.run(number).step > 2)
    client.pause_run(number)
    step = client.wait_for_run(number).step
    (shared_home / f"runs/{number}/checkpoint-{step}/optimizer.pt").write_bytes(b"half")
    client.resume_run(number)
    eventually(lambda: client.run(number).step > step)
    client.pause_run(number)
    client.wait_for_run(number)

    (kept,) = shared_home.glob(f"trash/run-{number}-checkpoint-{step}-*")
    assert (kept / "optimizer.pt").read_bytes() == b"half"
    assert run(["run", "show", str(number)]) == 0
    said, user = "".join(capsys.readouterr()), open_window()
    user.window.go("Training", number)
    for words in (f"checkpoint of step {step} is damaged, so its steps are done again", str(kept)):
        assert words in said
        user.sees(words)
    shutil.rmtree(kept)
