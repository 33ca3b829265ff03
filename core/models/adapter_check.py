"""Check that a PEFT adapter fits a base, from shapes and names, before anything is loaded."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ..common.errors import InvalidInputError
from .adapter_names import PREFIX, ModelNames

Shapes = Mapping[str, tuple[int, ...]]
LORA_KEY = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_([AB])\.weight")

# PEFT rewrites the base's weights when it loads one of these.
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_VOCABULARY_LAYER = re.compile(r"\b(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings|tok_embeddings)\.")
_NOT_BY_TOKEN = re.compile(r"lora_A|lora_embedding_B|trainable_tokens")
_MERGE = (
    "Where you trained it, save PEFT's merge_and_unload() and the tokenizer to one folder with save_pretrained. "
    "Then give that folder as the base, with no adapter."
)


def check_adapter(config: Mapping[str, Any], shapes: Shapes, model: str, model_shapes: Shapes) -> None:
    if config.get("peft_type") != "LORA" or not any(".lora_" in name for name in shapes):
        raise InvalidInputError("This is not a LoRA adapter, which is the only kind that Greenroom serves.")
    if str(config.get("init_lora_weights")).lower().startswith(_REWRITES_BASE):
        raise InvalidInputError(
            f"This adapter ({config['init_lora_weights']}) works only on altered base weights. "
            "Save it with PEFT's path_initial_model_for_weight_conversion, which makes it a plain LoRA."
        )
    for key in ("r", "lora_alpha"):
        if not isinstance(config.get(key, 8), int | float):
            raise InvalidInputError(f"This adapter's {key} is {config[key]!r:.40}, not a number. Correct its config.")
    names, stored = ModelNames(model_shapes), shapes
    shapes = {new: stored[old] for old, new in names.tensor_names(stored).items()}
    if len(shapes) < len(stored):
        raise InvalidInputError("This adapter holds one layer under two names. Save it again from one model.")
    misfits = {name: why for name, shape in shapes.items() if (why := _misfit(name, shape, shapes, model_shapes))}
    # Another model's vocabulary would come with other layers too.
    problem = next((why for name, why in misfits.items() if not _VOCABULARY_LAYER.search(name)), None)
    if not problem and (resized := _other_vocabulary(config, shapes, model_shapes)):
        raise InvalidInputError(
            f"This adapter does not fit {model}: {resized}, as tokens were added or the embeddings were resized for "
            f"its training. {_MERGE}"
        )
    if problem := problem or next(iter(misfits.values()), None):
        raise InvalidInputError(f"This adapter does not fit {model}: {problem}. {_remedy(config, model)}")
    if not any(".lora_" in name for name in names.tensor_names(stored, text_only=True)):
        raise InvalidInputError("This adapter changes only how pictures or sound are read, and Greenroom serves text.")


def _remedy(config: Mapping[str, Any], model: str) -> str:
    origin = str(config.get("base_model_name_or_path") or "")
    if not origin:
        return "Give the model that it was trained on as the base."
    if PurePath(origin).name.lower() != PurePath(model).name.lower():
        return f"It was made for {origin}; give that as the base."
    return f"It names that model, so it was trained on an altered copy or as another class. {_MERGE}"


def _other_vocabulary(config: Mapping[str, Any], shapes: Shapes, model_shapes: Shapes) -> str | None:
    size = next((shape[0] for name, shape in model_shapes.items() if _VOCABULARY_LAYER.search(name)), None)
    if size is None:
        return None
    for name, shape in shapes.items():
        if len(shape) == 2 and _VOCABULARY_LAYER.search(name) and not _NOT_BY_TOKEN.search(name):
            own = shape[1] if name.endswith("lora_embedding_A") else shape[0]
            if own != size:
                return f"it has {own:,} tokens and the model has {size:,}"
    indices = config.get("trainable_token_indices") or []
    for tokens in indices.values() if isinstance(indices, dict) else [indices]:
        if isinstance(tokens, list) and any(isinstance(token, int) and token >= size for token in tokens):
            return f"it trains tokens beyond the model's {size:,}"
    return None


def _misfit(name: str, shape: tuple[int, ...], shapes: Shapes, model_shapes: Shapes) -> str | None:
    match = LORA_KEY.fullmatch(name)
    if not match:
        whole = model_shapes.get(name.removeprefix(PREFIX).replace(".base_layer", ""), shape)
        return None if whole == shape else f"its {name.removeprefix(PREFIX)} is {shape}, and the model's is {whole}"
    layer = match[1]
    down, up = (shapes.get(f"{PREFIX}{layer}.lora_{half}.weight", ()) for half in "AB")
    if len(down) != 2 or len(up) != 2 or down[0] != up[1]:
        return f"its two matrices for {layer} do not pair up"
    expected = model_shapes.get(f"{layer}.weight")
    if expected is None:
        # Adapters on fused experts name a module that holds several parameters.
        holder = layer.replace(".base_layer", "") + "."
        return None if any(other.startswith(holder) for other in model_shapes) else f"the model has no {layer}"
    # GPT-2's layers store their weights transposed.
    if (up[0], down[1]) not in (expected, expected[::-1]):
        return f"its {layer} is {up[0]} × {down[1]}, and the model's is {' × '.join(map(str, expected))}"
    return None
