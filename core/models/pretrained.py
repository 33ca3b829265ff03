"""Read a model's config, tokenizer and parameter shapes with transformers, without loading its weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..common.errors import DoesNotFitError, InvalidInputError
from . import runtime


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
        first_line = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"transformers cannot load {model}: {first_line} Choose another base.") from error


def load_config(model: str, folder: Path, trusted: bool) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted, local_files_only=True)
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not causal or config.is_encoder_decoder or not getattr(config, "is_decoder", True):
        raise InvalidInputError(f"{model} is a {config.model_type} model, which cannot chat. Choose a causal one.")
    return config


def load_tokenizer(model: str, folder: Path, trusted: bool) -> Any:
    with explaining_failure(model):
        load_config(model, folder, trusted)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, local_files_only=True)


def parameter_shapes(model: str, folder: Path, trusted: bool) -> dict[str, tuple[int, ...]]:
    with runtime.TORCH_STATE_LOCK.held(), explaining_failure(model), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(load_config(model, folder, trusted), trust_remote_code=trusted)
    return {name: tuple(tensor.shape) for name, tensor in skeleton.named_parameters(remove_duplicate=False)}
