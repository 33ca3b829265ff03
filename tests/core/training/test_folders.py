"""Settings that put checkpoints, experience, plug-ins and the log outside the home."""

import tempfile
from pathlib import Path

import pytest

from greenroom.core.client import Client
from greenroom.core.common.errors import InvalidInputError
from tests.support.runs import LETTERS, at_step, play, plug_in


@pytest.fixture
def other_disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


def test_a_run_uses_the_folders_and_resumes_where_it_began(driver, other_disk, monkeypatch):
    driver.add("a")
    plug_in(other_disk, LETTERS)
    folders = {"checkpoint_root": str(other_disk / "saved"), "buffer_path": str(other_disk / "waiting")}
    driver.set(**folders, plugin_folders=[str(other_disk / "plugins")])
    at_step(monkeypatch, 2, lambda: driver.engine.jobs.pause(1))
    keys = {"rewards": ["reward_letters"], "storage_type": "sql", "sync_method": "checkpoint", "save_steps": 1}
    run = play(driver, **keys)
    assert run.status == "paused" and list(other_disk.glob("waiting/*/batches.db"))
    assert not (driver.engine.store.home.root / "runs" / "1").exists()
    (weights,) = other_disk.glob("saved/*/checkpoint-2/adapter_model.safetensors")
    weights.write_bytes(b"damaged")
    driver.set(checkpoint_root=None)
    run = driver.wait(driver.engine.jobs.resume(run.run).run)
    assert run.status == "completed" and any("Resuming from step 1" in line.text for line in run.log)
    with pytest.raises(InvalidInputError, match="whole path"):
        driver.set(checkpoint_root="saved")


def test_the_log_moves(home, other_disk, monkeypatch):
    monkeypatch.setenv("GREENROOM_LOG_FOLDER", str(other_disk / "logs"))
    with Client.connect() as client:
        assert client.url in (other_disk / "logs" / "engine.log").read_text()
    assert f"goes on in {other_disk}" in (home / "logs" / "engine.log").read_text()
