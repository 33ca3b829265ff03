"""How a checkpoint that is stored quantized is loaded, by its config's `quantization_config`."""

from collections.abc import Mapping
from typing import Any


def is_dequantized(stored: Mapping[str, Any]) -> bool:
    """Say whether a format is turned into floats at load, and then quantized as any checkpoint is.

    transformers runs these two only with kernels that it fetches from the Hub, and cannot train on MXFP4.
    """
    method = stored.get("quant_method")
    # Scales that are stored as exponents would be misread as they are cast.
    return method == "mxfp4" or (method == "fp8" and stored.get("scale_fmt", "float") == "float")


def loads_as_stored(config: Mapping[str, Any]) -> bool:
    """Say whether a checkpoint keeps the quantization that it is stored in, whatever is asked for."""
    stored = config.get("quantization_config")
    return bool(stored) and not is_dequantized(stored or {})
