"""A first version goes live unless it is worse than the base, and is served as it was scored."""

import json
import threading

import pytest

from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import AdapterUpload, DeployRequest
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.evaluation import NewSuite
from greenroom.core.schema.names import Target
from greenroom.core.schema.training import TrainRequest
from greenroom.core.serving.request import GenerationRequest
from tests.support.models import make_adapter
from tests.support.rows import chat, user
from tests.support.runs import jsonl
from tests.support.suites import held_out

GOOD = {"max_steps": 10, "learning_rate": 5e-3}


def live(driver):
    return driver.engine.store.archetypes.get("a").live_version


@pytest.fixture
def own_words(driver, tmp_path):
    """An archetype whose suite holds its base's own replies, which any change can only spoil."""
    driver.set(dtype="float32")
    driver.add("a")
    plain = dict.fromkeys((*range(32), *range(94, 259)), -100)
    rows = []
    for number in range(100, 112):
        question = GenerationRequest(Sampling(temperature=0, max_tokens=8), [user(f"item {number}")], logit_bias=plain)
        rows += chat(
            (f"item {number}", driver.engine.dispatcher.reply(Target("a", None), question, OperationContext()).text)
        )
    dataset = driver.dataset(jsonl(tmp_path / "own.jsonl", rows))
    driver.engine.suites.add("a", NewSuite(name="own", dataset=dataset, metric="loss"), OperationContext())


def test_one_that_is_worse_on_its_held_out_rows_is_held_and_the_next_good_one_goes_live(driver, engine, tmp_path):
    driver.add("a")
    rows = jsonl(tmp_path / "rows.jsonl", chat(*((f"q{n}", "aaaaaaaa") for n in range(20))))
    other = driver.dataset(jsonl(tmp_path / "other.jsonl", chat(*((f"r{n}", "xyzwvuts") for n in range(5)))))
    request = TrainRequest(
        archetype="a", dataset=driver.dataset(rows), validation_dataset=other, recipe=GOOD | {"eval_steps": 10}
    )
    run = driver.wait(engine.jobs.submit(request).run)
    assert (run.status, run.version, live(driver)) == ("completed", "v1.0.0", "base")
    assert "worse than the base" in run.held and engine.releases.history("a")[0].reason == run.held
    assert not engine.releases.deploy("a", DeployRequest(version="v1.0.0"), OperationContext()).deployed

    assert (driver.train("a", rows, **GOOD).held, live(driver)) == (None, "v1.0.1")
    assert engine.releases.deploy("a", DeployRequest(version="v1.0.0", force=True), OperationContext()).deployed


def test_one_that_is_worse_on_a_suite_is_held_even_if_its_benchmark_is_paused(
    driver, engine, own_words, rows_csv, monkeypatch
):
    compare, paused = engine.releases.why_below_base, threading.Event()

    def pause_once(version, task):
        if not paused.is_set():
            paused.set()
            engine.jobs.pause(1)
        return compare(version, task)

    monkeypatch.setattr(engine.releases, "why_below_base", pause_once)
    assert (driver.train("a", rows_csv, **GOOD).status, live(driver)) == ("paused", "base")
    run = driver.wait(engine.jobs.resume(1).run)
    assert (run.status, live(driver), len(engine.store.versions.of("a"))) == ("completed", "base", 1)
    assert "worse than the base. Its loss is" in run.held


def test_an_imported_one_is_held_likewise(driver, engine, own_words, tiny_base, tmp_path):
    folder = make_adapter(tiny_base, tmp_path / "adapter", scale=0.5)
    config = json.loads((folder / "adapter_config.json").read_text())
    upload = AdapterUpload(config=config, weights=driver.upload(folder / "adapter_model.safetensors"))
    assert not engine.releases.take_in(
        lambda deploy_if_first: engine.archetypes.add_version("a", upload, deploy_if_first)
    ).live
    assert "worse than the base" in engine.releases.history("a")[0].reason


def test_one_that_is_better_on_a_suite_goes_live(driver, engine, rows_csv, tmp_path):
    driver.add("a")
    dataset = driver.dataset(held_out(tmp_path / "new.csv", range(100, 103)))
    engine.suites.add("a", NewSuite(name="new", dataset=dataset, metric="loss"), OperationContext())
    assert (driver.train("a", rows_csv, **GOOD).held, live(driver)) == (None, "v1.0.0")


def replies(driver, target="a", temperature=None):
    return {driver.chat(target, "item 7", temperature=temperature, seed=seed).text for seed in range(4)}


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
def test_a_task_with_one_right_answer_is_served_greedily_unless_a_request_says(driver, tmp_path, reply, is_greedy):
    driver.add("a")
    rows = chat(*((f"item {n}", reply(n)) for n in range(12)))
    driver.train("a", jsonl(tmp_path / "rows.jsonl", rows), max_steps=1, validation_split=0, num_samples=0)
    assert (replies(driver) == replies(driver, temperature=0)) == is_greedy
    # Hot, as a closed task has only two replies to choose from.
    assert len(replies(driver, temperature=5)) > 1 and len(replies(driver, "a@base")) > 1


def test_any_version_is_served_greedily_once_a_suite_scores_it_so(driver, engine, tiny_base, tmp_path):
    driver.add("a", adapter=make_adapter(tiny_base, tmp_path / "adapter"))
    assert len(replies(driver)) > 1
    engine.suites.add(
        "a", NewSuite(name="new", dataset=driver.dataset(held_out(tmp_path / "s.csv", [1]))), OperationContext()
    )
    assert replies(driver) == replies(driver, temperature=0)


def test_a_version_may_write_as_much_as_it_was_taught_to(driver, engine, tmp_path):
    driver.add("a")
    driver.train("a", jsonl(tmp_path / "long.jsonl", chat(("q", "word " * 120))), max_steps=1, num_samples=0)
    route, settings = engine.local_backend.resolve(Target("a", None)), engine.settings()
    assert route.sampling_for(Sampling(), settings).max_tokens > 600
    assert route.sampling_for(Sampling(max_tokens=9), settings).max_tokens == 9
    assert route.sampling_for(Sampling(), settings.model_copy(update={"max_tokens": 64})).max_tokens is None
