"""Chat beside a job, and with it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.errors import NotFoundError
from greenroom.core.models import runtime
from greenroom.core.serving.inference_priority import MOST_SAVED_SECONDS, REST_RATIO, InferencePriority
from tests.support.engines import eventually
from tests.support.models import make_adapter, make_base
from tests.support.runs import at_step, weights_of


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_training_answers_with_the_weights_of_the_step_it_names(
    driver, train_by, tmp_path, monkeypatch, options, device
):
    driver.set(device=device, dtype="float32")
    driver.add("a", adapter=make_adapter(driver.base, tmp_path / "adapter", **options), system_prompt="Be brief.")
    keys = {"start_from": "v1.0.0", "learning_rate": 5e-3, "lr_scheduler_type": "constant_with_warmup"}
    three_steps, replies = train_by("a", "sft", max_steps=3, **keys), []

    def ask():
        with runtime.TORCH_STATE_LOCK.released(), ThreadPoolExecutor(1) as thread:
            replies.append(thread.submit(driver.chat, "a@training").result())

    at_step(monkeypatch, 3, ask)
    run = train_by("a", "sft", max_steps=6, **keys)
    (reply,) = replies
    assert (reply.version, reply.run, reply.step) == ("training", run.run, 3)
    assert driver.chat("a@v1.0.0").text != reply.text == driver.chat(f"a@{three_steps.version}").text
    assert "training" not in [item.version for item in driver.engine.monitor.status().loaded]
    with pytest.raises(NotFoundError, match=f"Run {run.run} is completed.*a@{run.version}"):
        driver.chat("a@training")


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_chatting_and_loading_meanwhile_change_neither_the_run_nor_the_replies(driver, train_by, tmp_path, method):
    recipe = {"max_steps": 25, "lora_dropout": 0.1}
    for name in ("quiet", "noisy", "other"):
        driver.add(name, quantization="4bit")
    driver.add("elsewhere", make_base(tmp_path / "elsewhere", seed=5))
    said = driver.chat("other", temperature=1, seed=3).text
    train_by("quiet", method, **recipe)
    run, runs, steps = train_by("noisy", method, wait=False, **recipe), driver.engine.store.runs, []
    eventually(lambda: runs.get(run).status == "training")
    while runs.get(run).step < 20:
        steps.append(driver.chat("noisy@training", temperature=1).step)
        if len(steps) == 1:
            driver.chat("elsewhere")
            driver.engine.pool.unload("elsewhere")
        assert driver.chat("other", temperature=1, seed=3).text == said
    assert driver.wait(run).status == "completed"
    assert steps
    assert steps == sorted(steps)
    assert len(driver.engine.monitor.status().bases) == 1
    assert weights_of(driver, "noisy") == weights_of(driver, "quiet")


def test_a_trainer_waits_for_a_first_token_but_not_for_ever():
    now = [0.0]
    way = InferencePriority(lambda: now[0])
    with way.claim() as on_first_token:
        trainer = threading.Thread(target=way.give_way)
        trainer.start()
        trainer.join(0.1)
        assert trainer.is_alive()
        now[0] += MOST_SAVED_SECONDS
        on_first_token()
        trainer.join()
    with way.claim():
        # Its savings are spent, so this returns although the claim stands.
        way.give_way()


def test_on_a_gpu_a_trainer_takes_turns_with_a_reply_to_its_end_and_keeps_over_half_of_the_time(monkeypatch):
    now, rests, finished = [0.0], [], []
    way = InferencePriority(lambda: now[0])

    def wait_for(is_over, seconds):
        if not is_over():
            rests.append(seconds)
            now[0] += seconds

    def work(layers):
        for _ in range(layers):
            now[0] += 0.003
            way.give_way(lambda: finished.append(now[0]))

    monkeypatch.setattr(way._changed, "wait_for", wait_for)
    work(1000)
    with way.claim() as on_first_token:
        on_first_token()
        work(7000)
        now[0] += 1
        way.give_way(None)
    work(1000)
    # A rest after every seven layers, however long the reply, and none on the processor.
    assert rests == pytest.approx([REST_RATIO * 0.021] * 1000) and len(finished) == 7000
