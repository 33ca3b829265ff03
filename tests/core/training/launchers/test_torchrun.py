import contextlib

import psutil
import pytest

from greenroom.core.client import Client, NewBackend
from tests.support.aux_models import AuxModels, fair_judge
from tests.support.engines import eventually, kill_engine
from tests.support.runs import jsonl, play, plug_in, rollouts_of
from tests.support.workers import Gate, distance, is_gone, said, three_stages

TWO = {"launcher": "torchrun", "workers": 2}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def gate(driver, tmp_path):
    return Gate(driver.engine.store.home.root, tmp_path / "gate")


def reserved(driver):
    return driver.engine.monitor.status().devices[-1].owners["job"]


@pytest.mark.slow
def test_two_ranks_learn_what_one_process_does_by_every_method(driver, tmp_path, rows_csv):
    driver.add("one"), driver.add("two")
    alone = driver.train("one", rows_csv, **three_stages(driver, tmp_path, 8))
    shared = driver.train("two", rows_csv, **three_stages(driver, tmp_path, 4, **TWO))
    assert shared.status == "completed", said(shared)
    assert distance(driver, "one", "two") < 1e-3
    for name in ("loss", "eval_loss", "reward", "eval_reward", "grad_norm", "accuracy"):
        expected = [getattr(metric, name) for metric in alone.metrics]
        assert [getattr(metric, name) for metric in shared.metrics] == pytest.approx(expected, abs=1e-4)
    texts = [[(one.kind, one.group, one.completion) for one in rollouts_of(driver, run)] for run in (alone, shared)]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_a_killed_rank_is_made_up_for_and_the_run_can_be_watched_meanwhile(driver, gate):
    driver.add("one"), driver.add("two")
    run = driver.start("two", gate.data, **gate.recipe, **TWO, per_device_train_batch_size=4)
    workers, children = gate.held(2)
    assert reserved(driver) > 0 and not driver.engine.monitor.status().bases
    listening = [c for p in psutil.Process().children(True) for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
    reply = driver.chat("two@training")
    assert (reply.version, reply.run, reply.step) == ("training", run, 3)

    workers[0].kill()
    eventually(lambda: is_gone(workers[1]))
    gate.open()
    done = driver.wait(run)
    assert done.status == "completed", said(done)
    assert "Resuming from step 2." in said(done) and "A worker was lost" in done.warnings[-1]
    assert [metric.step for metric in done.metrics] == [1, 2, 3, 4, 5, 6]
    assert all(map(is_gone, children)) and reserved(driver) == 0

    driver.train("one", gate.data, **gate.recipe, per_device_train_batch_size=8)
    assert distance(driver, "one", "two") < 1e-3


@pytest.mark.slow
def test_a_pause_keeps_a_checkpoint_and_a_cancel_ends_every_process(driver, gate):
    driver.add("a")
    jobs, run = driver.engine.jobs, driver.start("a", gate.data, **gate.recipe, **TWO, save_strategy="single_thread")
    workers, children = gate.held(2)
    jobs.pause(run)
    paused = driver.wait(run)
    assert (paused.status, paused.step) == ("paused", 3), said(paused)
    assert all(map(is_gone, workers + children))

    gate.forget()
    jobs.resume(run)
    started = [*(held := gate.held(2))[0], *held[1], held[0][0].parent()]
    jobs.cancel(run)
    cancelled = driver.wait(run)
    assert cancelled.status == "cancelled" and "Resuming from step 3." in said(cancelled)
    assert all(map(is_gone, started)) and reserved(driver) == 0


@pytest.mark.slow
def test_the_engines_death_ends_every_process(home, tmp_path, tiny_base):
    with Client.connect(home) as client:
        gate = Gate(home, tmp_path / "gate")
        client.add_archetype("a", base=tiny_base, quantization="none")
        client.train("a", gate.data, **gate.recipe, **TWO)
        gate.held(2)
        started = psutil.Process(client.info().pid).children(recursive=True)
        assert len(started) >= 5
        kill_engine(client, home)
    eventually(lambda: all(map(is_gone, started)))


def test_one_worker_keeps_a_failing_plug_in_out_of_the_engine_and_is_not_started_again(driver, tmp_path):
    driver.add("a")
    plug_in(driver.engine.store.home.root, "def reward_broken(**_):\n    return 1 / 0\n")
    data = jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"item {n}"} for n in range(4)])
    run = driver.train(
        "a", data, method="grpo", rewards=["reward_broken"], max_completion_length=2, launcher="torchrun"
    )
    assert run.status == "failed" and run.recipe.workers == 1
    assert "ZeroDivisionError" in run.error and "plugins/rewards.py, line 2" in run.error
    assert "A worker was lost" not in said(run)


@pytest.mark.slow
def test_a_worker_lost_too_often_fails_the_run_which_can_be_resumed(driver, gate):
    driver.add("a")
    run = driver.start("a", gate.data, **gate.recipe, launcher="torchrun", max_restarts=0)
    gate.held(1)[0][0].kill()
    assert "max_restarts" in driver.wait(run).error
    gate.open()
    driver.engine.jobs.resume(run)
    assert driver.wait(run).status == "completed"


@pytest.mark.slow
def test_workers_play_an_environment_and_ask_a_judge_through_the_engine_within_its_caps(driver):
    driver.add("a")
    with contextlib.ExitStack() as stopping:
        stopping.callback((server := AuxModels(wise=fair_judge)).stop)
        driver.engine.backends.add(NewBackend(name="far", url=server.url))
        driver.add("wise", backends=["far=wise"])
        run = play(driver, rewards=["judge"], judge_model="wise", per_device_train_batch_size=4, cap_calls=5, **TWO)
    assert (run.status, run.step, run.spent.calls) == ("paused", 2, 5), said(run)
    assert all("judge" in rollout.rewards and "letters" in rollout.rewards for rollout in rollouts_of(driver, run))


@pytest.mark.gpu
def test_a_worker_on_each_gpu_learns_what_the_engine_does(driver, tmp_path, rows_csv):
    driver.add("one"), driver.add("two"), driver.set(device="auto", dtype="float32")
    workers = min(2, len(driver.engine.pool.devices.roomiest_first()))
    driver.train("one", rows_csv, max_steps=4, per_device_train_batch_size=8)
    keys = {"launcher": "torchrun", "workers": workers, "per_device_train_batch_size": 8 // workers}
    run = driver.train("two", rows_csv, max_steps=4, **keys)
    assert run.status == "completed" and run.device.startswith("GPU-"), said(run)
    assert distance(driver, "one", "two") < 1e-2
