"""Runs that the last release paused, which chose other layers and other rows."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, set_seed

from greenroom.core.models import loading
from greenroom.core.training import job, stage
from tests.support.family_adapters import WEIGHTS
from tests.support.rows import chat
from tests.support.runs import at_step, jsonl, lesson


def use_every_layer(patch):
    """Make `all-linear` mean every layer of the class that `AutoModelForCausalLM` loads."""

    def attach(weights, recipe, _):
        set_seed(recipe.seed)
        config = LoraConfig(task_type="CAUSAL_LM", r=recipe.lora_r, target_modules="all-linear")
        return get_peft_model(stage.share_weights(weights.model), config)

    patch.setattr(stage, "attach_adapter", attach)
    patch.setattr(
        loading,
        "load_for_text",
        lambda folder, config, **options: AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True, **options
        ),
    )


@pytest.mark.parametrize(
    ("family", "method", "layer", "is_kept"),
    [
        ("gemma4", "sft", "_tower.", False),
        ("qwen3-moe", "dpo", ".experts.", True),
        pytest.param("qwen3.6-moe", "sft", "shared_expert_gate", True, marks=pytest.mark.slow),
    ],
)
def test_it_ends_as_an_unbroken_run(driver, engine, home, family_base, monkeypatch, family, method, layer, is_kept):
    driver.set(dtype="float32")
    driver.add("a", family_base(family))
    rows, keys = lesson(home, method)
    keys |= {"max_steps": 4, "learning_rate": 1e-2, "lora_r": 2, "validation_split": 0, "num_samples": 0}
    with monkeypatch.context() as patch:
        use_every_layer(patch)
        whole = driver.train("a", rows, **keys)
        at_step(patch, 2, lambda: engine.jobs.pause(whole.run + 1))
        paused = driver.train("a", rows, **keys)
    assert paused.status == "paused", paused.error
    # A name that no new run may give.
    engine.store.runs.update(paused.run, recipe=paused.recipe.model_copy(update={"lora_target_modules": ["gate"]}))
    engine.model_manager.unload(None)
    engine.jobs.resume(paused.run)
    resumed = driver.wait(paused.run)
    assert resumed.version, resumed.error

    def tensors(version):
        found = load_file(engine.store.versions.folder(version) / WEIGHTS)
        return {name.replace("language_model.", ""): tensor for name, tensor in found.items()}

    expected, found = map(tensors, engine.store.versions.of("a"))
    assert any(layer in name for name in expected) and any(layer in name for name in found) == is_kept
    assert not any(tensor.any() for name, tensor in expected.items() if name not in found and "lora_B" in name)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("prompts", "count", "training", "validation"),
    [
        ([n // 2 for n in range(20)], 5, [4, 5, 16, 17, 10, 11, 12, 13, 18, 19, 8, 9, 0, 1, 2, 3], [14, 15, 6, 7]),
        ([0] * 6 + [1] * 4 + [2] * 5, 2, [0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14], [6, 7, 8, 9]),
    ],
)
def test_a_run_with_no_record_of_its_split_keeps_its_rows_and_their_order(
    driver, engine, tmp_path, monkeypatch, prompts, count, training, validation
):
    """The positions are those that the last release chose."""
    driver.add("a")
    rows = jsonl(tmp_path / "rows.jsonl", chat(*((f"q{prompt}", f"a{n}") for n, prompt in enumerate(prompts))))
    at_step(monkeypatch, 1, lambda: engine.jobs.pause(1))
    assert driver.train("a", rows, max_steps=3, validation_split=count / len(prompts), num_samples=0).status == "paused"
    with engine.store.database.transaction():
        engine.store.database.execute("DELETE FROM run_setups")
    prepared, prepare = [], job.prepare
    monkeypatch.setattr(job, "prepare", lambda *given: prepared.append(prepare(*given)) or prepared[-1])
    at_step(monkeypatch, 2, lambda: engine.jobs.pause(1))
    for status in ("paused", "completed"):
        engine.jobs.resume(1)
        assert driver.wait(1).status == status
        chosen = prepared[-1].plans[0].chosen
        found = [[row.position for row in split.rows] for split in (chosen.training, chosen.validation)]
        assert found == [training, validation]
