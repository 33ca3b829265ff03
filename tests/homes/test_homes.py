"""Each format's home was made by the release of its time, and every later release opens it whole."""

import contextlib
import json
import sqlite3
import tarfile
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

from greenroom.core.client import Client, restore
from greenroom.core.models.folder import _fingerprint
from greenroom.core.schema.backups import newest_format
from greenroom.core.training.checkpoints import Checkpoints
from tests.homes.base import make_cache
from tests.homes.make import GREEDY
from tests.support.engines import stop_engine

HOMES = {int(path.name[7:10]): path for path in sorted(Path(__file__).parent.glob("format-*.tar.xz"))}


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return make_cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def report(number, home, cache, monkeypatch):
    """Unpacks the home, and returns what its own release said of it."""
    for name, value in cache.items():
        monkeypatch.setenv(name, value)
    with tarfile.open(HOMES[number]) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(home.parent)
    return json.loads((home.parent / "report.json").read_text())


def lost(then, now, place):
    """Where `now` no longer says what `then` did. It may say more."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [gone for key in then for gone in lost(then[key], now.get(key, ...), f"{place}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [gone for at, old in enumerate(then) for gone in lost(old, now[at], f"{place}[{at}]")]
    return [] if then == now else [f"{place}: {then!r} is now {now!r}"]


def lost_from(report, client):
    readings = [(method, then, getattr(client, method)(*given)) for method, given, then in report["readings"]]
    return [gone for method, then, now in readings for gone in lost(then, to_jsonable_python(now), method)]


def test_the_newest_format_has_a_stored_home():
    assert newest_format() in HOMES, "A migration needs one: run `python -m tests.homes.make`, and commit the result."


@pytest.mark.parametrize("number", HOMES)
def test_it_holds_all_that_it_held(number, report, home):
    with contextlib.closing(sqlite3.connect(home / "greenroom.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (number,)
    with Client.connect() as client:
        assert lost_from(report, client) == []
        assert {setting.name: setting.value for setting in client.settings()}["max_tokens"] == 8
        assert "reward_short" in [reward.name for reward in client.rewards()]
        assert [match.conversation.title for match in client.search_conversations("GRÖSSE 4")] == ["Größen"]
        assert [suite.name for suite in client.suites("ada")][:1] == ["held-out"]
        assert {"deploy", "rollback"} <= {entry.action for entry in client.release_history("ada")}
    assert (home / f"greenroom.db.format-{number}").exists() == (number < newest_format())


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.slow] * (min(HOMES) < n < max(HOMES))) for n in HOMES]
)
def test_it_answers_as_it_did_and_its_paused_run_goes_on(number, report):
    with Client.connect() as client:
        for target, prompt, text in report["replies"]:
            assert client.chat(target, prompt, **GREEDY).text == text

        (conversation,) = client.conversations()
        before = client.conversation(conversation.id).turns
        client.chat("ada", "And 5?", conversation=conversation.id, **GREEDY)
        assert client.conversation(conversation.id).turns[:-2] == before

        (paused,) = (client.run(run.run) for run in client.runs() if run.status == "paused")
        ended = client.wait_for_run(client.resume_run(paused.run).run)
        assert (ended.status, ended.version) == ("completed", "v1.0.3"), ended.error
        metrics = client.run(paused.run).metrics
        assert [metric.step for metric in metrics] == list(range(1, 41))
        assert metrics[: paused.step] == paused.metrics, "it began again"
        assert client.chat("ada@v1.0.3", "Hello", **GREEDY).version == "v1.0.3"


@pytest.mark.parametrize("number", [11])
def test_recipes_that_asked_for_unsloth_open_with_no_kernels(number, report, home):
    with contextlib.closing(sqlite3.connect(home / "greenroom.db")) as database, database:
        for table, spelling in (("runs", "unsloth"), ("automation", "Unsloth "), ("cycles", "UNSLOTH")):
            assert database.execute(
                f"UPDATE {table} SET body = json_set(body, '$.recipe.kernels', ?)", [spelling]
            ).rowcount
    with Client.connect() as client:
        assert {client.run(run.run).recipe.kernels for run in client.runs()} == {"none"}
    with contextlib.closing(sqlite3.connect(home / "greenroom.db")) as database:
        assert not [line for line in database.iterdump() if "unsloth" in line.lower()]


@pytest.mark.parametrize("number", [11])
@pytest.mark.parametrize(("stored", "expected"), [("llama-3.1-8b-instant", "openai/gpt-oss-20b"), ("own", "own")])
def test_the_hosted_fallbacks_retired_default_gives_way_to_the_present_one(number, report, home, stored, expected):
    body = json.dumps({"name": "groq", "kind": "hosted", "url": "", "model": stored})
    with contextlib.closing(sqlite3.connect(home / "greenroom.db")) as database, database:
        database.execute("INSERT INTO backends VALUES ('groq', ?)", [body])
    with Client.connect() as client:
        assert {backend.name: backend.model for backend in client.backends()}["groq"] == expected


@pytest.mark.parametrize("number", [1])
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_checkpoint_from_before_hashes_is_used_only_while_it_is_sound(number, name, report, home):
    (checkpoint,) = home.glob("runs/*/checkpoint-*")
    checkpoints, damaged = Checkpoints(checkpoint.parent, 2, set_aside=str), {}
    assert checkpoints.newest(damaged.__setitem__) == checkpoint
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-30])
    assert checkpoints.newest(damaged.__setitem__) is None
    assert list(damaged.values()) == [str(checkpoint)]


@pytest.mark.parametrize("number", [min(HOMES), max(HOMES)])
def test_a_backup_of_it_holds_all_that_it_held(number, report, home, tmp_path):
    with Client.connect() as client:
        assert client.backup(tmp_path / "b.zip").warnings == []
    restore(tmp_path / "b.zip", tmp_path / "other")
    assert len(list(tmp_path.glob("other/runs/*/*/*"))) == len(list(home.glob("runs/*/*/*"))) > 0
    try:
        with Client.connect(tmp_path / "other") as client:
            assert lost_from(report, client) == []
    finally:
        stop_engine(tmp_path / "other")


def test_a_model_folder_keeps_the_fingerprint_that_versions_have_stored(tmp_path):
    """The stored homes name their base by an id, so they would not notice."""
    (tmp_path / "weights").write_bytes(bytes(range(251)) * 50_000)
    assert _fingerprint([tmp_path / "weights"]) == "ec75017d19597dd0a421c7afd01ec81998ea9462"
