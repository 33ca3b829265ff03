"""Whether the kernels can run a model here. Asking compiles nothing."""

import functools
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from ..family import why_not_known


@functools.cache
def why_not_on_this_processor() -> str | None:
    try:
        from llvmlite.binding import get_host_cpu_features

        features = get_host_cpu_features()
    except (ImportError, OSError, RuntimeError) as error:
        return f"Numba cannot start ({error})"
    return None if features.get("avx2") and features.get("fma") else "this processor has no AVX2"


def why_no_kernels(model: Any, dtype: torch.dtype) -> str | None:
    if reason := why_not_known(model) or why_not_on_this_processor():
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
