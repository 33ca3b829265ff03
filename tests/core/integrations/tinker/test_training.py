"""Through the real SDK, against a stand-in that really trains."""

import contextlib
import logging
from statistics import fmean

import pytest

from greenroom.core.client import NewBackend
from greenroom.core.common.errors import ConflictError
from tests.support.aux_models import AuxModels, fair_judge
from tests.support.engines import eventually
from tests.support.runs import ROWS, at_step, jsonl, overfit, play, rollouts_of
from tests.support.tinker import KEY
from tests.support.workers import distance, said

TINKER = {"launcher": "tinker"}
QUICK = {"max_steps": 4, "learning_rate": 1e-3, "num_samples": 0}


def test_the_version_that_comes_home_has_learned_and_the_key_is_nowhere(driver, tinker, rows_csv, caplog):
    caplog.set_level(logging.DEBUG)
    run = driver.train("a", rows_csv, **TINKER, max_steps=20, learning_rate=1e-2, num_samples=1, eval_steps=20)
    assert (run.status, run.device) == ("completed", "Tinker"), said(run)
    assert not driver.engine.monitor.status().bases
    assert run.eval_loss < 0.1 * run.metrics[0].loss
    assert [one.completion for one in rollouts_of(driver, run)] == ["ok"]
    assert driver.chat("a", "item 77").text == "ok" != driver.chat("a@base", "item 77").text
    assert [path.split("/", 3)[3] for path in tinker.saved] == ["weights/step-20"]
    assert tinker.endings == ["success"] and "telemetry" not in tinker.requests
    files = [file for file in driver.engine.store.home.root.rglob("*") if file.is_file()]
    assert KEY not in caplog.text and not any(KEY.encode() in file.read_bytes() for file in files)


def test_every_method_learns_what_it_does_here_stage_after_stage(driver, tmp_path):
    scored = [{"prompt": f"q{n}", "response": text, "reward": len(text)} for n in range(6) for text in ("a", "bb")]
    rows = {"sft": ROWS["sft"], "dpo": ROWS["dpo"], "grpo": scored}
    stages = [{"method": name, "data": driver.dataset(jsonl(tmp_path / f"{name}.jsonl", rows[name]))} for name in rows]
    keys = {**QUICK, "stages": stages, "warmup_steps": 1, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    driver.add("here")
    here, there = (driver.train(n, tmp_path / "sft.jsonl", **keys, **more) for n, more in (("here", {}), ("a", TINKER)))
    assert there.status == "completed", said(there)
    assert distance(driver, "here", "a") < 1e-2
    for name in ("loss", "eval_loss", "learning_rate", "margin", "eval_margin", "reward", "kl"):
        expected = [getattr(metric, name) for metric in here.metrics]
        assert [getattr(metric, name) for metric in there.metrics] == pytest.approx(expected, abs=2e-3), name


def test_a_plug_ins_reward_rises_on_what_tinker_samples(driver, tinker, train_by):
    run = train_by("a", "grpo", **TINKER, max_steps=24, learning_rate=1e-2, max_completion_length=3, eval_steps=24)
    assert run.status == "completed", said(run)
    rewards = [metric.reward for metric in run.metrics]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3, rewards
    assert run.metrics[0].kl == pytest.approx(0, abs=1e-5) and run.metrics[-1].kl > 0.1
    assert run.metrics[-1].eval_reward is not None and set(tinker.losses) == {"importance_sampling"}
    assert len(rollouts_of(driver, run, kind="rollout")) == 24 * 8
    # What Tinker wrote last, greedily, is what the version writes here.
    last = rollouts_of(driver, run, kind="validation", step=24)[0]
    assert driver.chat("a", last.prompt, max_tokens=3).text == last.completion


def test_an_environment_is_played_a_step_ahead_and_judged(driver, tinker):
    with contextlib.ExitStack() as stopping:
        stopping.callback((server := AuxModels(wise=fair_judge)).stop)
        driver.engine.backends.add(NewBackend(name="far", url=server.url))
        driver.add("wise", backends=["far=wise"])
        run = play(driver, **TINKER, rewards=["judge"], judge_model="wise", sync_offset=1, max_steps=3, beta=0)
    assert run.status == "completed", said(run)
    assert [metric.policy_lag for metric in run.metrics] == [0, 1, 1]
    assert tinker.losses == ["importance_sampling", "ppo", "ppo"] and run.metrics[-1].importance_ratio != 1
    assert all(one.rewards.keys() == {"judge", "letters"} and one.transcript for one in rollouts_of(driver, run))


def test_a_pause_and_a_restart_of_the_engine_change_nothing(driver, tinker, train_by, start_engine, monkeypatch):
    keys = {**TINKER, **QUICK, "save_total_limit": 1}
    driver.add("whole")
    train_by("whole", "sft", **keys)
    at_step(monkeypatch, 2, lambda: driver.engine.jobs.pause(2))
    paused = train_by("a", "sft", **keys)
    assert (paused.status, paused.step) == ("paused", 2), said(paused)
    driver.engine.close()
    driver.engine = start_engine()
    driver.engine.jobs.resume(paused.run)
    done = driver.wait(paused.run)
    assert "Resuming from step 2." in said(done) and [metric.step for metric in done.metrics] == [1, 2, 3, 4]
    assert distance(driver, "whole", "a") == 0
    best = min((one for one in done.metrics[:-1] if one.eval_loss), key=lambda metric: metric.eval_loss).step
    assert [path.rpartition("/")[2] for path in tinker.saved] == [f"best-{best}", "step-4"] * 2
    assert tinker.endings == ["success", "interrupted", "success"]


@pytest.mark.parametrize(("method", "request_name"), [("sft", "optim_step"), ("grpo", "asample")])
def test_a_cancel_does_not_wait_for_tinker(driver, tinker, train_by, method, request_name):
    tinker.stalling.add(request_name)
    run = train_by("a", method, wait=False, **TINKER)
    eventually(lambda: request_name in tinker.requests)
    with pytest.raises(ConflictError, match="are at Tinker"):
        driver.chat("a@training")
    driver.engine.jobs.cancel(run)
    assert driver.wait(run).status == "cancelled"
    assert eventually(lambda: tinker.endings) == ["interrupted"]


def test_each_failure_is_explained_and_resumed_from_without_a_step_twice(driver, tinker, train_by):
    def resumed():
        driver.engine.jobs.resume(run.run)
        return driver.wait(run.run)

    tinker.failing = {"create_model": f"No room for {KEY}"}
    run = train_by("a", "sft", **TINKER, **QUICK)
    assert run.error == "Tinker failed: Request failed: No room for [the key]."
    tinker.failing = {"signed": ""}
    assert "could not be downloaded from Tinker (403)" in (error := resumed().error) and "signature" not in error
    tinker.failing = {"load_weights": "No such checkpoint"}
    assert "last 30 days" in resumed().error
    tinker.failing = {}
    assert resumed().status == "completed" and len(tinker.losses) == 4


def test_the_best_step_comes_home_as_it_does_from_a_run_here(driver, tmp_path):
    driver.add("here")
    keys = {"max_steps": 24, "eval_steps": 4}
    here, there = (
        driver.wait(overfit(driver, tmp_path, n, **keys, **more)[0]) for n, more in (("here", {}), ("a", TINKER))
    )
    assert there.best_step == here.best_step < 24, said(there)
    assert distance(driver, "here", "a") < 1e-2
