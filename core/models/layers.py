"""Sort a transformers model's modules by their part: towers, experts, routers and dense projections.

These work on a loaded model and on the meta device alike, so an estimate counts what a load does.
"""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..kernels.experts import SCALE_BLOCK

_ROUTERS = ("gate", "router", "shared_expert_gate")


def language_prefix(model: Any) -> str:
    """Return what a multimodal model's text layers' names begin with, such as `model.language_model.`. Else ''."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next(f"{name}." if name else "" for name, module in model.named_modules() if module is decoder)


def towers(model: Any) -> list[str]:
    """Return the names of the models inside a multimodal one that read pictures or sound."""
    if not (prefix := language_prefix(model)):
        return []
    holder = prefix[:-1].rpartition(".")[0]
    children = model.get_submodule(holder).named_children()
    names = (f"{holder}.{name}".lstrip(".") for name, child in children if isinstance(child, PreTrainedModel))
    return [name for name in names if f"{name}." != prefix]


def linear_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}


def features(layer: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of output and input features."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def quantizable_layers(model: Any) -> dict[str, Any]:
    """Return the language model's linear layers, less the output layer and routers, whose choices rounding upsets."""
    prefix, head = language_prefix(model), model.get_output_embeddings()
    mixtures = [name for name, module in model.named_modules() if "experts" in module._modules]
    routers = tuple(f"{mixture}.{name}." for mixture in mixtures for name in _ROUTERS)
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if name.startswith(prefix) and layer is not head and not f"{name}.".startswith(routers)
    }


def dense_projections(model: Any) -> dict[str, Any]:
    """Return the language model's linear layers that every token passes through, less the output layer and routers."""
    return {name: layer for name, layer in quantizable_layers(model).items() if ".experts." not in name}


def fused_experts(model: Any) -> dict[str, Any]:
    """Return the modules that hold a layer's experts stacked, behind transformers' experts interface."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def matrix_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def quantizable_experts(model: Any) -> list[str]:
    """Return the names of the experts' stacked matrices that 4 bits shrink. Their rows must be whole blocks."""
    return [
        f"{path}.{name}"
        for path, experts in fused_experts(model).items()
        for names, inputs in [(matrix_names(experts), 1 if experts.is_transposed else 2)]
        if all(getattr(experts, name).shape[inputs] % SCALE_BLOCK == 0 for name in names)
        for name in names
    ]
