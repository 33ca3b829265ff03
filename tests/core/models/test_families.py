"""Loading today's families: without their towers, with their experts in 4 bits, and from FP8 or MXFP4."""

import json

import pytest
import torch

from greenroom.core.models import layers
from greenroom.core.models.sharing import share_weights
from tests.support.decoding import dequantized, prompt
from tests.support.families import FAMILIES, make_family, store_quantized, whole_model

MIXTURES = ["qwen3.6-moe", "qwen3-moe", "gemma4-moe", "gpt-oss"]
TEXT = torch.tensor([prompt(0, 40)])


def load(driver, base, quantization):
    driver.set(dtype="float32")
    driver.add(name := f"in-{quantization}", base, quantization=quantization)
    with driver.busy(name) as (resident, _):
        return resident.stage.weights


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_base_gives_its_checkpoints_logits_under_its_names_with_no_tower(driver, family_base, family):
    weights, whole = load(driver, family_base(family), "none"), whole_model(family_base(family))
    with torch.no_grad():
        assert torch.allclose(share_weights(weights.model)(TEXT).logits, whole(TEXT).logits, atol=1e-5)
    towers = tuple(layers.towers(whole))
    assert bool(towers) == bool(FAMILIES[family].towers) and type(weights.model) is type(whole)
    assert list(weights.model.state_dict()) == [name for name in whole.state_dict() if not name.startswith(towers)]


@pytest.mark.parametrize("family", MIXTURES)
def test_four_bits_shrink_the_experts_and_keep_their_numbers_and_gradients(driver, family_base, family):
    weights, whole = load(driver, family_base(family), "4bit"), whole_model(family_base(family))
    trees = share_weights(weights.model), dequantized(weights)
    for name, experts in layers.fused_experts(whole).items():
        ours, plain = (tree.get_submodule(name) for tree in trees)
        assert ours.down_proj.nbytes + ours.down_proj_scales.nbytes == experts.down_proj.numel() * 9 / 16
        assert 0.05 < error(plain.gate_up_proj, experts.gate_up_proj.data) < 0.11
    results = []
    for tree in trees:
        embeddings = tree.get_input_embeddings().weight.requires_grad_()
        logits = tree(TEXT).logits
        results.append([logits.data, *torch.autograd.grad(logits.square().sum(), embeddings)])
    assert max(map(error, *results)) < 1e-4
    routers = [layer for name, layer in layers.linear_layers(trees[0]).items() if "router" in name or "t_gate" in name]
    assert all(type(layer) is torch.nn.Linear for layer in routers)


def test_experts_whose_rows_are_not_whole_blocks_stay_as_they_are(driver, tmp_path):
    weights = load(driver, make_family(tmp_path / "base", "qwen3-moe", moe_intermediate_size=48), "4bit")
    assert {each.down_proj.dtype for each in layers.fused_experts(weights.model).values()} == {torch.float32}
    assert driver.chat("in-4bit").tokens


@pytest.mark.parametrize(("family", "method"), [("gpt-oss", "mxfp4"), ("ministral3", "fp8"), ("qwen3-moe", "fp8")])
def test_fp8_and_mxfp4_checkpoints_load_in_the_precision_that_is_asked_for(driver, tmp_path, family, method):
    base = store_quantized(make_family(tmp_path / "base", family), method)
    expected = whole_model(base, dtype=torch.float32).state_dict()
    if "text_config" in (config := json.loads((base / "config.json").read_text())):
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        (base / "config.json").write_text(json.dumps(config))
    loaded = {bits: load(driver, base, bits) for bits in ("none", "8bit", "4bit")}
    for bits, most in (("none", 0), ("8bit", 0.02), ("4bit", 0.12)):
        found = dequantized(loaded[bits]).state_dict()
        assert max(error(tensor, expected[name]) for name, tensor in found.items() if tensor.any()) <= most
        assert driver.chat(f"in-{bits}").tokens
    assert loaded["4bit"].bytes < loaded["none"].bytes / 2.5
