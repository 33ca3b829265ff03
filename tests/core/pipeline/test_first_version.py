"""A first version goes live unless it is worse than the base, and is served as it was scored."""

import json
import threading

import pytest

from greenroom.core.schema.archetypes import AdapterUpload, DeployRequest
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.names import Target
from greenroom.core.schema.suites import NewSuite
from greenroom.core.schema.task import Task
from greenroom.core.schema.training import TrainRequest
from greenroom.core.serving.question import Question
from tests.support.models import make_adapter
from tests.support.rows import chat, user
from tests.support.runs import jsonl
from tests.support.suites import held_out

GOOD = {"max_steps": 10, "learning_rate": 5e-3}


def live(hand):
    return hand.engine.store.archetypes.get("a").live_version


@pytest.fixture
def own_words(hand, tmp_path):
    """An archetype whose suite holds its base's own replies, which any change can only spoil."""
    hand.set(dtype="float32")
    hand.add("a")
    plain = dict.fromkeys((*range(32), *range(94, 259)), -100)
    rows = []
    for number in range(100, 112):
        question = Question(Sampling(temperature=0, max_tokens=8), [user(f"item {number}")], logit_bias=plain)
        rows += chat((f"item {number}", hand.engine.dispatcher.reply(Target("a", None), question, Task()).text))
    dataset = hand.dataset(jsonl(tmp_path / "own.jsonl", rows))
    hand.engine.suites.add("a", NewSuite(name="own", dataset=dataset, metric="loss"), Task())


def test_one_that_is_worse_on_its_held_out_rows_is_held_and_the_next_good_one_goes_live(hand, engine, tmp_path):
    hand.add("a")
    rows = jsonl(tmp_path / "rows.jsonl", chat(*((f"q{n}", "aaaaaaaa") for n in range(20))))
    other = hand.dataset(jsonl(tmp_path / "other.jsonl", chat(*((f"r{n}", "xyzwvuts") for n in range(5)))))
    request = TrainRequest(
        archetype="a", dataset=hand.dataset(rows), validation_dataset=other, recipe=GOOD | {"eval_steps": 10}
    )
    run = hand.wait(engine.jobs.submit(request).run)
    assert (run.status, run.version, live(hand)) == ("completed", "v1.0.0", "base")
    assert "worse than the base" in run.held and engine.releases.history("a")[0].reason == run.held
    assert not engine.releases.deploy("a", DeployRequest(version="v1.0.0"), Task()).deployed

    assert (hand.train("a", rows, **GOOD).held, live(hand)) == (None, "v1.0.1")
    assert engine.releases.deploy("a", DeployRequest(version="v1.0.0", force=True), Task()).deployed


def test_one_that_is_worse_on_a_suite_is_held_even_if_its_benchmark_is_paused(
    hand, engine, own_words, rows_csv, monkeypatch
):
    compare, paused = engine.releases.why_below_base, threading.Event()

    def pause_once(version, task):
        if not paused.is_set():
            paused.set()
            engine.jobs.pause(1)
        return compare(version, task)

    monkeypatch.setattr(engine.releases, "why_below_base", pause_once)
    assert (hand.train("a", rows_csv, **GOOD).status, live(hand)) == ("paused", "base")
    run = hand.wait(engine.jobs.resume(1).run)
    assert (run.status, live(hand), len(engine.store.versions.of("a"))) == ("completed", "base", 1)
    assert "worse than the base. Its loss is" in run.held


def test_an_imported_one_is_held_likewise(hand, engine, own_words, tiny_base, tmp_path):
    folder = make_adapter(tiny_base, tmp_path / "adapter", scale=0.5)
    config = json.loads((folder / "adapter_config.json").read_text())
    upload = AdapterUpload(config=config, weights=hand.upload(folder / "adapter_model.safetensors"))
    assert not engine.releases.take_in(lambda welcome: engine.cast.add_version("a", upload, welcome)).live
    assert "worse than the base" in engine.releases.history("a")[0].reason


def test_one_that_is_better_on_a_suite_goes_live(hand, engine, rows_csv, tmp_path):
    hand.add("a")
    dataset = hand.dataset(held_out(tmp_path / "new.csv", range(100, 103)))
    engine.suites.add("a", NewSuite(name="new", dataset=dataset, metric="loss"), Task())
    assert (hand.train("a", rows_csv, **GOOD).held, live(hand)) == (None, "v1.0.0")


def replies(hand, target="a", temperature=None):
    return {hand.chat(target, "item 7", temperature=temperature, seed=seed).text for seed in range(4)}


@pytest.mark.parametrize(
    ("reply", "is_greedy"),
    [
        (lambda n: "ab"[n % 2], True),
        (lambda n: str(n * 7), True),
        (lambda n: json.dumps({"name": f"one two three four {n}"}), True),
        (lambda n: f"Half of it is {n}, so twice that.\n#### {2 * n}", True),
        (lambda n: f"Once upon a time there were {n} bears.", False),
    ],
    ids=["labels", "numbers", "json", "worked sums", "stories"],
)
def test_a_task_with_one_right_answer_is_served_greedily_unless_a_request_says(hand, tmp_path, reply, is_greedy):
    hand.add("a")
    rows = chat(*((f"item {n}", reply(n)) for n in range(12)))
    hand.train("a", jsonl(tmp_path / "rows.jsonl", rows), max_steps=1, validation_split=0, num_samples=0)
    assert (replies(hand) == replies(hand, temperature=0)) == is_greedy
    assert len(replies(hand, temperature=1)) > 1 and len(replies(hand, "a@base")) > 1


def test_any_version_is_served_greedily_once_a_suite_scores_it_so(hand, engine, tiny_base, tmp_path):
    hand.add("a", adapter=make_adapter(tiny_base, tmp_path / "adapter"))
    assert len(replies(hand)) > 1
    engine.suites.add("a", NewSuite(name="new", dataset=hand.dataset(held_out(tmp_path / "s.csv", [1]))), Task())
    assert replies(hand) == replies(hand, temperature=0)


def test_a_version_may_write_as_much_as_it_was_taught_to(hand, engine, tmp_path):
    hand.add("a")
    hand.train("a", jsonl(tmp_path / "long.jsonl", chat(("q", "word " * 120))), max_steps=1, num_samples=0)
    route, settings = engine.router.resolve(Target("a", None)), engine.settings()
    assert route.sampling_for(Sampling(), settings).max_tokens > 600
    assert route.sampling_for(Sampling(max_tokens=9), settings).max_tokens == 9
    assert route.sampling_for(Sampling(), settings.model_copy(update={"max_tokens": 64})).max_tokens is None
