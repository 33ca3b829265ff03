"""Adapters for today's families as other programs and earlier releases made them, and the logits that they give."""

import json
import warnings

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.families import whole_model
from tests.support.models import make_adapter

TOKENS = torch.arange(40, 70)[None]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PATTERNS = {
    "rank_pattern": {"^model.layers.1.self_attn.q_proj": 2},
    "alpha_pattern": {r"model\.layers\.0\..*_proj": 20, "k_proj": 3},
}
_TEXT_LAYERS = r"model\.layers\.\d\.(mlp|self_attn)\..*_proj"
EARLIER = {
    "text class": ("qwen3.5", {}),
    "text class, uneven": ("qwen3.5", _PATTERNS | {"target_modules": _TEXT_LAYERS}),
    "text class, DoRA": ("qwen3.5", _PATTERNS | {"use_dora": True, "modules_to_save": ["model.norm"]}),
    "text class, router": ("qwen3.6-moe", {}),
    "towers": ("gemma4", {"load": whole_model}),
    "towers, router": ("gemma4-moe", {"load": whole_model}),
    "transformers 4": ("ministral3", {"load": whole_model}),
    "experts": ("qwen3-moe", {}),
}
"""Each kind's family, and `make_adapter`'s options."""


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def on_whole_model(base, adapter):
    """An adapter in plain PEFT, on the checkpoint's own class. A key that is missing or left over is an error."""
    model = whole_model(base, dtype=torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")


def make_earlier(kind, family_base, folder):
    """Save one of `EARLIER`. Returns its base, and the model that it was made on with the adapter in place."""
    family, options = EARLIER[kind]
    base = family_base(family)
    make_adapter(base, folder, **options)
    load = options.get("load", AutoModelForCausalLM.from_pretrained)
    model = PeftModel.from_pretrained(load(base), folder)
    if kind == "transformers 4":
        tensors = {
            name.replace(".model.model.", ".model.").replace(".language_model.", ".language_model.model."): tensor
            for name, tensor in load_file(folder / WEIGHTS).items()
        }
        save_file(tensors, folder / WEIGHTS)
        config = json.loads((folder / CONFIG).read_text()) | {"target_modules": r"(language_model|vision|multi).*"}
        (folder / CONFIG).write_text(json.dumps(config))
    return base, model
