"""The explorer and the trainer together: storage, syncing, and the death of either."""

import gc
import itertools
import threading
import weakref

import pytest

from greenroom.core.rollouts.group import GroupRollout
from greenroom.core.rollouts.synchronizer import Synchronizer
from greenroom.core.schema.training import TrainRequest
from greenroom.core.training.trainers.mixin import TrainerMixin
from tests.support.engines import eventually
from tests.support.models import make_base
from tests.support.runs import at_step, jsonl, play, plug_in, rollouts_of, tensors_of


def no_role_is_left():
    return eventually(
        lambda: not [thread for thread in threading.enumerate() if thread.name in ("explorer", "episode")]
    )


@pytest.fixture(autouse=True)
def archetype(driver):
    driver.set(dtype="float32")
    driver.add("a")


@pytest.mark.parametrize("style", ["fixed", "Dynamic_By_Explorer", "dynamic_by_trainer"])
def test_every_storage_and_method_keeps_to_the_styles_bound(driver, style):
    learned = []
    for storage, method in itertools.product(("queue", "SQL", "file"), ("memory", "offline")):
        keys = {"storage_type": storage, "sync_method": method, "sync_style": style, "sync_interval": 2}
        run = play(driver, max_steps=6, sync_offset=1, max_staleness=2, environment_options={"turns": 1}, **keys)
        lags = [metric.policy_lag for metric in run.metrics]
        assert (run.error, run.episodes) == (None, run.budget.episodes) and 0 < max(lags) <= 2
        assert all((metric.importance_ratio is None) == (metric.policy_lag == 0) for metric in run.metrics)
        assert style != "fixed" or lags == [0, 1, 2, 1, 2, 1]
        assert not (driver.engine.store.runs.folder(run.run) / "weights").exists()
        learned.append(tensors_of(driver, "a"))
    if style == "fixed":
        assert all((other[name] - learned[0][name]).abs().max() < 1e-3 for other in learned for name in other)
    assert no_role_is_left()


def test_with_an_offset_a_batch_begins_while_the_one_before_is_waiting(driver, monkeypatch):
    both, original = threading.Barrier(2, timeout=60), GroupRollout.play
    monkeypatch.setattr(GroupRollout, "play", lambda *arguments: (both.wait(), original(*arguments))[1])
    run = play(driver, max_steps=4, sync_offset=1)
    assert (run.error, [metric.policy_lag for metric in run.metrics]) == (None, [0, 1, 1, 1])


def test_with_an_offset_the_next_batch_is_played_during_the_step(driver, monkeypatch):
    runs, update, depths = driver.engine.store.runs, TrainerMixin.before_update, []

    def wait_for_the_explorer(trainer):
        if trainer.state.global_step < 2:
            depths.append(eventually(lambda: runs.all()[0].exploration.buffer_depth))
            eventually(lambda: runs.all()[0].exploration.explorer in ("waiting_sync", "stopped"))
        update(trainer)

    monkeypatch.setattr(TrainerMixin, "before_update", wait_for_the_explorer)
    assert (play(driver, max_steps=3, sync_offset=1).error, depths) == (None, [1, 1])


@pytest.mark.parametrize("style", ["fixed", "dynamic_by_explorer", "dynamic_by_trainer"])
@pytest.mark.parametrize("victim", [(GroupRollout, "play"), (TrainerMixin, "before_update"), (Synchronizer, "put")])
def test_the_death_of_either_role_ends_the_run_and_the_other(driver, monkeypatch, style, victim):
    original, calls = getattr(*victim), itertools.count(1)

    def dying(*arguments):
        if next(calls) == 3:
            raise RuntimeError("struck by lightning")
        return original(*arguments)

    monkeypatch.setattr(*victim, dying)
    run = play(driver, max_steps=50, sync_style=style, sync_offset=1, save_steps=1)
    assert (run.status, run.step) == ("failed", 2) and "struck by lightning" in run.error
    assert no_role_is_left() and not driver.engine.monitor.status().bases[0].busy


@pytest.mark.parametrize(("storage", "kept"), [("queue", False), ("sql", True), ("file", True)])
def test_experience_on_disk_outlasts_a_pause(driver, monkeypatch, storage, kept):
    runs, played, original = driver.engine.store.runs, [], GroupRollout.play
    monkeypatch.setattr(GroupRollout, "play", lambda *arguments: played.append(arguments[-1]) or original(*arguments))

    def pause():
        eventually(lambda: runs.all()[0].exploration.buffer_depth)
        driver.engine.jobs.pause(runs.all()[0].run)

    at_step(monkeypatch, 2, pause)
    run = play(driver, storage_type=storage, sync_offset=1)
    assert (run.status, run.step) == ("paused", 2) and no_role_is_left()
    run = driver.wait(driver.engine.jobs.resume(run.run).run)
    assert (run.status, run.episodes, played.count(3)) == ("completed", run.budget.episodes, 1 if kept else 2)


def test_an_environment_that_hangs_cannot_keep_a_run_from_being_cancelled(driver):
    with driver.busy("a") as (resident, _):
        model = weakref.ref(resident.stage.weights.model.lm_head.weight.untyped_storage())
    del resident, _
    run = play(driver, wait=False, environment_options={"seconds": 4, "turns": 1000}, max_turns=1000)
    eventually(lambda: any(thread.name == "episode" for thread in threading.enumerate()))
    driver.engine.jobs.cancel(run)
    assert driver.wait(run).status == "cancelled" and not driver.engine.model_manager.unload(None).busy
    # Threads that are just ending may outlast the unload's own collection. The stuck ones sleep for longer than this.
    assert eventually(lambda: gc.collect() >= 0 and model() is None, seconds=3) and no_role_is_left()


def test_a_judge_on_another_base_is_loaded_first_and_stays_for_the_run(driver, tmp_path, monkeypatch):
    driver.add("umpire", make_base(tmp_path / "other", seed=1, max_position_embeddings=16000))
    recipes = (
        {"method": "grpo", "environment": "market", "rewards": ["judge"], "judge_model": n} for n in ("a", "umpire")
    )
    own, other = (driver.engine.jobs.plan(TrainRequest(archetype="a", recipe=recipe)).fit for recipe in recipes)
    assert other.needed_bytes > own.needed_bytes + own.weight_bytes
    busy = []
    at_step(monkeypatch, 1, lambda: busy.extend(driver.engine.model_manager.unload(None).busy))
    run = play(driver, max_steps=2, sync_offset=1, rewards=["judge"], judge_model="umpire", num_generations=2)
    assert run.error is None and "umpire@base" in busy and run.spent.calls >= 4
    assert any(finding.code == "weak_judge" for finding in run.findings)
    assert all(rollout.explanation is not None and "judge" in rollout.rewards for rollout in rollouts_of(driver, run))


def test_the_selector_rests_tasks_that_give_no_signal(driver, tmp_path):
    source = """
def reward_some(prompts, completion_ids, **_):
    return [sum(ids) * ("live" in prompt[-1]["content"]) for prompt, ids in zip(prompts, completion_ids)]
"""
    plug_in(driver.engine.store.home.root, source)
    tasks = jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"{kind} {n}"} for kind in ("live", "dead") for n in range(2)])
    shares = {}
    for selector in ("shuffle", "signal"):
        keys = {"environment": None, "rewards": ["reward_some"], "task_selector": selector, "learning_rate": 1e-6}
        run = play(driver, data=tasks, max_steps=12, **keys)
        assert run.episodes == run.budget.episodes == 96
        shares[selector] = sum("dead" in rollout.prompt for rollout in rollouts_of(driver, run)) / 96
    assert shares["shuffle"] == 0.5 and 0 < shares["signal"] <= 0.25


@pytest.mark.parametrize("keys", [{}, {"sync_offset": 1}, {"sync_offset": 2, "storage_type": "file"}])
def test_a_resumed_selector_chooses_as_an_uninterrupted_one(driver, tmp_path, monkeypatch, keys):
    source = """
def reward_some(prompts, **_):
    return [place * ("live" in prompt[-1]["content"]) for place, prompt in enumerate(prompts)]
"""
    plug_in(driver.engine.store.home.root, source)
    tasks = jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"{kind} {n}"} for kind in ("live", "dead") for n in range(3)])
    recipe = {"environment": None, "rewards": ["reward_some"], "task_selector": "signal", "max_steps": 9, **keys}
    whole = play(driver, data=tasks, **recipe)
    at_step(monkeypatch, 4, lambda: driver.engine.jobs.pause(whole.run + 1))
    assert play(driver, data=tasks, **recipe).status == "paused"
    resumed = driver.wait(driver.engine.jobs.resume(whole.run + 1).run)
    first, second = ([(one.step, one.prompt) for one in rollouts_of(driver, run)] for run in (whole, resumed))
    assert resumed.status == "completed" and first == second
    if not keys:
        assert len({version.sha256 for version in driver.engine.store.versions.of("a")}) == 1
