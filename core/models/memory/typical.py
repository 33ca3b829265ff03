"""The likely dimensions of a model of which only the number of parameters is known."""

import math
from dataclasses import replace

from .dims import ModelDims

_LAYERS = 32
_LARGE_VOCABULARY = 150_000
_UNTIED_FROM = 6 * 10**9
_EXPERTS_PER_TOKEN = 8


def typical_dims(parameters: int, active: int | None = None) -> ModelDims:
    """Return the dimensions of a model of this size, in proportions like Qwen's and Llama's.

    `active` is for a mixture of experts: the parameters that a token passes through.
    """
    # A layer has about 13 × hidden² weights.
    used = min(active or parameters, parameters)
    hidden = max(4, round(math.sqrt(used / (13 * _LAYERS))))
    config = {
        "hidden_size": hidden,
        "intermediate_size": round(3.5 * hidden),
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": max(1, min(_LARGE_VOCABULARY, used // (4 * hidden))),
        "tie_word_embeddings": parameters < _UNTIED_FROM,
    }
    shape = ModelDims.from_config(config)
    rest = max(0, parameters - shape.unquantized)
    if used == parameters:
        return replace(shape, quantizable=rest)
    # About a third of what a token passes through is attention, and a LoRA adapts only that.
    dense = min(rest, used // 3)
    return replace(
        shape,
        quantizable=dense,
        experts=rest - dense,
        experts_per_token=_EXPERTS_PER_TOKEN,
        idle=parameters - used,
        lora_weights=shape.lora_weights // 3,
    )
