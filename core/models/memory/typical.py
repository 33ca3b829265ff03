"""The likely dimensions of a model of which only the number of parameters is known."""

import math
from dataclasses import replace

from .dims import ModelDims

_LAYERS = 32
_LARGE_VOCABULARY = 150_000
_UNTIED_FROM = 6 * 10**9


def typical_dims(parameters: int) -> ModelDims:
    """Return the dimensions of a dense model of this size, in proportions like Qwen's and Llama's."""
    # A layer has about 13 × hidden² weights.
    hidden = max(4, round(math.sqrt(parameters / (13 * _LAYERS))))
    config = {
        "hidden_size": hidden,
        "intermediate_size": round(3.5 * hidden),
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": max(1, min(_LARGE_VOCABULARY, parameters // (4 * hidden))),
        "tie_word_embeddings": parameters < _UNTIED_FROM,
    }
    shape = ModelDims.from_config(config)
    return replace(shape, quantizable=max(0, parameters - shape.unquantized))
