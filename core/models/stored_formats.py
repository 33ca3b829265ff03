"""How a checkpoint that is stored quantized is loaded, by its config's `quantization_config`."""

from collections.abc import Mapping
from typing import Any

from .memory.dims import BYTES_PER_WEIGHT

USE_ORIGINAL = "Choose the model that it was made from, which can be loaded in 4 or 8 bits."
_ON_HUB_KERNELS = ("eetq", "fbgemm_fp8", "fp8", "gguf", "metal", "mxfp8", "nvfp4")
_SCALE_BYTES = 2.5 / 128
"""GPTQ and its like keep a 16-bit scale and a 4-bit zero for each group, usually of 128 weights."""


def stored_format(config: Mapping[str, Any]) -> Any:
    """Return a checkpoint's `quantization_config`, or {}. A multimodal one may have it only for its language model."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next(filter(None, (part.get("quantization_config") for part in parts)), {})


def is_dequantized(stored: Mapping[str, Any]) -> bool:
    """Say whether a format is turned into floats at load, and then quantized as any checkpoint is.

    transformers runs these two only with kernels that it fetches from the Hub, and cannot train on MXFP4.
    """
    method = stored.get("quant_method")
    # Scales that are stored as exponents would be misread as they are cast.
    return method == "mxfp4" or (method == "fp8" and stored.get("scale_fmt", "float") == "float")


def loads_as_stored(config: Mapping[str, Any]) -> bool:
    """Say whether a checkpoint keeps the quantization that it is stored in, whatever is asked for."""
    return bool(stored := stored_format(config)) and not is_dequantized(stored)


def needs_hub_kernels(stored: Mapping[str, Any]) -> bool:
    """Say whether transformers would fetch code from the Hub to run a format."""
    return stored.get("quant_method") in _ON_HUB_KERNELS and not is_dequantized(stored)


def is_bitsandbytes(stored: Mapping[str, Any]) -> bool:
    return bool(stored.get("load_in_4bit") or stored.get("load_in_8bit"))


def stored_width(stored: Mapping[str, Any]) -> float:
    """Return the bytes of a quantized weight, with its share of the scales, in a format that loads as it is stored."""
    if stored.get("load_in_8bit"):
        return BYTES_PER_WEIGHT["8bit"]
    if stored.get("load_in_4bit"):
        # Double quantization keeps each block's scale in a byte.
        return 0.5 + 1 / 64 if stored.get("bnb_4bit_use_double_quant") else BYTES_PER_WEIGHT["4bit"]
    groups = (group.get("weights") or {} for group in (stored.get("config_groups") or {}).values())
    bits = stored.get("bits") or max((weights.get("num_bits", 4) for weights in groups), default=4)
    return float(bits) / 8 + _SCALE_BYTES
