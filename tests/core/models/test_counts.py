"""Estimates from a configuration alone, held to what is really loaded and to the published models."""

import json
import shutil
import tomllib
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from greenroom.core.common.operation import OperationContext
from greenroom.core.common.units import GB
from greenroom.core.models import catalogue, layers
from greenroom.core.models.bases import BaseSpec
from greenroom.core.models.folder import read_json
from greenroom.core.models.loading import load_weights
from greenroom.core.models.memory.counts import counted_dims
from greenroom.core.models.memory.dims import ModelDims, is_plain
from greenroom.core.models.memory.meta_count import count
from greenroom.core.schema.settings import Settings
from tests.support.families import FAMILIES, make_family, store_quantized, whole_model
from tests.support.models import make_base

PUBLISHED = tomllib.loads(Path(__file__).with_name("published.toml").read_text())
CATALOGUE = tomllib.loads((resources.files("greenroom.resources") / "catalogue.toml").read_text())


@pytest.fixture
def published(tmp_path):
    def dims(model):
        config = json.loads(json.dumps(PUBLISHED[model]))
        if period := (text := config.get("text_config", config)).get("layer_types"):
            period *= text["num_hidden_layers"] // len(period)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return counted_dims(model, tmp_path, config, False)

    return dims


@pytest.fixture
def assert_estimated(engine, hub_server):
    def check(base, precisions=("none", "8bit", "4bit")):
        hub_server.models["maker/model"] = base
        shape = engine.bases.shape(BaseSpec("maker/model", "none"), to_chat=True)
        assert hub_server.fetched == ["config.json"] and not engine.models.cache().models
        for bits in precisions:
            found = engine.bases.find(BaseSpec(str(base), bits))
            loaded = load_weights(found, {"cpu": GB}, Settings(dtype="bfloat16"), OperationContext())
            assert found.folder.shape == shape
            assert shape.weight_bytes(bits, 2) == pytest.approx(loaded.bytes, rel=0.07), bits

    return check


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_gives_the_loaded_size(assert_estimated, family_base, family):
    assert_estimated(family_base(family))


@pytest.mark.parametrize(("family", "method"), [("gpt-oss", "mxfp4"), ("ministral3", "fp8"), ("qwen3-moe", "fp8")])
def test_fp8_and_mxfp4_are_counted_in_the_precision_that_is_asked_for(assert_estimated, tmp_path, family, method):
    assert_estimated(store_quantized(make_family(tmp_path / "base", family), method))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3-moe", {"load_in_8bit": True}),
        ("qwen3.5", {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.visual", "down_proj"]}),
        ("ministral3", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
    ],
)
def test_a_bitsandbytes_checkpoint_is_counted_as_it_is_stored(assert_estimated, family_base, tmp_path, family, options):
    base, stored = shutil.copytree(family_base(family), tmp_path / "base"), BitsAndBytesConfig(**options)
    whole_model(family_base(family), dtype="bfloat16", device_map="cpu", quantization_config=stored).save_pretrained(
        base
    )
    assert_estimated(base, ("none", "4bit"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_and_the_adapter_are_those_of_the_real_model(engine, family_base, family):
    shape, model = engine.bases.shape(BaseSpec(str(family_base(family)), "none")), whole_model(family_base(family))
    with torch.no_grad():
        cache = model(torch.arange(16)[None], use_cache=True).past_key_values
    held = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert shape.cache_bytes(16, 4) == sum(layer.keys.nbytes + layer.values.nbytes for layer in held)
    assert shape.lora_weights == sum(sum(layer.weight.shape) for layer in layers.dense_projections(model).values())


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", ...), ("qwen2", False), ("qwen3", True)])
def test_the_closed_form_for_a_plain_model_is_the_meta_count(tmp_path, kind, tied):
    config = read_json((base := make_base(tmp_path / "base", kind, tie_word_embeddings=tied)) / "config.json")
    if tied is ...:
        del config["tie_word_embeddings"]
    assert is_plain(config)
    closed, counted = ModelDims.from_config(config), count(kind, base, config, False)
    # It leaves out biases and the norms of heads.
    assert replace(closed, unquantized=pytest.approx(closed.unquantized, rel=0.02)) == counted


@pytest.mark.parametrize(
    ("model", "billions", "active", "gigabytes"),
    [
        ("Qwen/Qwen3-30B-A3B", 30.5, 3.35, [56.9, 56.0, 16.9]),
        ("Qwen/Qwen3.6-35B-A3B", 34.7, 3.45, [64.6, 63.3, 19.6]),
        ("openai/gpt-oss-20b", 20.9, 4.19, [39.0, 38.4, 12.5]),
    ],
)
def test_a_published_mixture_has_its_real_size(published, model, billions, active, gigabytes):
    shape = published(model)
    assert [shape.parameters / 1e9, shape.active_parameters / 1e9] == pytest.approx([billions, active], abs=0.05)
    assert [shape.weight_bytes(bits, 2) / GB for bits in ("none", "8bit", "4bit")] == pytest.approx(gigabytes, abs=0.1)


@pytest.mark.parametrize("model", [entry["model"] for entry in CATALOGUE["models"] if "counted" in entry])
def test_the_catalogue_has_the_count_of_the_published_config(published, model):
    assert catalogue.entries()[model].shape == published(model)


def test_linear_attention_keeps_a_state_and_sliding_layers_a_window():
    qwen, oss = (catalogue.entries()[model].shape for model in ("Qwen/Qwen3.6-35B-A3B", "openai/gpt-oss-20b"))
    state = 4 * 30 * (32 * 128 * 128 + 3 * 8192)
    assert qwen.cache_bytes(1000, 2) == 1000 * 10 * 2 * 2 * 256 * 2
    assert qwen.sequence_bytes(1000, 2, sequences=3) == 3 * (qwen.cache_bytes(1000, 2) + state)
    token = 12 * 2 * 8 * 64 * 2
    assert oss.sequence_bytes(16, 2) == 2 * 16 * token
    assert oss.sequence_bytes(100_000, 2, sequences=4) == (400_000 + 4 * 128 + 2048) * token


def test_a_model_with_no_attention_at_all_is_counted_and_chats(driver, tmp_path):
    driver.add("a", base := make_base(tmp_path / "base", "mamba", intermediate_size=...), quantization="none")
    shape = driver.engine.bases.shape(BaseSpec(str(base), "none"))
    assert shape.parameters == AutoModelForCausalLM.from_pretrained(base).num_parameters()
    assert shape.recurrent_state == 2 * 128 * (16 + 3)
    assert driver.chat("a").tokens
