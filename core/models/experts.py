"""A mixture's experts in 4 bits. transformers stacks them in one tensor, which bitsandbytes would leave as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..kernels.experts import ExpertWeights, grouped_linear
from .layers import fused_experts, matrix_names

GroupedLinear = Callable[[torch.Tensor, ExpertWeights, torch.Tensor], torch.Tensor]


def quantize(experts: Any, name: str, matrices: torch.Tensor) -> torch.nn.Parameter:
    """Return the codes that are to stand for one of a module's stacked matrices, and give the module their scales."""
    weights = ExpertWeights.quantized(matrices.mT if experts.is_transposed else matrices)
    experts.register_buffer(f"{name}_scales", weights.scales)
    return torch.nn.Parameter(weights.data, requires_grad=False)


def _weights(experts: Any, name: str) -> ExpertWeights:
    data, scales = getattr(experts, name), getattr(experts, f"{name}_scales", None)
    return ExpertWeights(data.mT if scales is None and experts.is_transposed else data, scales)


def _quantized(model: Any) -> list[Any]:
    return [experts for experts in fused_experts(model).values() if hasattr(experts, "down_proj_scales")]


def mix(
    experts: Any,
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    product: GroupedLinear = grouped_linear,
) -> torch.Tensor:
    """Pass [tokens, hidden] states through each token's `chosen` experts, and add the results up by their `shares`."""
    owners, order = chosen.flatten().sort(stable=True)
    bounds = torch.searchsorted(owners, torch.arange(len(experts.down_proj) + 1, device=owners.device))

    def project(inputs: torch.Tensor, name: str) -> torch.Tensor:
        output = product(inputs, _weights(experts, name), bounds)
        return output + getattr(experts, f"{name}_bias").index_select(0, owners) if experts.has_bias else output

    first, second = matrix_names(experts)
    # Repeated and then permuted, so that the gradient adds up in a fixed order.
    wide = project(hidden[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order), first)
    output = project(experts._apply_gate(wide) if experts.has_gate else experts.act_fn(wide), second)
    if experts.has_post_expert_norm:
        output = experts._apply_post_expert_norm(output, owners)
    output = output.index_select(0, order.argsort()).view(*chosen.shape, -1)
    return (output * shares[..., None]).sum(dim=1).to(hidden.dtype)


def use_codes(model: Any) -> None:
    """Make the modules whose experts have been quantized compute with the codes."""
    for experts in _quantized(model):
        experts.forward = partial(mix, experts)


def dequantized_bytes(model: Any, dtype: torch.dtype) -> int:
    """Return the memory that `dequantize` takes."""
    codes = (getattr(experts, name) for experts in _quantized(model) for name in matrix_names(experts))
    return sum(2 * each.numel() * dtype.itemsize for each in codes)


def dequantize(tree: Any, dtype: torch.dtype) -> None:
    """Give a shared model experts of its own in floats, for an adapter that changes them."""
    for experts in _quantized(tree):
        for name in matrix_names(experts):
            weights = _weights(experts, name)
            matrices = weights.dense(torch.arange(len(weights.data), device=weights.data.device), dtype)
            plain = matrices.mT.contiguous() if experts.is_transposed else matrices
            setattr(experts, name, torch.nn.Parameter(plain, requires_grad=False))
            delattr(experts, f"{name}_scales")
        del experts.forward
