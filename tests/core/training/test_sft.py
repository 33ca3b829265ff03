"""Runs in an engine inside this process."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.common.errors import ConflictError, DamagedError, DoesNotFitError
from greenroom.core.common.units import GB
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.training import stage
from tests.support.engines import eventually
from tests.support.models import make_base
from tests.support.runs import at_step

FOREVER = {"max_steps": 1_000_000, "validation_split": 0}


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quantization", ["4bit", "8bit", "none"])
def test_a_run_learns_the_reply_and_where_to_stop(driver, rows_csv, quantization, device):
    driver.set(device=device)
    driver.add("a", quantization=quantization)
    run = driver.train("a", rows_csv, max_steps=30, learning_rate=5e-3, save_steps=8)
    assert (run.status, run.version, run.error) == ("completed", "v1.0.0", None)
    assert [metric.step for metric in run.metrics] == list(range(1, 31))
    assert [metric.step for metric in run.metrics if metric.eval_loss] == list(range(2, 31, 2))
    assert (run.train_rows, run.validation_rows) == (36, 4)
    reply = driver.chat("a", "item 77")
    assert (reply.text, reply.finish_reason, reply.version) == ("ok", "stop", "v1.0.0")
    assert sum(device.owners["job"] for device in driver.engine.monitor.status().devices) == 0


def test_the_loss_falls_on_the_reply_and_its_end_of_turn_token_alone(driver, tmp_path):
    driver.set(dtype="float32")
    driver.add("a", system_prompt="Be brief.")
    (tmp_path / "one.csv").write_text("prompt,response\nWhy?,Because\n")
    run = driver.train("a", tmp_path / "one.csv", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(driver.base)
    prompt = tokenizer.encode(
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    reply = tokenizer.encode("Because<|im_end|>")
    model = AutoModelForCausalLM.from_pretrained(driver.base)
    expected = model(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
    assert run.metrics[0].loss == pytest.approx(expected.item(), abs=1e-4)
    assert "nothing is validated" in run.warnings[0]


def test_only_the_first_version_goes_live_and_each_loads_in_plain_peft(driver, rows_csv):
    driver.add("a")
    driver.load("a", pin=True)
    first, second = driver.start("a", rows_csv, max_steps=2), driver.start("a", rows_csv, max_steps=3)
    assert driver.wait(second).started_at >= driver.wait(first).finished_at
    archetype = driver.engine.store.archetypes.get("a")
    assert [(v.version, v.live, v.benchmark, v.model_id) for v in archetype.versions] == [
        ("v1.0.0", True, None, "greenroom-a-v1.0.0"),
        ("v1.0.1", False, None, "greenroom-a-v1.0.1"),
    ]
    assert [(item.version, item.pinned) for item in driver.engine.monitor.status().loaded] == [("v1.0.0", True)]
    folder = driver.engine.store.versions.folder(archetype.versions[1])
    assert json.loads((folder / "metadata.json").read_text())["sha256"] == archetype.versions[1].sha256
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(driver.base), folder)
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


def test_cancel_ends_a_running_job_and_a_waiting_one_without_a_version(driver, rows_csv):
    driver.add("a")
    running, waiting = driver.start("a", rows_csv, **FOREVER), driver.start("a", rows_csv, **FOREVER)
    eventually(lambda: driver.engine.store.runs.get(running).step > 0)
    assert driver.engine.monitor.status().devices[0].owners["job"] > 0
    assert driver.engine.pool.unload().busy == ["tiny-llama"]
    with pytest.raises(ConflictError, match="Cancel it first"):
        driver.engine.archetypes.remove("a")
    assert driver.engine.jobs.cancel(waiting).status == "cancelled"
    driver.engine.jobs.cancel(running)
    assert driver.wait(running).status == "cancelled"
    assert driver.engine.store.archetypes.get("a").versions == []
    with pytest.raises(ConflictError, match="is cancelled"):
        driver.engine.jobs.resume(running)


def test_a_failed_run_gives_its_cause_and_the_engine_goes_on(driver, rows_csv):
    driver.add("a")
    run = driver.train("a", rows_csv, max_steps=8, learning_rate=1e30, max_grad_norm=0)
    assert (run.status, run.version) == ("failed", None)
    assert "Lower the learning rate" in run.error
    assert driver.train("a", rows_csv, max_steps=1).version == "v1.0.0"


def test_gradient_checkpointing_comes_on_only_when_memory_needs_it(driver, rows_csv, tmp_path, monkeypatch):
    driver.set(dtype="float32")
    driver.add("a", make_base(tmp_path / "deep", num_hidden_layers=8))
    used, build, peak = [], stage.build_trainer, []
    monkeypatch.setattr(stage, "build_trainer", lambda model, *rest: used.append(model) or build(model, *rest))
    at_step(monkeypatch, 1, lambda: peak.append(driver.engine.pool.devices.ledgers["cpu"].used()))
    roomy = driver.train("a", rows_csv, max_steps=2)
    driver.set(available_vram_gb=0.9 * peak[0] / GB)
    tight = driver.train("a", rows_csv, max_steps=2)
    assert [model.is_activation_checkpointing for model in used] == [False, True]
    assert tight.loss == pytest.approx(roomy.loss, abs=1e-4)
    driver.engine.pool.unload()
    driver.set(available_vram_gb=1e-6)
    with pytest.raises(DoesNotFitError):
        driver.start("a", rows_csv)


def test_a_version_keeps_the_prompt_and_the_weights_that_it_was_trained_with(driver, rows_csv, tmp_path):
    base = shutil.copytree(driver.base, tmp_path / "base")
    driver.add("a", base, system_prompt="Old.")
    driver.train("a", rows_csv, max_steps=1)
    before = driver.chat("a").prompt_tokens
    edited = driver.engine.archetypes.edit("a", ArchetypeChanges(system_prompt="Newer."))
    assert "v1.0.0 keeps the system prompt" in edited.notes[0]
    assert (driver.chat("a").prompt_tokens, driver.chat("a@base").prompt_tokens) == (before, before + 2)
    make_base(base, seed=9)
    with pytest.raises(DamagedError, match="have changed since"):
        driver.chat("a")


def test_a_failed_run_can_be_given_up(driver, rows_csv):
    driver.add("a")
    run = driver.train("a", rows_csv, max_steps=8, learning_rate=1e30, max_grad_norm=0)
    assert (run.status, run.resumable) == ("failed", True)
    assert driver.engine.jobs.cancel(run.run).status == "cancelled"
