"""The version is the best evaluated step, and an ended run leaves no checkpoints."""

import pytest

from greenroom.core.common.json_replies import field_accuracy
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import BenchmarkRequest
from greenroom.core.schema.lineage import made_by
from greenroom.core.training.best_step import Evaluation
from tests.support.rows import chat
from tests.support.runs import at_step, jsonl, overfit, weights_of


def test_an_overfitted_run_gives_its_best_step_whether_or_not_it_was_paused(driver, engine, tmp_path, monkeypatch):
    driver.set(dtype="float32")
    for name in "abc":
        driver.add(name)
    number, held_out = overfit(driver, tmp_path, "a")
    run = driver.wait(number)
    losses = {metric.step: metric.eval_loss for metric in run.metrics if metric.eval_loss}
    assert len(losses) == 10 and run.best_step == min(losses, key=losses.get) < 30
    scored = engine.suites.benchmark(
        BenchmarkRequest(target="a@v1.0.0", dataset=held_out, metric="loss"), OperationContext()
    )
    assert scored.score == pytest.approx(losses[run.best_step], rel=1e-3) == pytest.approx(run.eval_loss, rel=1e-3)
    assert f"step {run.best_step} of 40" in made_by(engine.store.versions.of("a")[0])

    at_step(monkeypatch, 33, lambda: engine.jobs.pause(2))
    assert driver.wait(overfit(driver, tmp_path, "b")[0]).status == "paused"
    assert driver.wait(engine.jobs.resume(2).run).best_step == run.best_step
    assert weights_of(driver, "b") == weights_of(driver, "a")

    assert driver.wait(overfit(driver, tmp_path, "c", load_best_model_at_end=False)[0]).best_step == 40


def test_a_classifier_is_scored_on_its_held_out_rows(driver, tmp_path):
    driver.add("a")
    rows = chat(*((f"{n} {'ab'[n % 2] * 6}", "xy"[n % 2]) for n in range(60)))
    run = driver.train("a", jsonl(tmp_path / "rows.jsonl", rows), max_steps=40, learning_rate=5e-3, num_samples=0)
    scores = {metric.step: metric.eval_score for metric in run.metrics if metric.eval_loss}
    assert run.score == scores[run.best_step] == 1


def evaluation(loss, rights=""):
    return Evaluation({"eval_loss": loss}, [float(mark) for mark in rights])


@pytest.mark.parametrize(
    ("earlier", "last", "wins"),
    [
        (evaluation(4.32), evaluation(6.37), True),
        (evaluation(1.00), evaluation(1.01), False),
        (evaluation(0.2, "11110000"), evaluation(0.9, "11111100"), False),
        (evaluation(0.2, "11111110"), evaluation(0.9, "11111001"), False),
        (evaluation(0.9, "11111111"), evaluation(0.2, "11110000"), True),
        (evaluation(2.0, "0000"), evaluation(5.0, "0000"), True),
        (
            Evaluation({"eval_loss": 0.5, "eval_accuracy": 0.7}),
            Evaluation({"eval_loss": 0.9, "eval_accuracy": 0.8}),
            False,
        ),
        (Evaluation({}, [0.9, 0.8, None, 0.9, 0.7]), Evaluation({}, [0.1, 0.2, 0.9, 0.1, 0.0]), True),
    ],
)
def test_an_earlier_step_wins_only_beyond_noise_and_by_the_score_if_there_is_one(earlier, last, wins):
    assert earlier.is_shown_better(last) == wins


@pytest.mark.parametrize(
    ("reply", "score"),
    [('{"b":2,"a":1}', 1), ('{"a": 1}', 0.5), ('{"a":1,"b":2,"c":3,"d":4}', 0.5), ("{", 0), ("[]", 0)],
)
def test_json_is_scored_by_its_fields(reply, score):
    assert field_accuracy(reply, '{"a": 1, "b": 2}') == score


def test_checkpoints_go_once_a_run_can_no_longer_be_resumed(driver, engine, rows_csv, monkeypatch):
    driver.add("a")
    folder = engine.store.runs.folder
    assert driver.train("a", rows_csv, max_steps=3, save_steps=1, stages=[{}, {}]).status == "completed"
    assert [path.name for path in folder(1).iterdir()] == ["weights"]
    at_step(monkeypatch, 4, lambda: engine.jobs.pause(2))
    assert driver.train("a", rows_csv, max_steps=9, save_steps=1).status == "paused"
    assert sorted(path.name for path in folder(2).iterdir()) == ["checkpoint-3", "checkpoint-4", "weights"]
    engine.jobs.cancel(2)
    assert [path.name for path in folder(2).iterdir()] == ["weights"]
