"""Merge QKV and gate-up projections. Their weights are laid end to end, so the fused matrix is a view."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from bitsandbytes.functional import dequantize_blockwise
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from ..kernels.weight import LinearWeight
from . import architectures


def flatten_scales(model: Any) -> None:
    """Undo double quantization, so that layers' scales can be joined. As floats they are the same numbers."""
    for layer in model.modules():
        if isinstance(layer, Linear4bit) and (state := layer.weight.quant_state).nested:
            state.absmax = (dequantize_blockwise(state.absmax, state.state2) + state.offset).float()
            state.nested, state.state2, state.offset = False, None, None


def _parts(layer: Any) -> list[torch.Tensor] | None:
    """Return a layer's weight, scales and bias, as far as it has them, or None if it cannot be fused."""
    bias = [] if layer.bias is None else [layer.bias]
    if type(layer) is torch.nn.Linear:
        return [layer.weight, *bias]
    if isinstance(layer, Linear8bitLt) and layer.state.CB is not None:
        return [layer.state.CB, layer.state.SCB, *bias]
    if isinstance(layer, Linear4bit) and not hasattr(layer, "plain_state"):
        state = layer.weight.quant_state
        if not state.nested and layer.in_features % state.blocksize == 0:
            return [layer.weight, state.absmax, *bias]
    return None


def _alike(layers: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
    parts = [_parts(layer) or [] for layer in layers]
    kinds = {tuple((tensor.dtype, tensor.device) for tensor in part) for part in parts}
    return list(zip(*parts, strict=True)) if len(kinds) == 1 else []


def merge_projections(model: Any) -> None:
    """Move the weights of projections that share an input next to each other, before they are shared."""
    for block, names in itertools.product(model.model.layers, (architectures.QKV, architectures.GATE_UP)):
        layers = [block.get_submodule(name) for name in names]
        for tensors in _alike(layers):
            whole = torch.cat([tensor.data for tensor in tensors])
            for tensor, view in zip(tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
                tensor.data = view
        for layer in layers:
            if isinstance(layer, Linear8bitLt) and layer.state.CB is not None:
                layer.weight.data = layer.state.CB


def _spanning(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    first = tensors[0].data
    in_line = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(tensors))
    if not in_line or len({tensor.untyped_storage().data_ptr() for tensor in tensors}) > 1:
        return None
    return first.as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


def fused(layers: Sequence[Any]) -> LinearWeight | None:
    """Return the layers' weights as one matrix, or None if they do not lie together or are of an unknown kind."""
    spans = [_spanning(tensors) for tensors in _alike(layers)]
    whole = [span for span in spans if span is not None]
    if not spans or len(whole) < len(spans):
        return None
    bias = None if layers[0].bias is None else whole[-1]
    if isinstance(layers[0], Linear8bitLt):
        return LinearWeight(whole[0], bias, row_scales=whole[1])
    if not isinstance(layers[0], Linear4bit):
        return LinearWeight(whole[0], bias)
    state = copy.copy(layers[0].weight.quant_state)
    state.absmax, state.shape = whole[1], torch.Size((sum(each.out_features for each in layers), state.shape[1]))
    return LinearWeight(whole[0], bias, quant_state=state)
