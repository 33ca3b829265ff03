"""Going down an archetype's list: retries, probes, and what a reply may claim."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from greenroom.core.common.errors import CancelledError, ConflictError, InvalidInputError, UnavailableError
from greenroom.core.common.operation import Progress, TextDelta
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.backends import BackendChanges
from greenroom.core.schema.chat import Reply
from greenroom.core.serving.backends import server as servers
from greenroom.core.serving.backends.http import seconds_until
from tests.support.engines import eventually
from tests.support.models import make_adapter
from tests.support.servers import DROP, HANG, Refusal, piece, saying


def waits(caller):
    return [news.message for news in caller.told if isinstance(news, Progress)]


def test_a_failure_that_may_pass_is_tried_again_after_the_wait_asked_for(remote_server, caller):
    remote_server.script.extend([Refusal(429, retry_after="0.1"), [DROP]])
    assert caller.ask("ada").fallback is None
    assert waits(caller)[0] == "Waiting 0.1 s for far, which answered 429"
    assert len(remote_server.bodies("completions")) == 3


def test_retries_are_bounded_and_the_next_backend_says_why_it_answers(remote_server, spare, caller):
    remote_server.script.extend([Refusal(503, "Overloaded.", "0")] * 4)
    reply = caller.ask("bob")
    assert (reply.backend, reply.text, len(remote_server.script)) == ("spare", "I am spare.gguf", 1)
    assert reply.fallback.startswith(
        f"spare answers in place of far. far at {remote_server.url}/v1 answered 503: Overloaded."
    )
    assert [news.fallback for news in caller.told if isinstance(news, Reply)] == [reply.fallback]


def test_a_long_retry_after_keeps_every_request_away_until_it_ends(remote_server, spare, caller):
    remote_server.script.append(Refusal(429, retry_after="3600"))
    assert "Try again in 1 h" in caller.ask("bob").fallback
    with pytest.raises(UnavailableError, match="far asked not to be called for another"):
        caller.ask("ada")
    assert (len(remote_server.bodies("completions")), caller.health("far").state) == (1, "busy")
    caller.ahead = 3601
    assert caller.ask("bob").backend == "far"


def test_retry_after_is_seconds_or_a_date():
    headers = ["2", formatdate(1_000_090, usegmt=True), formatdate(5, usegmt=True), "soon", "", "nan"]
    assert [seconds_until(header, 1_000_000) for header in headers] == [2, 90, 0, None, None, None]


def test_a_wait_to_try_again_can_be_cancelled(remote_server, caller):
    caller.engine.backends.edit("far", BackendChanges(timeout_seconds=3600))
    remote_server.script.append(Refusal(429, retry_after="3000"))
    with pytest.raises(CancelledError):
        caller.ask("ada", on=lambda task, _: task.stop.set())
    assert len(remote_server.bodies("completions")) == 1


def test_a_silent_server_times_out_once_and_is_then_passed_over(remote_server, spare, caller, monkeypatch):
    monkeypatch.setattr(servers, "DOWN_SECONDS", 3600)
    caller.engine.backends.edit("far", BackendChanges(timeout_seconds=0.5))
    remote_server.script.append([HANG])
    assert ["was silent for 0.5 s" in caller.ask("bob").fallback for _ in range(2)] == [True, True]
    assert len(remote_server.bodies("completions")) == 1


def test_a_request_waits_its_turn_on_a_server_that_is_answering_others(remote_server, caller):
    gates, heard = [threading.Event() for _ in range(5)], threading.Semaphore(0)
    remote_server.script.extend(
        [[gates[-1], *saying("Queued")], [*(s for g in gates for s in (piece(content="."), g)), *saying()]]
    )
    with ThreadPoolExecutor(2) as threads:
        queued = threads.submit(caller.ask, "ada")
        eventually(lambda: len(remote_server.script) == 1)
        threads.submit(caller.ask, "ada", on=lambda _, news: isinstance(news, TextDelta) and heard.release())
        for gate in gates:
            assert heard.acquire(timeout=60)
            # Ten seconds between the other's pieces, and fifty in all, against a time-out of thirty.
            caller.ahead += 10
            caller.engine.backends.probe("far")
            gate.set()
    assert queued.result().text == "Queued"


def test_a_probe_holds_until_it_expires_or_is_reset(remote_server, spare, caller, monkeypatch):
    monkeypatch.setattr(servers, "DOWN_SECONDS", 3600)
    for revive in (lambda: caller.engine.backends.probe("far"), lambda: setattr(caller, "ahead", 3601)):
        remote_server.stop()
        assert "cannot be reached: the connection was refused" in caller.ask("bob").fallback
        remote_server.start()
        assert (caller.ask("bob").backend, caller.health("far").state) == ("spare", "down")
        revive()
        eventually(lambda: caller.health("far").state == "up")
        assert caller.ask("bob").backend == "far"
    notes = [note.message for note in caller.engine.store.events.recent(50)]
    assert notes.count("far is up again.") == 2


def test_the_last_backend_is_probed_again_before_a_request_is_refused(remote_server, caller):
    remote_server.stop()
    with pytest.raises(UnavailableError, match="cannot be reached"):
        caller.ask("ada")
    remote_server.start()
    assert caller.ask("ada").backend == "far"


@pytest.mark.parametrize(
    ("listing", "problem"),
    [
        ([HANG], "did not answer within 1 s"),
        ("<html>", "did not list its models"),
        (Refusal(503, "Loading"), "Loading"),
    ],
)
def test_a_probe_says_what_is_wrong(remote_server, caller, monkeypatch, listing, problem):
    monkeypatch.setattr(servers, "PROBE_SECONDS", 1)
    remote_server.listing = listing
    (found,) = caller.engine.backends.probe("far")
    assert (found.state, problem in found.problem) == ("down", True)


def test_when_no_backend_can_answer_each_gives_its_reason(remote_server, spare, caller):
    remote_server.script.extend([Refusal(400, "Too long.")] * 2)
    spare.script.append(Refusal(400, "No grammar."))
    with pytest.raises(InvalidInputError, match="far refused the request: Too long. spare refused .*No grammar"):
        caller.ask("bob")
    caller.engine.backends.edit("spare", BackendChanges(enabled=False))
    with pytest.raises(UnavailableError, match="No backend of bob can answer. .*Too long. spare is off"):
        caller.ask("bob")


def test_a_server_with_several_models_must_be_told_which(caller, stand_in):
    ollama = stand_in("qwen3:4b", "llama3:latest")
    caller.backend("ollama", ollama)
    for name, entry in {"a": "ollama", "b": "ollama=llama3", "c": "ollama=gemma"}.items():
        caller.archetype(name, entry)
    with pytest.raises(UnavailableError, match="several models: qwen3:4b, llama3:latest"):
        caller.ask("a")
    with pytest.raises(UnavailableError, match="has no model gemma"):
        caller.ask("c")
    ollama.models.append({"id": "gemma"})
    caller.engine.backends.edit("ollama", BackendChanges(model="qwen3:4b"))
    assert [caller.ask(name).model for name in "abc"] == ["qwen3:4b", "llama3:latest", "gemma"]


def test_a_server_without_adapters_never_passes_for_a_version(remote_server, caller, driver, tiny_base, tmp_path):
    driver.add("cy", adapter=make_adapter(tiny_base, tmp_path / "lora"), backends=["far", "local"])
    bare, named = caller.ask("cy"), caller.ask("cy@v1.0.0")
    assert (bare.backend, bare.version, bare.adapter_sha256) == ("far", "base", None)
    assert "answers in place of cy@v1.0.0" in bare.fallback
    assert (named.backend, named.version) == ("local", "v1.0.0")
    assert "far cannot load adapters" in named.fallback

    caller.engine.archetypes.edit("cy", ArchetypeChanges(backends=["far"]))
    assert driver.loaded() == []
    with pytest.raises(UnavailableError, match="cannot serve cy@v1.0.0"):
        caller.ask("cy@v1.0.0")
    with pytest.raises(ConflictError, match="has no pin"):
        driver.load("cy", pin=True)
    assert (driver.load("cy").backend, len(remote_server.bodies("completions"))) == ("far", 1)


def test_the_weights_of_a_running_job_answer_only_here(remote_server, caller, driver, rows_csv):
    driver.add("cy", backends=["far"])
    run = driver.start("cy", rows_csv, max_steps=100_000)
    eventually(lambda: "cy" in caller.engine.local_backend.in_training)
    reply = caller.ask("cy@training")
    assert (reply.backend, reply.run, remote_server.bodies("completions")) == ("local", run, [])


def test_a_local_failure_falls_over_but_a_mistake_is_not_sent_on(remote_server, caller, driver, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    driver.add("cy", base=base, backends=["local", "far"])
    with pytest.raises(InvalidInputError, match="tokens long"):
        caller.ask("cy", "long " * 1000)
    assert remote_server.bodies("completions") == []
    shutil.rmtree(base)
    assert caller.ask("cy").fallback.startswith(
        f"far answers in place of local. local: The model folder {base} is gone"
    )
