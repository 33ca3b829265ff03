"""Pauses, kills and failures lose nothing."""

import errno
import sqlite3

import pytest
import torch

from greenroom.core.client import Client
from greenroom.core.models import loading
from greenroom.core.schema.training import RolloutQuery
from greenroom.core.training import checkpoints, queue
from greenroom.core.training.control import Control
from greenroom.core.training.ops.tree import TreeScorer
from tests.support.engines import eventually, kill_engine
from tests.support.runs import LETTERS, at_step, lesson, plug_in, tensors_of, weights_of

METHODS = pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
RECIPE = {"max_steps": 12, "eval_steps": 4, "lora_dropout": 0.1, "learning_rate": 1e-3}


def resume(driver, run):
    return driver.wait(driver.engine.jobs.resume(run.run).run)


def figures(run):
    return [m.model_dump(exclude={"time", "tokens_per_second", "memory_bytes"}) for m in run.metrics]


@METHODS
def test_a_run_paused_anywhere_frees_its_memory_and_ends_as_an_unbroken_one(driver, train_by, monkeypatch, method):
    driver.add("whole", quantization="4bit"), driver.add("broken", quantization="4bit")
    whole = train_by("whole", method, **RECIPE)
    number, check, checks = whole.run + 1, Control.check, []

    def pause_in_the_middle(control):
        if driver.engine.store.runs.get(number).step == 6 and checks.append(1) is None and len(checks) == 4:
            driver.engine.jobs.pause(number)
        check(control)

    monkeypatch.setattr(Control, "check", pause_in_the_middle)
    # Step 8 is paused before its validation.
    at_step(monkeypatch, 8, lambda: driver.engine.jobs.pause(number))
    run = train_by("broken", method, **RECIPE)
    assert (run.status, run.step, run.version) == ("paused", 6, None)
    assert driver.engine.monitor.status().devices[0].owners["job"] == 0
    assert resume(driver, run).step == 8
    assert figures(resume(driver, run)) == figures(whole)
    assert weights_of(driver, "broken") == weights_of(driver, "whole")
    first, second = (driver.engine.store.runs.rollouts(one.run, RolloutQuery(limit=1000)) for one in (whole, run))
    assert first == second


@pytest.mark.slow
def test_a_killed_run_with_chat_beside_it_resumes_to_the_same_adapter(home, tiny_base):
    client = Client.connect(home)
    (rows, _), (pairs, _), (prompts, grpo) = (lesson(home, method) for method in ("sft", "dpo", "grpo"))
    stages = [{"method": "sft"}, {"method": "dpo", "data": pairs}, grpo | {"data": prompts}]
    recipe = RECIPE | {"stages": stages, "max_steps": 30, "eval_steps": 10, "save_steps": 4}
    for name in ("whole", "broken"):
        client.add_archetype(name, base=str(tiny_base), quantization="4bit", system_prompt="Be brief.")
    client.wait_for_run(client.train("whole", rows, **recipe).run)
    number = client.train("broken", rows, **recipe).run
    for step in (36, 66):
        eventually(
            lambda c=client, s=step: c.chat("whole", "hi", temperature=1, max_tokens=4) and c.run(number).step >= s
        )
        kill_engine(client, home)
        client.close()
        client = Client.connect(home)
        assert client.run(number).status == "interrupted"
        client.resume_run(number)
    assert client.wait_for_run(number).status == "completed"
    assert [metric.step for metric in client.run(number).metrics] == list(range(1, 91))
    assert client.archetype("broken").versions[0].sha256 == client.archetype("whole").versions[0].sha256
    client.close()


def test_a_damaged_checkpoint_is_named_kept_and_passed_over(driver, train_by, monkeypatch):
    driver.add("whole"), driver.add("broken")
    whole = train_by("whole", "sft", save_steps=4, **RECIPE)
    at_step(monkeypatch, 6, lambda: driver.engine.jobs.pause(whole.run + 1))
    run = train_by("broken", "sft", save_steps=4, **RECIPE)
    (driver.engine.store.runs.folder(run.run) / "checkpoint-6" / "optimizer.pt").write_bytes(b"half")
    run = resume(driver, run)
    assert "checkpoint of step 6 is damaged" in run.warnings[-1]
    assert "Resuming from step 4." in [line.text for line in run.log]
    assert len(list(driver.engine.store.home.root.glob("trash/*checkpoint-6*"))) == 1
    assert weights_of(driver, "broken") == weights_of(driver, "whole")


def test_an_earlier_stages_damaged_result_is_named_kept_and_made_again(driver, train_by, monkeypatch):
    driver.add("a")
    at_step(monkeypatch, 3, lambda: driver.engine.jobs.pause(1))
    run = train_by("a", "sft", max_steps=2, stages=[{"method": "sft"}, {"method": "sft"}])
    (driver.engine.store.runs.folder(1) / "stage-1/adapter/adapter_config.json").write_bytes(b"half")
    run = resume(driver, run)
    (kept,) = driver.engine.store.home.root.glob("trash/run-1-stage-1-*")
    assert (run.status, (kept / "adapter_config.json").read_bytes()) == ("completed", b"half")
    assert any("stage 1 is damaged" in line.text and str(kept) in line.text for line in run.log)


@METHODS
def test_out_of_memory_halves_the_micro_batch_and_learns_the_same(driver, train_by, monkeypatch, method):
    driver.set(dtype="float32")
    driver.add("roomy"), driver.add("tight")
    keys = {"max_steps": 3, "learning_rate": 1e-5}
    roomy, forward = train_by("roomy", method, **keys), TreeScorer.score

    def short_of_memory(self, rows):
        if len(rows) > 3 and driver.engine.store.runs.get(roomy.run + 1).step >= 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(self, rows)

    monkeypatch.setattr(TreeScorer, "score", short_of_memory)
    tight = train_by("tight", method, **keys)
    assert f"the micro-batch is now {1 if method == 'dpo' else 2}. A step learns from as many" in tight.warnings[-1]
    assert [m.loss for m in tight.metrics] == pytest.approx([m.loss for m in roomy.metrics], abs=1e-4)
    assert [m.grad_norm for m in tight.metrics] == pytest.approx([m.grad_norm for m in roomy.metrics], rel=1e-3)
    torch.testing.assert_close(tensors_of(driver, "tight"), tensors_of(driver, "roomy"), atol=5e-6, rtol=0)


def test_out_of_memory_for_one_row_tries_checkpointing_and_then_says_what_to_do(driver, train_by, monkeypatch):
    driver.add("a")

    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    at_step(monkeypatch, 1, lambda: monkeypatch.setattr(TreeScorer, "score", fail))
    run = train_by("a", "sft", max_steps=3)
    assert "gradient checkpointing is now on" in run.warnings[-1]
    assert "even for one row at a time. Lower max_length" in run.error


def assert_failed_cleanly(driver, run, cause):
    assert (run.status, run.version, driver.engine.store.archetypes.get("a").versions) == ("failed", None, [])
    assert cause in run.error
    assert checkpoints.is_whole(driver.engine.store.runs.folder(run.run) / "checkpoint-2")
    assert driver.engine.monitor.status().devices[0].owners["job"] == 0
    assert driver.chat("a").tokens


def test_a_gradient_that_is_not_a_number_never_reaches_the_weights(driver, train_by, monkeypatch):
    driver.add("a")
    forward = TreeScorer.score

    def poisoned(*arguments, **inputs):
        output = forward(*arguments, **inputs)
        output.log_probs.register_hook(lambda gradient: gradient * torch.nan)
        return output

    at_step(monkeypatch, 3, lambda: monkeypatch.setattr(TreeScorer, "score", poisoned))
    driver.set(dtype="float32")
    assert_failed_cleanly(
        driver, train_by("a", "sft", max_steps=6, save_steps=2, eval_steps=6), "The gradient became nan at step 4"
    )


def test_a_reward_that_raises_fails_the_run_which_resumes_once_it_is_mended(driver):
    driver.add("a")
    home = driver.engine.store.home.root
    path, recipe = lesson(home, "grpo")
    plug_in(
        home, "def reward_letters(completions, trainer_state):\n    return [1 / (3 - trainer_state.global_step)] * 8"
    )
    run = driver.train("a", path, max_steps=6, save_steps=2, validation_split=0, **recipe)
    assert_failed_cleanly(
        driver, run, "reward_letters raised ZeroDivisionError: division by zero (plugins/rewards.py, line 2)"
    )
    plug_in(home, LETTERS)
    run = resume(driver, run)
    assert (run.status, run.error) == ("completed", None)
    assert any("plugins/rewards.py has changed" in line.text for line in run.log)


def test_a_full_disk_fails_the_run_and_the_queue_outlives_it(driver, train_by, monkeypatch):
    driver.add("a")
    runs, refused = driver.engine.store.runs, []

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def log(run, text, log=runs.log):
        if "failed" in text and not refused:
            refused.append(text)
            raise sqlite3.OperationalError("database or disk is full")
        log(run, text)

    monkeypatch.setattr(queue, "RETRY_SECONDS", 0.01)
    with monkeypatch.context() as disk:
        disk.setattr(runs, "log", log)
        at_step(disk, 3, lambda: disk.setattr(checkpoints, "put_in_place", no_space))
        run = train_by("a", "sft", max_steps=6, save_steps=2)
    assert_failed_cleanly(driver, run, "is full. Free some space")
    assert (len(refused), resume(driver, run).version) == (1, "v1.0.0")


def test_cancel_does_not_wait_for_a_reward_that_hangs(driver):
    driver.add("a")
    home = driver.engine.store.home.root
    path, recipe = lesson(home, "grpo")
    hang = f"flag = pathlib.Path({str(home / 'flag')!r}); flag.touch()\n    while flag.exists(): time.sleep(0.01)"
    plug_in(home, f"import pathlib, time\ndef reward_letters(completions):\n    {hang}")
    run = driver.start("a", path, **recipe)
    eventually((home / "flag").exists)
    driver.engine.jobs.cancel(run)
    assert driver.wait(run).status == "cancelled"
    (home / "flag").unlink()


def test_cancel_stops_a_base_that_is_loading(driver, train_by, monkeypatch):
    driver.add("a")
    options, loaded = loading._options, []
    monkeypatch.setattr(loading, "_options", lambda *given: driver.engine.jobs.cancel(1) and options(*given))
    monkeypatch.setattr(loading, "_settle", lambda *_: loaded.append(True))
    assert (train_by("a", "sft").status, loaded, driver.engine.monitor.status().bases) == ("cancelled", [], [])
