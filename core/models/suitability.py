"""Refuse a checkpoint that cannot chat here, as far as that shows without torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..common.errors import InvalidInputError
from .encoder_config import MODULES
from .stored_formats import USE_ORIGINAL, needs_hub_kernels, stored_format

_OTHER_HEAD = re.compile(r".*(?<!LMHead)Model|.*For(\w*Classification|MaskedLM|QuestionAnswering)")


def require_chat_checkpoint(model: str, folder: Path, config: Mapping[str, Any]) -> None:
    """Raise if a checkpoint was saved for another task than writing text, or in a format that needs kernels."""
    if (folder / MODULES).exists():
        raise InvalidInputError(
            f"{model} is an embedding model, which cannot chat. Choose a causal language model, and give this one "
            "as the embedding_model setting."
        )
    classes = config.get("architectures")
    # Code of a model's own names its classes as it likes.
    if isinstance(classes, list) and classes and "auto_map" not in config and _OTHER_HEAD.fullmatch(str(classes[0])):
        raise InvalidInputError(f"{model} is a {classes[0]}, which cannot chat. Choose a causal language model.")
    if not isinstance(stored := stored_format(config), dict):
        raise InvalidInputError(f"The quantization_config of {model} is not a JSON object. {USE_ORIGINAL}")
    if needs_hub_kernels(stored):
        raise InvalidInputError(
            f"{model} is stored in a form of {stored['quant_method']} that runs only with kernels from the Hub, "
            f"which Greenroom does not fetch. {USE_ORIGINAL}"
        )
