"""A disk that is really full: a small tmpfs, in a mount namespace of the engine's own."""

import contextlib
import shlex
import shutil
import sys

import pytest

from greenroom.core.common.units import MB
from tests.fault_injection.faults import RECIPE, Work
from tests.support.remote import RemoteMachine
from tests.support.runs import jsonl

DISK_BYTES = 96 * MB
FULL = "home is full. Free some space"


class Disk:
    def __init__(self, machine):
        self._machine = machine
        self.filling = (str(machine.folder / "filler"), DISK_BYTES)

    def leave_no_slack(self):
        """Or the database would go on for a while in the room that its log has already."""
        script = "import sqlite3; sqlite3.connect('home/greenroom.db').execute('PRAGMA wal_checkpoint(TRUNCATE)')"
        self._machine.run(shlex.join([sys.executable, "-S", "-c", script]))

    def free(self):
        self._machine.run("rm -f filler")

    @contextlib.contextmanager
    def full(self):
        self.leave_no_slack()
        self._machine.run(f"! head -c {DISK_BYTES} /dev/zero >filler 2>/dev/null")
        try:
            yield
        finally:
            self.free()


@pytest.fixture(scope="module")
def machine(tmp_path_factory, tiny_base, crash_point):
    if not shutil.which("unshare"):
        pytest.skip("a small disk needs Linux's unshare")
    with contextlib.closing(
        RemoteMachine(tmp_path_factory.mktemp("disk"), tiny_base, DISK_BYTES, crash_point.variables)
    ) as made:
        if not made.apart:
            pytest.skip("a small disk needs a mount namespace, which is not allowed here")
        yield made


@pytest.fixture
def disk(machine):
    yield (disk := Disk(machine))
    disk.free()


@pytest.fixture(scope="module")
def work(machine, three_adapters, tmp_path_factory):
    with machine.client() as client:
        client.update_settings(max_tokens=3)
        work = Work(client, "~/base", three_adapters, tmp_path_factory.mktemp("work"))
        work.learn()
        yield work


@pytest.fixture
def client(machine, work, monkeypatch):
    """The command line and the window reach the same engine, which must last the test."""
    monkeypatch.setenv("GREENROOM_URL", machine.url)
    monkeypatch.setenv("GREENROOM_TOKEN", machine.token)
    pid = work.client.info().pid
    yield work.client
    assert work.client.info().pid == pid


@pytest.mark.parametrize("phase", ["import", "checkpoint", "version", "deploy", "removal"])
@pytest.mark.parametrize(
    "every", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.timeout(900)])], ids=["one", "every"]
)
def test_the_disk_fills_at_a_moment_of_the_work(phase, every, work, client, disk, crash_point):
    moments = work.rehearse(phase, crash_point) if every else ["the first"]
    for number, moment in enumerate(moments):
        disk.leave_no_slack()
        crash_point.set(phase, number, disk.filling)
        said = work.do(phase)
        assert crash_point.has_blown
        # Late in the work, what is left may need no room.
        assert FULL in said if said else number, (moment, said)
        disk.free()
        work.check()


def test_a_large_upload_is_told_so(client, disk, refusal, tmp_path):
    path = jsonl(tmp_path / "large.jsonl", [{"prompt": "x" * MB, "response": "ok"}] * 30)
    before = client.datasets()
    with disk.full():
        assert FULL in refusal("data", "inspect", path)
    assert client.datasets() == before


def test_a_run_whose_failure_cannot_be_stored_is_still_shown_as_failed(work, client, disk, open_window):
    user = open_window()
    client.add_archetype("endless", base="~/base", quantization="none")
    keys = RECIPE | {"max_steps": 100_000, "save_steps": 100_000}
    number = client.train("endless", work.lesson, **keys).run
    user.window.go("Training", number)
    user.wait(lambda: client.run(number).step)
    with disk.full():
        assert FULL in client.wait_for_run(number).error
        user.sees(FULL)
        assert client.runs()[0].status == "failed"
    client.resume_run(number)
    user.wait(lambda: user.store.run(number).status == "training")
    client.cancel_run(number)
    assert client.wait_for_run(number).status == "cancelled"


def test_a_chat_is_answered_but_not_saved_and_the_window_keeps_the_message(client, disk, open_window):
    user = open_window()
    page = user.go("Chat")
    user.pick("Archetype", "staged")
    user.type("Message", "First", enter=True)
    user.wait(lambda: len(page.session.turns) == 2)
    replies = sum(weights.replies for weights in client.release_usage("staged").weights)
    with disk.full():
        assert client.chat("staged", "Not saved anywhere").tokens
        user.type("Message", "Second", enter=True)
        user.sees(FULL)
        user.wait(lambda: user.named("Message").toPlainText() == "Second")
        assert client.release("staged").live
    user.click("Send")
    user.wait(lambda: len(page.session.turns) == 4)
    assert [turn.content for turn in client.conversation(page.session.id).turns[::2]] == ["First", "Second"]
    assert sum(weights.replies for weights in client.release_usage("staged").weights) == replies + 3


def test_a_setting_is_refused_and_its_file_kept(machine, client, disk, open_window, refusal):
    user = open_window()
    user.go("Settings")
    user.tab("Replies")
    before = machine.run("cat home/settings.toml")
    with disk.full():
        assert FULL in refusal("settings", "set", "temperature", "0.1")
        user.type("Temperature", "0.2", enter=True)
        user.sees(FULL)
    assert machine.run("cat home/settings.toml") == before
    assert next(setting.value for setting in client.settings() if setting.name == "temperature") == 0.7
    user.type("Temperature", "0.3", enter=True)
    user.sees("Saved.")
    assert "temperature = 0.3" in machine.run("cat home/settings.toml")


@pytest.mark.parametrize("command", ["status", "serve"])
def test_an_engine_that_cannot_start_for_it_says_so(command, machine, disk):
    greenroom = f"GREENROOM_HOME=~/{command} {shlex.quote(sys.executable)} -m greenroom.core.cli"
    with disk.full():
        said = machine.run(f"! {greenroom} {command} 2>&1")
    assert said.startswith("Error: ") and FULL in said
    assert "Nothing is loaded" in machine.run(f"{greenroom} status && {greenroom} stop")
