"""Open a checkpoint with transformers: its config, its tokenizer, its class and its shapes."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from ..common.errors import DoesNotFitError, InvalidInputError
from . import layers, runtime
from .stored_formats import USE_ORIGINAL, is_bitsandbytes, is_dequantized

_LOADED_AS_TEXT = ("emu3", "llama4", "mllama")
"""Their multimodal classes do not simply wrap a language model."""


@contextlib.contextmanager
def explaining_failure(model: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InvalidInputError(
                f"{model} needs to run code of its own. If you trust its author, add it to the trusted_models setting."
            ) from None
        if "dispatched on the CPU or the disk" in str(error):
            raise DoesNotFitError(f"The layers of {model} do not fit in the GPUs together. Use fewer bits.") from None
        if unknown := re.search(r"model type `(.+?)` but Transformers does not recognize", str(error)):
            raise InvalidInputError(
                f"{model} is a {unknown[1]} model, which transformers {transformers.__version__} does not know. "
                "Update transformers in Greenroom's environment, or choose another base."
            ) from None
        if isinstance(error, ImportError):
            raise InvalidInputError(
                f"{model} needs a library that is missing: {_first_sentence(error)} "
                "Install it in Greenroom's environment and restart the engine, or choose another base."
            ) from error
        first_line = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"transformers cannot load {model}: {first_line} Choose another base.") from error


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:300] + "."


def require_stored_format(model: str, stored: Mapping[str, Any]) -> None:
    """Raise unless what is installed can load a checkpoint with this `quantization_config`."""
    if is_dequantized(stored) or is_bitsandbytes(stored):
        return
    if (method := stored.get("quant_method")) not in AUTO_QUANTIZER_MAPPING:
        # transformers would only warn, and read the codes as if they were weights.
        kind = f"as {method}" if method else "in a way"
        raise InvalidInputError(f"{model} is quantized {kind} that transformers cannot read. {USE_ORIGINAL}")
    try:
        AutoHfQuantizer.from_config(dict(stored), pre_quantized=True).validate_environment(device_map=None)
    except (ImportError, RuntimeError, ValueError) as error:
        raise InvalidInputError(
            f"{model} is quantized as {method}, which cannot be loaded here: {_first_sentence(error)} {USE_ORIGINAL}"
        ) from error


def is_multimodal(config: Any) -> bool:
    """Say whether a checkpoint is loaded as its multimodal class, so that its layers have that class's names."""
    if config.model_type in _LOADED_AS_TEXT or config.get_text_config() is config:
        return False
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_config(model: str, folder: Path, trusted: bool) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted, local_files_only=True)
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not (causal or is_multimodal(config)) or config.is_encoder_decoder or not getattr(config, "is_decoder", True):
        raise InvalidInputError(f"{model} is a {config.model_type} model, which cannot chat. Choose a causal one.")
    return config


def load_tokenizer(model: str, folder: Path, trusted: bool) -> Any:
    with explaining_failure(model):
        load_config(model, folder, trusted)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, local_files_only=True)


def auto_class(config: Any) -> Any:
    """Return the class that loads the whole of a checkpoint."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def drop_towers(model: Any) -> list[str]:
    """Remove what reads pictures and sound from a model, and return those modules' names."""
    names = layers.towers(model)
    for holder, _, name in (each.rpartition(".") for each in names):
        setattr(model.get_submodule(holder), name, None)
    return names


def load_for_text(folder: Path, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Load a checkpoint without reading its towers. Also returns transformers' report on the weights."""
    options |= {"config": config, "output_loading_info": True}
    if not is_multimodal(config):
        model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
        return model, report
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

    def build(model: Any, config: Any) -> None:
        model.__class__ = whole
        whole.__init__(model, config)
        ignored = {*(model._keys_to_ignore_on_load_unexpected or ()), *map(re.escape, drop_towers(model))}
        model._keys_to_ignore_on_load_unexpected = ignored

    # `from_pretrained` has no hook between building a model and filling it.
    without_towers: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    model, report = without_towers.from_pretrained(folder, **options)
    return model, report


def skeleton(model: str, folder: Path, trusted: bool) -> Any:
    """Build the whole model on the meta device, where it has shapes and no weights."""
    with runtime.TORCH_STATE_LOCK.held(), explaining_failure(model), torch.device("meta"):
        config = load_config(model, folder, trusted)
        return auto_class(config).from_config(config, trust_remote_code=trusted)


def parameter_shapes(model: str, folder: Path, trusted: bool) -> dict[str, tuple[int, ...]]:
    parameters = skeleton(model, folder, trusted).named_parameters(remove_duplicate=False)
    return {name: tuple(tensor.shape) for name, tensor in parameters}
