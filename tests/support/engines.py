"""Helpers for tests that talk to a real engine process."""

import contextlib
import sqlite3
import time
from pathlib import Path

import psutil

from greenroom.core.client import Client, GreenroomError, launch
from greenroom.core.common.errors import ConflictError
from greenroom.core.common.home import Home
from greenroom.core.schema.training import RESUMABLE_STATUSES


def eventually(condition, seconds=60):
    """Poll until the condition is true, and return its value. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def stop_engine(folder):
    if launch.is_running(Home.find(folder)):
        with contextlib.suppress(GreenroomError), Client.connect(folder, start=False) as client:
            client.stop_engine()


def kill_engine(client, folder):
    psutil.Process(client.info().pid).kill()
    eventually(lambda: not launch.is_running(Home.find(folder)))


def _remove_archetypes(client):
    """A judge can go only after those that it judges."""
    for archetype in client.archetypes():
        with contextlib.suppress(ConflictError):
            client.remove_archetype(archetype.name)
    return not client.archetypes()


def _execute(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(sql)


def wipe(client, execute=_execute):
    """Leave an engine as new, but for its past runs, datasets and activity."""
    for batch in client.batches():
        client.delete_batch(client.stop_batch(batch.id).id)
    for found in client.trace_sets():
        client.delete_trace_set(client.stop_trace_set(found.id).id)
    for job in client.generation_jobs():
        client.delete_generation_job(client.stop_generation_job(job.id).id)
    for run in client.runs():
        if run.active or run.status in RESUMABLE_STATUSES:
            with contextlib.suppress(GreenroomError):
                client.cancel_run(run.run)
            client.wait_for_run(run.run)
    eventually(lambda: _remove_archetypes(client))
    # No command frees a version's name, and each test expects its first to be v1.0.0.
    execute(Path(client.info().home, "greenroom.db"), "DELETE FROM reserved_versions")
    for backend in client.backends():
        if not backend.from_settings:
            client.remove_backend(backend.name)
    for conversation in client.conversations():
        client.delete_conversation(conversation.id)
    client.remove_trajectories(everything=True)
    client.update_settings(**{setting.name: None for setting in client.settings() if setting.source == "settings.toml"})
    eventually(lambda: not client.unload_all().busy)
