"""Quantize a base as transformers loads it, a tensor at a time.

To bitsandbytes' quantizers these add a mixture's experts, and checkpoints that are stored in FP8 or MXFP4.
"""

import re
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.integrations.mxfp4 import Mxfp4Dequantize, convert_moe_packed_tensors
from transformers.quantizers.auto import AutoHfQuantizer, register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from ..schema.models import Quantization
from . import experts, layers
from .stored_formats import is_dequantized, stored_format


def quantization_options(config: Any, quantization: Quantization, dtype: torch.dtype) -> dict[str, Any]:
    """Return `from_pretrained`'s arguments for a precision. `config` is changed to go with them."""
    if stored := stored_format(config.to_dict()):
        if not is_dequantized(stored):
            return {}
        stored = stored | {"dequantize": True}
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    if quantization == "none":
        if stored:
            config.quantization_config = stored
        return {}
    options = BitsAndBytesConfig(
        load_in_4bit=quantization == "4bit",
        load_in_8bit=quantization == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    options.quant_method, options.stored = f"greenroom_{quantization}", stored
    return {"quantization_config": options}


class _Mxfp4ByExpert(ConversionOps):  # type: ignore[misc]
    """Dequantizes an expert at a time. transformers takes a layer's at once, in 6 GB for gpt-oss-20b."""

    def convert(self, input_dict: dict[str, Any], model: Any, full_layer_name: str, **_: Any) -> dict[str, Any]:
        name, like = full_layer_name.rpartition(".")[2], model.get_parameter(full_layer_name)
        (blocks,), (scales,) = (input_dict[f"{name}_{part}"] for part in ("blocks", "scales"))
        matrices = blocks.new_empty(like.shape, dtype=like.dtype)
        for matrix, *stored in zip(matrices, blocks.split(1), scales.split(1), strict=True):
            matrix.copy_(convert_moe_packed_tensors(*stored, dtype=like.dtype)[0])
        return {full_layer_name: matrices}


class _LanguageLayers:
    """Quantizes `layers.quantizable_layers`, after the stored format's own quantizer has made floats of them."""

    quantization_config: Any

    @staticmethod
    def get_modules_to_not_convert(model: Any, _skipped: object, in_float32: list[str] | None) -> list[str]:
        others = layers.linear_layers(model).keys() - layers.quantizable_layers(model).keys()
        return [*map(re.escape, others), *(in_float32 or ())]

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        if not (stored := self.quantization_config.stored):
            return conversions
        conversions = AutoHfQuantizer.from_config(stored).update_weight_conversions(conversions, model)
        for steps in (getattr(each, "operations", []) for each in conversions):
            steps[:] = [_Mxfp4ByExpert() if isinstance(step, Mxfp4Dequantize) else step for step in steps]
        return conversions


@register_quantizer("greenroom_8bit")
class _Int8(_LanguageLayers, Bnb8BitHfQuantizer):  # type: ignore[misc]
    pass


class _QuantizeEither(ConversionOps):  # type: ignore[misc]
    def __init__(self, of_layers: Any, stacked: list[str]) -> None:
        self._of_layers, self._stacked = of_layers, stacked

    def convert(self, input_dict: dict[str, Any], model: Any, **options: Any) -> dict[str, Any]:
        result = {}
        for name, value in input_dict.items():
            if name in self._stacked:
                path, _, kind = name.rpartition(".")
                matrices = (value[0] if isinstance(value, list) else value).detach()
                result[name] = experts.quantize(model.get_submodule(path), kind, matrices)
            else:
                result |= self._of_layers.convert({name: value}, model=model, **options)
        return result


@register_quantizer("greenroom_4bit")
class _NF4(_LanguageLayers, Bnb4BitHfQuantizer):  # type: ignore[misc]
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._stacked = layers.quantizable_experts(model)
        super()._process_model_before_weight_loading(model, **options)

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        return name in self._stacked or bool(super().param_needs_quantization(model, name, **options))

    def get_quantize_ops(self) -> Any:
        return _QuantizeEither(super().get_quantize_ops(), self._stacked)
