import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from greenroom.core.common.errors import GreenroomError
from greenroom.core.integrations.tinker.download_adapter import convert
from greenroom.core.models.pretrained import parameter_shapes
from tests.support.family_adapters import on_whole_model
from tests.support.models import make_base

LAYER = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def bring(tmp_path):
    def bring(base, pairs, config=(("r", 2), ("lora_alpha", 32))):
        tensors = {
            f"base_model.model.{layer}.lora_{half}.weight": tensor
            for layer, pair in pairs.items()
            for half, tensor in zip("AB", pair, strict=True)
        }
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text(json.dumps(dict(config)))
        (out := tmp_path / "out").mkdir()
        convert(tmp_path, out, "maker/tiny", parameter_shapes("maker/tiny", base, False))
        return out

    return bring


def test_split_projections_become_the_one_layer_that_transformers_has(bring, tmp_path):
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    kinds = ["linear_attention", "full_attention"]
    base = make_base(tmp_path / "base", "qwen3_5_text", layer_types=kinds, linear_num_value_heads=4, **sizes)
    rows = {"in_proj_q": 16, "in_proj_k": 16, "in_proj_v": 32, "out_proj": 64}
    pairs = {
        f"model.language_model.layers.0.linear_attn.{name}": (
            torch.rand(2, 32 if name == "out_proj" else 64),
            torch.rand(count, 2),
        )
        for name, count in rows.items()
    }
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), bring(base, pairs))
    attention, changes = (
        model.get_base_model().model.layers[0].linear_attn,
        [16 * up @ down for down, up in pairs.values()],
    )
    assert torch.allclose(attention.in_proj_qkv.get_delta_weight("default"), torch.cat(changes[:3]))
    assert torch.allclose(attention.out_proj.get_delta_weight("default"), changes[3])


@pytest.mark.parametrize(
    ("layer", "up", "config", "problem"),
    [
        (LAYER, torch.ones(63, 2), {"r": 2, "lora_alpha": 32}, "does not fit maker/tiny"),
        ("model.unembed_tokens", torch.ones(288, 2), {"r": 2, "lora_alpha": 32}, "has no model.unembed_tokens"),
        (LAYER, torch.full((64, 2), torch.nan), {"r": 2, "lora_alpha": 32}, "NaN"),
        (LAYER, torch.ones(64, 2), {"r": 2}, "no lora_alpha"),
    ],
)
def test_an_export_that_would_not_serve_is_refused(bring, tiny_base, layer, up, config, problem):
    with pytest.raises(GreenroomError, match=problem):
        bring(tiny_base, {layer: (torch.ones(2, 64), up)}, config)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-vl", "gemma4", "ministral3"])
def test_a_multimodal_bases_adapter_gets_its_names_and_leaves_the_towers(bring, family_base, family):
    down, up = torch.rand(2, 128), torch.rand(192, 2)
    out = bring(family_base(family), {"model.layers.0.mlp.up_proj": (down, up)})
    layer = on_whole_model(family_base(family), out).get_base_model().model.language_model.layers[0].mlp.up_proj
    assert torch.allclose(layer.get_delta_weight("default"), 16 * up @ down)
