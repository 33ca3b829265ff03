"""Count a model of any architecture as it would be loaded, by building it on the meta device."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.quantizers.quantizers_utils import should_convert_module

from .. import layers, pretrained
from ..architectures import expects_kernels
from ..stored_formats import is_bitsandbytes, loads_as_stored, stored_format, stored_width
from .dims import ModelDims

_TOP_K = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")
_TOKEN_MIXERS = ("attn", "attention", "mixer", "mamba", "conv")
_WITHOUT_KEYS = ("linear_attention", "conv", "dummy")
_BOOKKEEPING = 32
"""The floats that a token is counted as where no layer has attention, since the engine's blocks need a size."""


def count(model: str, folder: Path, config: Mapping[str, Any], trusted: bool) -> ModelDims:
    """Return the dimensions of the language model in a folder, of which only the configuration is read."""
    tree = pretrained.skeleton(model, folder, trusted)
    pretrained.drop_towers(tree)
    text = tree.config.get_text_config()
    shape = replace(
        ModelDims.from_config(text.to_dict()),
        is_known_family=expects_kernels(config),
        lora_weights=sum(sum(layers.features(layer)) for layer in layers.dense_projections(tree).values()),
        recurrent_state=sum(map(_recurrent_state, tree.modules())),
    )
    return _with_cache(_with_mlp(_with_weights(shape, tree, config), tree), text)


def _size(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _with_weights(shape: ModelDims, tree: Any, config: Mapping[str, Any]) -> ModelDims:
    quantizable = _size(layer.weight for layer in layers.quantizable_layers(tree).values())
    experts = _size(map(tree.get_parameter, layers.quantizable_experts(tree)))
    if loads_as_stored(config):
        stored = stored_format(config)
        shape = replace(shape, stored_width=stored_width(stored))
        # bitsandbytes leaves stacked experts as they are, and the other formats pack them too.
        quantizable, experts = _in_bitsandbytes(tree, stored) if is_bitsandbytes(stored) else quantizable + experts, 0
    unquantized = _size(tree.parameters()) - quantizable - experts
    return replace(shape, quantizable=quantizable, experts=experts, unquantized=unquantized)


def _in_bitsandbytes(tree: Any, stored: Mapping[str, Any]) -> int:
    """Count the weights that a bitsandbytes checkpoint has quantized."""
    skipped, head = stored.get("llm_int8_skip_modules"), tree.get_output_embeddings()
    linear = layers.linear_layers(tree).items()
    return _size(layer.weight for name, layer in linear if layer is not head and should_convert_module(name, skipped))


def _with_mlp(shape: ModelDims, tree: Any) -> ModelDims:
    """Add the mean width of a layer's MLP, and how many of the weights a token uses."""
    text, hidden = tree.config.get_text_config().to_dict(), shape.hidden
    dense = layers.dense_projections(tree).items()
    sides = (layers.features(layer) for name, layer in dense if not any(part in name for part in _TOKEN_MIXERS))
    widths = sum(inputs for outputs, inputs in sides if outputs == hidden)
    tables = (module for module in tree.modules() if isinstance(module, torch.nn.Embedding))
    idle = _size(table.weight for table in tables if table is not tree.get_input_embeddings())
    chosen = next((text[key] for key in _TOP_K if isinstance(text.get(key), int)), 1)
    mixtures = [module for name, module in tree.named_modules() if name.endswith(".experts")]
    for experts in mixtures:
        # Either stacked in tensors of their own, or a module for each.
        stacked = next(experts.parameters(recurse=False), None)
        weights, number = _size(experts.parameters()), len(list(experts.children()) if stacked is None else stacked)
        active = weights * min(chosen, number) // number
        idle += weights - active
        widths += active // (hidden * (3 if getattr(experts, "has_gate", True) else 2))
    intermediate = widths // shape.layers or shape.intermediate
    return replace(shape, intermediate=intermediate, idle=idle, experts_per_token=chosen if mixtures else 0)


def _with_cache(shape: ModelDims, text: Any) -> ModelDims:
    """Add the keys and values that each kind of layer keeps."""
    if not hasattr(text, "num_hidden_layers"):
        # It is not one stack of layers, so the rough count stands.
        return shape
    full = windowed = window = 0
    for kind, options, layer in zip(*get_layer_types_and_kwargs(text), text.per_layer_config, strict=False):
        if kind in _WITHOUT_KEYS:
            continue
        if "sliding" in kind and options.get("sliding_window"):
            windowed, window = windowed + _keys_and_values(layer, shape), max(window, options["sliding_window"])
        else:
            full += _keys_and_values(layer, shape)
    return replace(shape, full_cache=full if full or windowed else _BOOKKEEPING, window_cache=windowed, window=window)


def _keys_and_values(layer: Any, shape: ModelDims) -> int:
    """Return the floats that a token adds to one layer's cache."""
    heads = getattr(layer, "num_attention_heads", None) or 1
    if getattr(layer, "kv_lora_rank", None):
        # Latent attention reaches the attention function expanded, with keys and values for every head.
        return int(heads * (layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim))
    key_size = getattr(layer, "head_dim", None) or shape.hidden // heads
    value_size = getattr(layer, "v_head_dim", None) or key_size
    return int((getattr(layer, "num_key_value_heads", None) or heads) * (key_size + value_size))


def _recurrent_state(module: Any) -> int:
    """Return the values that a module itself carries from token to token: a convolution, a delta rule or Mamba."""
    if isinstance(module, torch.nn.Conv1d):
        return (module.kernel_size[0] - 1) * module.in_channels
    if hasattr(module, "num_v_heads") and hasattr(module, "head_k_dim"):
        return int(module.num_v_heads * module.head_k_dim * module.head_v_dim)
    return int(getattr(module, "ssm_state_size", 0) * getattr(module, "intermediate_size", 0))
