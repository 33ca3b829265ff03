"""Faster float32 linear layers on a processor, for the few rows of a decoding step.

BLAS shares so thin a product badly among threads. As a batch of products, each thread reads its own part of the weight.
"""

import math
from functools import partial
from typing import Any

import torch

_MOST_ROWS = 16


def _product(
    weight: torch.Tensor, bias: torch.Tensor | None, parts: torch.Tensor, inputs: torch.Tensor
) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _MOST_ROWS:
        return torch.nn.functional.linear(inputs, weight, bias)
    output = torch.bmm(rows.expand(len(parts), -1, -1), parts).transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return output if bias is None else output + bias


def spread_over_threads(tree: Any) -> None:
    """Make a serving model's float32 layers split their weights among the threads."""
    for layer in tree.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_cpu:
            weight, count = layer.weight.data, math.gcd(layer.out_features, torch.get_num_threads())
            if count > 1:
                parts = weight.unflatten(0, (count, -1)).transpose(1, 2)
                layer.forward = partial(_product, weight, layer.bias, parts)  # type: ignore[method-assign]
