"""Sweeps: weak runs stop early, and only the winner becomes a version."""

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.sweeps import SweepRequest
from tests.support.labelled import QUICK, as_csv, labelled
from tests.support.runs import at_step, weights_of

RATES = [1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 1e30]


@pytest.fixture
def request_of(driver, tmp_path):
    driver.add("a")
    dataset = driver.dataset(as_csv(tmp_path / "rows.csv", labelled(40)))
    return lambda tries, **keys: SweepRequest(archetype="a", dataset=dataset, tries=tries, recipe=QUICK | keys)


def swept(driver, request):
    return driver.engine.jobs.wait_for_sweep(driver.engine.jobs.submit_sweep(request).sweep, OperationContext())


def test_six_rates_take_half_the_steps_one_load_and_make_the_version_that_the_best_would_alone(
    driver, request_of, tmp_path
):
    sweep = swept(driver, request_of({"learning_rate": RATES}))
    assert [one.steps for one in sweep.runs[:5]] == [8, 8, 14, 40, 40]
    assert sum(one.steps for one in sweep.runs) <= 6 * 40 / 2
    assert [one.status for one in sweep.runs] == ["pruned"] * 4 + ["completed", "pruned"]
    assert (sweep.status, sweep.best.run, sweep.runs[4].score) == ("completed", sweep.runs[4].run, 1)
    store = driver.engine.store
    (version,) = store.archetypes.get("a").versions
    assert (version.version, version.provenance.picked_from) == (sweep.best.version, 6)
    assert sum("tiny-llama" in message and "@" not in message for message in driver.activity("load")) == 1
    assert [store.runs.folder(one.run).exists() for one in sweep.runs] == [False] * 4 + [True, False]
    assert store.runs.get(sweep.best.run).name == "learning_rate=0.01"
    driver.add("alone")
    driver.train("alone", tmp_path / "rows.csv", **QUICK)
    assert weights_of(driver, "alone") == version.sha256


@pytest.mark.parametrize("way", ["a run's resume", "asking again"])
def test_it_survives_a_restart(driver, request_of, monkeypatch, way):
    request, old = request_of({"learning_rate": [1e-4, 1e-3, 1e-2]}, max_steps=20), driver.engine
    at_step(monkeypatch, 6, lambda: old.jobs._job.halt("interrupted"))
    at_step(monkeypatch, 5, lambda: setattr(old.jobs, "_closed", True))
    number = old.jobs.submit_sweep(request).sweep
    old.jobs._thread.join()
    old.close()
    driver.engine = engine = Engine(old.store.home)
    try:
        stopped = engine.store.sweeps.get(number)
        assert (stopped.status, [one.status for one in stopped.runs]) == (
            "paused",
            ["pruned", "interrupted", "interrupted"],
        )
        engine.jobs.resume(stopped.runs[2].run) if way == "a run's resume" else engine.jobs.submit_sweep(request)
        ended = engine.jobs.wait_for_sweep(number, OperationContext())
        assert (ended.best.run, [one.steps for one in ended.runs], len(engine.store.sweeps.all())) == (
            3,
            [4, 20, 20],
            1,
        )
    finally:
        engine.close()


def test_pausing_one_run_pauses_all_and_cancelling_one_leaves_the_rest(driver, request_of, monkeypatch):
    jobs = driver.engine.jobs
    at_step(monkeypatch, 1, lambda: jobs.pause(1))
    paused = swept(driver, request_of({"seed": [1, 2, 3]}, max_steps=10))
    assert (paused.status, {one.status for one in paused.runs}) == ("paused", {"paused"})
    jobs.cancel(2)
    ended = jobs.wait_for_sweep(jobs.resume_sweep(paused.sweep).sweep, OperationContext())
    assert sorted(one.status for one in ended.runs) == ["cancelled", "completed", "pruned"]
    # Whatever their seeds, they are scored on the same rows.
    assert driver.engine.store.runs.setup(1).splits == driver.engine.store.runs.setup(3).splits


def test_cancelled_it_makes_no_version(driver, request_of, monkeypatch):
    at_step(monkeypatch, 3, lambda: driver.engine.jobs.cancel_sweep(1))
    sweep = swept(driver, request_of({}, max_steps=10, learning_rate=None))
    assert [one.settings["learning_rate"] for one in sweep.runs] == [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3]
    assert (sweep.status, sweep.best, driver.engine.store.archetypes.get("a").versions) == ("cancelled", None, [])


def test_if_every_run_fails_it_gives_the_cause(driver, request_of):
    sweep = swept(driver, request_of({"learning_rate": [1e30, 2e30]}, warmup_steps=0))
    assert (sweep.status, "Lower the learning rate" in sweep.error) == ("failed", True)


def test_the_winner_alone_is_refit(driver, request_of):
    sweep = swept(driver, request_of({"lora_r": [2, 4]}, max_steps=5, refit=True))
    assert sorted(one.steps for one in sweep.runs) == [5, 5 + 20]
    assert driver.engine.store.archetypes.get("a").versions[0].before_refit


@pytest.mark.parametrize(
    ("tries", "keys", "message"),
    [
        ({"learning_rat": [1, 2]}, {}, "Did you mean 'learning_rate'"),
        ({"learning_rate": [1e-3, "fast"]}, {}, "learning_rate"),
        ({"learning_rate": [1e-3, 1e-3]}, {}, "from 2 to 64"),
        ({"seed": list(range(10**4)), "lora_r": [1, 2]}, {}, "20,000 runs"),
        ({"validation_split": [0.1, 0.2]}, {}, "scored in different ways"),
        ({"seed": [1, 2]}, {"validation_split": 0}, "these have none"),
    ],
)
def test_a_mistake_queues_nothing(driver, request_of, tries, keys, message):
    with pytest.raises(InvalidInputError, match=message):
        driver.engine.jobs.submit_sweep(request_of(tries, **keys))
    assert driver.engine.store.runs.all() == driver.engine.store.sweeps.all() == []
