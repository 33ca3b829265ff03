"""A run's checkpoints as users meet them, and stopping early."""

import pytest

from greenroom.core.common.errors import NotFoundError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.lineage import made_by
from greenroom.core.schema.training import TrainRequest
from greenroom.core.services.storage.disk import disk_usage, prune
from greenroom.core.training.publishing import keep_checkpoint
from tests.support.labelled import QUICK, as_csv, labelled
from tests.support.runs import at_step, overfit, weights_of


def test_the_best_and_the_newest_are_listed_and_one_can_be_asked_and_kept(driver, tmp_path):
    driver.add("a")
    run = driver.wait(overfit(driver, tmp_path, "a", eval_steps=4)[0])
    losses = {metric.step: metric.eval_loss for metric in run.metrics if metric.eval_loss}
    best, second = sorted(losses, key=losses.get)[:2]
    assert {one.step: one.eval_loss for one in run.checkpoints} == {step: losses[step] for step in (best, second, 40)}
    assert len(list(driver.engine.store.runs.weights_folder(run.run).iterdir())) == 3

    asked = driver.chat(f"a@run{run.run}-step40")
    assert (asked.run, asked.step, driver.loaded()) == (run.run, 40, [])
    kept = keep_checkpoint(driver.engine.training_services, run.run, 40)
    assert (kept.version, kept.live, made_by(kept)) == ("v1.0.1", False, "SFT, 40 steps on 8 rows of 10.jsonl")
    assert driver.chat("a@v1.0.1").text == asked.text != driver.chat("a@v1.0.0").text
    # The run's own version has the best step's weights, and asking twice makes one version.
    assert [keep_checkpoint(driver.engine.training_services, run.run, step).version for step in (best, 40)] == [
        "v1.0.0",
        "v1.0.1",
    ]
    with pytest.raises(NotFoundError, match="no checkpoint of step 3. It has .*40"):
        driver.chat(f"a@run{run.run}-step3")
    driver.add("b")
    with pytest.raises(NotFoundError, match="did not train b"):
        driver.chat(f"b@run{run.run}-step40")


def test_a_cancelled_runs_best_step_can_still_be_kept(driver, tmp_path, monkeypatch):
    driver.add("a")
    at_step(monkeypatch, 25, lambda: driver.engine.jobs.cancel(1))
    run = driver.train("a", as_csv(tmp_path / "rows.csv", labelled(10)), **QUICK)
    kept = keep_checkpoint(driver.engine.training_services, run.run, 20)
    assert (run.status, kept.live, kept.sampling.closed.labels) == ("cancelled", True, ["blue", "green", "red"])
    assert "step 20 of 40" in made_by(kept)


def test_only_the_last_three_runs_keep_theirs_and_pruning_unlists_them(driver, rows_csv):
    driver.add("a")
    store = driver.engine.store
    for _ in range(4):
        driver.train("a", rows_csv, max_steps=1, num_samples=0)
    assert [(bool(run.checkpoints), store.runs.weights_folder(run.run).exists()) for run in store.runs.all()] == [
        (True, True)
    ] * 3 + [(False, False)]
    prune(store, [entry.id for entry in disk_usage(store).prunable], OperationContext())
    assert not any(run.checkpoints for run in store.runs.all())


def test_a_run_stops_when_nothing_improves_and_keeps_its_best_step(driver, tmp_path):
    driver.add("a")
    run = driver.wait(overfit(driver, tmp_path, "a", eval_steps=2, max_steps=200, early_stopping_patience=3)[0])
    assert (run.status, run.step, run.version) == ("completed", run.best_step + 6, "v1.0.0")
    assert any(f"stopped early at step {run.step}" in line.text for line in run.log)


def test_paused_in_the_evaluation_that_stops_it_it_takes_no_further_step(driver, tmp_path, monkeypatch):
    keys = {"eval_steps": 2, "max_steps": 200, "early_stopping_patience": 1, "load_best_model_at_end": False}
    for name in "ab":
        driver.add(name)
    whole = driver.wait(overfit(driver, tmp_path, "a", **keys)[0])
    at_step(monkeypatch, whole.step, lambda: driver.engine.jobs.pause(2))
    assert driver.wait(overfit(driver, tmp_path, "b", **keys)[0]).status == "paused"
    resumed = driver.wait(driver.engine.jobs.resume(2).run)
    assert (resumed.step, weights_of(driver, "b")) == (whole.step, weights_of(driver, "a"))


def test_only_a_run_of_automatic_length_stops_by_itself(driver, rows_csv):
    driver.add("a")
    for keys, stops in (({}, True), ({"max_steps": 50}, False), ({"num_train_epochs": 2}, False)):
        plan = driver.engine.jobs.plan(TrainRequest(archetype="a", dataset=driver.dataset(rows_csv), recipe=keys))
        assert any("with no gain" in note for note in plan.notes) == stops
