"""Runs in an engine inside this process."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.errors import ConflictError, DamagedError, DoesNotFitError
from greenroom.core.schema.units import GB
from greenroom.core.training import stage_run
from tests.support.engines import eventually
from tests.support.models import make_base
from tests.support.runs import at_step

FOREVER = {"max_steps": 1_000_000, "validation_split": 0}


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quantization", ["4bit", "8bit", "none"])
def test_a_run_learns_the_reply_and_where_to_stop(hand, rows_csv, quantization, device):
    hand.set(device=device)
    hand.add("a", quantization=quantization)
    run = hand.train("a", rows_csv, max_steps=30, learning_rate=5e-3, save_steps=8)
    assert (run.status, run.version, run.error) == ("completed", "v1.0.0", None)
    assert [metric.step for metric in run.metrics] == list(range(1, 31))
    assert [metric.step for metric in run.metrics if metric.eval_loss] == list(range(2, 31, 2))
    assert (run.train_rows, run.validation_rows) == (36, 4)
    reply = hand.chat("a", "item 77")
    assert (reply.text, reply.finish_reason, reply.version) == ("ok", "stop", "v1.0.0")
    assert sum(device.owners["job"] for device in hand.engine.monitor.status().devices) == 0


def test_the_loss_falls_on_the_reply_and_its_end_of_turn_token_alone(hand, tmp_path):
    hand.set(dtype="float32")
    hand.add("a", system_prompt="Be brief.")
    (tmp_path / "one.csv").write_text("prompt,response\nWhy?,Because\n")
    run = hand.train("a", tmp_path / "one.csv", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(hand.base)
    prompt = tokenizer.encode(
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    reply = tokenizer.encode("Because<|im_end|>")
    model = AutoModelForCausalLM.from_pretrained(hand.base)
    expected = model(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
    assert run.metrics[0].loss == pytest.approx(expected.item(), abs=1e-4)
    assert "nothing is validated" in run.warnings[0]


def test_only_the_first_version_goes_live_and_each_loads_in_plain_peft(hand, rows_csv):
    hand.add("a")
    hand.load("a", pin=True)
    first, second = hand.start("a", rows_csv, max_steps=2), hand.start("a", rows_csv, max_steps=3)
    assert hand.wait(second).started_at >= hand.wait(first).finished_at
    archetype = hand.engine.store.archetypes.get("a")
    assert [(v.version, v.live, v.benchmark, v.model_id) for v in archetype.versions] == [
        ("v1.0.0", True, None, "greenroom-a-v1.0.0"),
        ("v1.0.1", False, None, "greenroom-a-v1.0.1"),
    ]
    assert [(item.version, item.pinned) for item in hand.engine.monitor.status().loaded] == [("v1.0.0", True)]
    folder = hand.engine.store.versions.folder(archetype.versions[1])
    assert json.loads((folder / "metadata.json").read_text())["sha256"] == archetype.versions[1].sha256
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(hand.base), folder)
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


def test_cancel_ends_a_running_job_and_a_waiting_one_without_a_version(hand, rows_csv):
    hand.add("a")
    running, waiting = hand.start("a", rows_csv, **FOREVER), hand.start("a", rows_csv, **FOREVER)
    eventually(lambda: hand.engine.store.runs.get(running).step > 0)
    assert hand.engine.monitor.status().devices[0].owners["job"] > 0
    assert hand.engine.pool.unload().busy == ["tiny-llama"]
    with pytest.raises(ConflictError, match="Cancel it first"):
        hand.engine.cast.remove("a")
    assert hand.engine.jobs.cancel(waiting).status == "cancelled"
    hand.engine.jobs.cancel(running)
    assert hand.wait(running).status == "cancelled"
    assert hand.engine.store.archetypes.get("a").versions == []
    with pytest.raises(ConflictError, match="is cancelled"):
        hand.engine.jobs.resume(running)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"lora_target_modules": ["q_proj", "v_prj"]}, "Did you mean 'v_proj'"),
        ({"learning_rate": 1e30, "max_grad_norm": 0}, "Lower the learning rate"),
    ],
)
def test_a_failed_run_gives_its_cause_and_the_engine_goes_on(hand, rows_csv, recipe, message):
    hand.add("a")
    run = hand.train("a", rows_csv, max_steps=8, **recipe)
    assert (run.status, run.version) == ("failed", None)
    assert message in run.error
    assert hand.train("a", rows_csv, max_steps=1).version == "v1.0.0"


def test_gradient_checkpointing_comes_on_only_when_memory_needs_it(hand, rows_csv, tmp_path, monkeypatch):
    hand.set(dtype="float32")
    hand.add("a", make_base(tmp_path / "deep", num_hidden_layers=8))
    used, build, peak = [], stage_run.build_trainer, []
    monkeypatch.setattr(stage_run, "build_trainer", lambda model, *rest: used.append(model) or build(model, *rest))
    at_step(monkeypatch, 1, lambda: peak.append(hand.engine.pool.devices.ledgers["cpu"].used()))
    roomy = hand.train("a", rows_csv, max_steps=2)
    hand.set(available_vram_gb=0.9 * peak[0] / GB)
    tight = hand.train("a", rows_csv, max_steps=2)
    assert [model.is_activation_checkpointing for model in used] == [False, True]
    assert tight.loss == pytest.approx(roomy.loss, abs=1e-4)
    hand.engine.pool.unload()
    hand.set(available_vram_gb=1e-6)
    with pytest.raises(DoesNotFitError):
        hand.start("a", rows_csv)


def test_a_version_keeps_the_prompt_and_the_weights_that_it_was_trained_with(hand, rows_csv, tmp_path):
    base = shutil.copytree(hand.base, tmp_path / "base")
    hand.add("a", base, system_prompt="Old.")
    hand.train("a", rows_csv, max_steps=1)
    before = hand.chat("a").prompt_tokens
    edited = hand.engine.cast.edit("a", ArchetypeChanges(system_prompt="Newer."))
    assert "v1.0.0 keeps the system prompt" in edited.notes[0]
    assert (hand.chat("a").prompt_tokens, hand.chat("a@base").prompt_tokens) == (before, before + 2)
    make_base(base, seed=9)
    with pytest.raises(DamagedError, match="have changed since"):
        hand.chat("a")


def test_a_failed_run_can_be_given_up(hand, rows_csv):
    hand.add("a")
    run = hand.train("a", rows_csv, lora_target_modules=["nothing_proj"])
    assert (run.status, run.resumable) == ("failed", True)
    assert hand.engine.jobs.cancel(run.run).status == "cancelled"
