import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from greenroom.core.common.errors import DamagedError, DoesNotFitError, InvalidInputError, NotFoundError
from greenroom.core.common.units import GB
from greenroom.core.models import catalogue
from greenroom.core.models.bases import BaseSpec
from tests.support.models import make_adapter, make_base


@pytest.fixture
def copy(tiny_base, tmp_path):
    return shutil.copytree(tiny_base, tmp_path / "copy")


@pytest.mark.parametrize(("tier", "billions"), [("small", 4.0), ("medium", 8.2), ("large", 14.8), ("xlarge", 32.8)])
def test_each_tier_has_its_published_size_and_can_run_128k(engine, tier, billions):
    spec = BaseSpec(engine.bases.identify(tier), "4bit", context_length=131072)
    assert engine.bases.shape(spec).parameters / 1e9 == pytest.approx(billions, abs=0.05)


def test_the_estimate_counts_the_kv_cache():
    assert catalogue.entries()[catalogue.tiers()["small"]].shape.cache_bytes(131072, 2) == 18 * GB


@pytest.mark.parametrize(
    ("gigabytes", "model", "residents"),
    [(4, "Qwen3-0.6B", 1), (8, "Qwen3-4B", 2), (12, "Qwen3-4B", 3), (15.9, "Qwen3-8B", 4), (48, "Qwen3-32B", 4)],
)
def test_the_suggestion_follows_the_card(gigabytes, model, residents):
    suggestion = catalogue.suggest(int(0.9 * gigabytes * GB), int(gigabytes * GB), on_gpu=True)
    assert model in suggestion.model
    assert suggestion.resident_models == residents


def test_the_default_base_follows_the_settings(engine):
    assert engine.bases.identify(None) == "Qwen/Qwen3-4B-Instruct-2507"
    engine.store.settings.update({"model_tier": "large"})
    assert engine.bases.identify(None) == "Qwen/Qwen3-14B"
    engine.store.settings.update({"base_model": "maker/own"})
    assert engine.bases.identify(None) == "maker/own"


@pytest.mark.parametrize("name", ["../x", "/no/such/folder", "a/b/c", "two words", "x" * 5000, "~nobody-here/x"])
def test_what_is_neither_an_id_nor_a_folder_is_refused(engine, name):
    with pytest.raises(NotFoundError, match="neither a folder"):
        engine.bases.identify(name)


def test_a_model_that_could_never_load_is_not_downloaded(driver):
    driver.set(available_vram_gb=1)
    driver.add("big", "xlarge")
    with pytest.raises(DoesNotFitError, match="Nothing was"):
        driver.load("big")


def test_a_longer_context_turns_on_yarn_where_the_model_takes_it(driver, tmp_path):
    qwen = make_base(tmp_path / "qwen", "qwen3", max_position_embeddings=128)
    driver.add("short", qwen)
    driver.add("long", qwen, context_length=512)
    with pytest.raises(InvalidInputError, match="context of 128"):
        driver.chat("short", "x" * 200)
    assert driver.chat("long", "x" * 200).prompt_tokens > 200
    with driver.busy("long") as (resident, _):
        assert resident.stage.weights.model.model.rotary_emb.rope_type == "yarn"
    with pytest.raises(InvalidInputError, match="at most 512 tokens"):
        driver.add("longer", qwen, context_length=513)
    with pytest.raises(InvalidInputError, match="at most 2,048 tokens"):
        driver.add("llama", context_length=4096)


def test_pickled_weights_are_refused(driver, copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(InvalidInputError, match="pickled"):
        driver.add("a", copy)


def test_missing_weights_are_not_filled_with_random_ones(driver, copy):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, copy / "model.safetensors")
    driver.add("a", copy)
    with pytest.raises(DamagedError, match="no weights for model.layers.1.mlp.up_proj"):
        driver.load("a")
    assert driver.engine.monitor.status().bases == []


def test_a_models_own_code_runs_only_once_it_is_trusted(hub_server, driver, copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    witness = tmp_path / "ran"
    (copy / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((copy / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (copy / "config.json").write_text(json.dumps(config))
    hub_server.models["maker/own"] = copy
    for base in (copy, "maker/own"):
        with pytest.raises(InvalidInputError, match="trusted_models"):
            driver.add("a", base)
    assert not witness.exists()
    driver.set(trusted_models=[str(copy), "maker/own"])
    driver.add("far", "maker/own"), driver.add("a", copy)
    assert witness.exists() and "model.safetensors" not in hub_server.fetched
    driver.set(trusted_models=[])
    with pytest.raises(InvalidInputError, match="trusted_models"):
        driver.load("a")
    driver.set(trusted_models=[str(copy)])
    assert driver.chat("a").tokens > 0


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [("float32", "float32"), ("float32", "bfloat16"), ("bfloat16", "float32"), ("bfloat16", "float16")],
)
def test_a_ready_quantized_checkpoint_loads_as_it_is_stored(driver, copy, rows_csv, stored, dtype):
    driver.set(dtype=dtype)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(driver.base, dtype=stored, device_map="cpu", quantization_config=nf4)
    model.save_pretrained(copy)
    driver.add("a", copy, quantization="none")
    assert driver.chat("a").tokens > 0
    (base,) = driver.engine.monitor.status().bases
    assert base.quantization == "4bit"
    assert "already quantized" in base.notes[0]
    assert driver.train("a", rows_csv, max_steps=2).status == "completed"


def test_a_corrected_chat_template_is_used_at_once(driver, copy):
    driver.add("a", copy)
    driver.chat("a", "hi")
    (copy / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert driver.chat("a", "hi").prompt_tokens == 2


def test_dora_answers_on_an_8bit_base(driver, tmp_path):
    driver.add("a", adapter=make_adapter(driver.base, tmp_path / "dora", use_dora=True), quantization="8bit")
    assert driver.chat("a").text == driver.chat("a").text != driver.chat("a@base").text
