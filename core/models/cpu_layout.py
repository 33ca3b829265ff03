"""Pack and unpack 4-bit weights for processors with AVX-512 BF16.

The packed layout decodes several times faster, but silently passes no gradient: the loss looks right.
bitsandbytes switches a layer to it in place at the first evaluation. So that switch is turned off everywhere; the
base is packed here, once, if our own kernels cannot serve it; and a trainer is only ever given an unpacked copy.
"""

import copy
import ctypes
from functools import partial
from typing import Any

import torch
from bitsandbytes import functional, matmul_4bit
from bitsandbytes.cextension import lib
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from ..kernels.cpu import support
from .architectures import why_not_known

_ROWS_IN_A_BLOCK = 32
_TOLERANCE = 0.02


def why_no_kernels(model: Any, dtype: torch.dtype) -> str | None:
    """Say why the CPU runner's kernels cannot run this model here."""
    if reason := why_not_known(model) or support.why_not_on_this_processor():
        return reason
    if dtype == torch.float16:
        return "it runs in float16"
    config = model.config
    if any(
        size % 16 for size in (config.hidden_size, config.intermediate_size, model.model.layers[0].self_attn.head_dim)
    ):
        return "its sizes are not multiples of 16"
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            state = layer.weight.quant_state
            if state.blocksize != 64 or layer.in_features % 64 or state.nested:
                return "its 4-bit rows are not whole blocks of 64"
        elif isinstance(layer, torch.nn.Linear) and type(layer) not in (torch.nn.Linear, Linear8bitLt):
            return f"its layers are {type(layer).__name__}"
    return None


def arrange(model: Any, device: torch.device, dtype: torch.dtype, *, pack: bool = True) -> tuple[int, list[str]]:
    """Pack what can be packed. Returns the bytes that an unpacked copy takes, and what was decided."""
    layers = [module for module in model.modules() if isinstance(module, Linear4bit)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False
    if not pack or device.type != "cpu" or dtype != torch.bfloat16 or not functional.has_avx512bf16():
        return 0, []
    layers = [layer for layer in layers if _has_packable_shape(layer)]
    if not layers:
        return 0, []
    one_of_each_shape = {tuple(layer.weight.quant_state.shape): layer for layer in layers}
    if not all(map(_packs_faithfully, one_of_each_shape.values())):
        return 0, ["The packed 4-bit kernel disagreed with the plain one here, so the slower, plain one is used."]
    for layer in layers:
        layer.plain_state = layer.weight.quant_state
        layer.weight.data, layer.weight.quant_state = _pack(layer)
        layer.quant_state = layer.weight.quant_state
    note = "4-bit weights are packed for this processor; a training job unpacks a copy of its own."
    return sum(layer.weight.nbytes for layer in layers), [note]


def _has_packable_shape(layer: Any) -> bool:
    state = layer.weight.quant_state
    return bool(state.shape[0] % _ROWS_IN_A_BLOCK == 0 and state.shape[1] % state.blocksize == 0)


def _pack(layer: Any) -> tuple[torch.Tensor, Any]:
    packed, state = functional._convert_weight_packed_for_cpu(layer.weight.data, copy.copy(layer.weight.quant_state))
    return packed, state


def _unpack(packed: torch.Tensor, state: Any) -> torch.Tensor:
    codes: torch.Tensor = functional._convert_weight_packed_for_cpu_inverse(packed, copy.copy(state))[0]
    return codes


def _packed_product(packed: torch.Tensor, state: Any, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    """Multiply by a packed weight, calling bitsandbytes' kernel directly: its Python adds half as much again."""
    height, width = state.shape
    if inputs.shape[-1] != width:
        raise ValueError(f"a layer of width {width} was given {inputs.shape[-1]}")
    rows = inputs.to(torch.bfloat16).contiguous()
    output = rows.new_empty(*rows.shape[:-1], height)
    getattr(lib, f"gemv_4bit_inference_cpu_{state.quant_type}_bf16")(
        *map(ctypes.c_int64, (rows.numel() // width, height, width)),
        *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (rows, packed, state.absmax, output)),
        *map(ctypes.c_int64, (state.blocksize, width, height)),
    )
    return (output if bias is None else output.add_(bias)).to(inputs.dtype)


def _packs_faithfully(layer: Any) -> bool:
    inputs = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    packed, state = _pack(layer)
    plain = matmul_4bit(inputs, layer.weight.data, layer.weight.quant_state).float()
    error = (_packed_product(packed, state, None, inputs).float() - plain).norm()
    return bool(error <= _TOLERANCE * plain.norm()) and torch.equal(_unpack(packed, state), layer.weight.data)


def shorten_calls(tree: Any) -> None:
    """Make a shared model's packed layers call the kernel directly."""
    for layer in tree.modules():
        if hasattr(layer, "plain_state"):
            layer.forward = partial(_packed_product, layer.weight.data, layer.weight.quant_state, layer.bias)


def unpack_tree(tree: Any) -> None:
    """Give a shared model the plain layout, bit for bit as it was before packing."""
    for layer in tree.modules():
        if hasattr(layer, "plain_state"):
            layer.weight.data = _unpack(layer.weight.data, layer.weight.quant_state)
            layer.weight.quant_state = layer.quant_state = layer.plain_state
            del layer.plain_state
