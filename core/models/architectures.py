"""Which models each fast path can take. Our own forward passes are for Llama, Qwen 2 and Qwen 3."""

from collections.abc import Mapping
from typing import Any

_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_TYPES = ("llama", "qwen2", "qwen3")
_GRAPHED_TYPES = (
    "gemma3_text", "gemma4_text", "gpt_oss", "ministral3", "mistral", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe",
    "qwen3_vl_text",
)  # fmt: skip
"""Language models whose forward pass in transformers never waits for the device, once we attend for it."""
_DELTA_NET_PARTS = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "norm", "out_proj"}

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
"""Each of these is projections of one input, which can be made at once."""


def varies_with_length(config: Any) -> bool:
    """Say whether a model's position encoding depends on the longest sequence in a batch."""
    return any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))


def why_not_known(model: Any) -> str | None:
    kind, config = type(model), model.config
    if kind.__name__ not in _MODELS or not kind.__module__.startswith("transformers.models."):
        return f"it is a {config.model_type} model, not a Llama or a dense Qwen"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it has sliding-window layers"
    if varies_with_length(config) or config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "its position encoding is not a plain one"
    return None


def can_be_graphed(model: Any) -> bool:
    """Say whether transformers' own layers for a model can be recorded in a CUDA graph."""
    is_own = type(model).__module__.startswith("transformers.models.")
    return is_own and model.config.get_text_config().model_type in _GRAPHED_TYPES and not why_not_by_design(model)


def delta_nets(tree: Any) -> list[Any]:
    """Return the linear-attention layers that are laid out as Qwen3.5's gated delta nets."""
    return [module for module in tree.modules() if module._modules.keys() >= _DELTA_NET_PARTS]


def why_not_by_design(tree: Any) -> str | None:
    """Say what keeps a model from attention of our own, in serving or in training."""
    config = tree.config.get_text_config()
    known = {"full_attention", "sliding_attention", *(["linear_attention"] if delta_nets(tree) else [])}
    if kinds := set(getattr(config, "layer_types", None) or ()) - known:
        return f"it has {', '.join(sorted(kinds))} layers"
    if varies_with_length(config):
        return "its position encoding depends on the longest sequence in a batch"
    return None


def why_not_by_layers(tree: Any, windows: list[int | None]) -> str | None:
    """Say what a trial has shown against it, given the window of each layer that has come to our attention."""
    config = tree.config.get_text_config()
    if len(windows) + len(delta_nets(tree)) != config.num_hidden_layers:
        return "not all of its layers use transformers' attention interface"
    # A trial is shorter than any window, so the numbers alone would not show one being ignored.
    layer_types = getattr(config, "layer_types", None)
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    return "its layers do not pass on their sliding window" if slides and not any(windows) else None


def expects_kernels(config: Mapping[str, Any]) -> bool:
    """Predict from config.json whether `why_no_kernels` will pass a model in 4 bits. In doubt, no."""
    if config.get("model_type") not in _TYPES or "auto_map" in config or config.get("hidden_act", "silu") != "silu":
        return False
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain_rope = rope.get("rope_type", rope.get("type", "default")) in ("default", "linear", "llama3", "yarn")
    if not plain_rope or {**config, **rope}.get("partial_rotary_factor", 1) != 1:
        return False
    if config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
        return False
    hidden, wide, heads = (config.get(key) for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    if not (hidden and wide and heads):
        return False
    head_size = config.get("head_dim") or hidden // heads
    return not (head_size % 16 or any(width % 64 for width in (hidden, wide, heads * head_size)))
