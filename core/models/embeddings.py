"""Detect untrained tokens from a model's output embeddings, without loading the model."""

import functools
from pathlib import Path

import torch
from safetensors import safe_open

from .folder import tensor_shapes, weight_files

# In order: a model with tied weights stores only its input embeddings.
_OUTPUT_LAYERS = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_NEIGHBOURS = 128


@functools.lru_cache(maxsize=64)
def is_untrained(folder: Path, _revision: str, token: int) -> bool:
    """Say whether a token was absent from pre-training. Those end up alike or near zero, so cannot be sampled."""
    homes = {name: folder / file for file in weight_files(folder) for name in tensor_shapes(folder / file)}
    name = next((name for layer in _OUTPUT_LAYERS for name in homes if name.endswith(layer)), None)
    if name is None:
        return False
    with safe_open(homes[name], framework="pt") as file:
        matrix = file.get_slice(name)
        size = matrix.get_shape()[0]
        if token >= size:
            return True
        start = max(0, token - _NEIGHBOURS)
        near = matrix[start : min(size, token + _NEIGHBOURS)].float()
        ordinary = matrix[size // 4 : size // 4 + _NEIGHBOURS].float()
    own = near[token - start]
    others = torch.cat([near[: token - start], near[token - start + 1 :]])
    usual_distance = (ordinary - ordinary.mean(dim=0)).norm(dim=1).median()
    return bool(min(own.norm(), (others - own).norm(dim=1).min()) < 0.05 * usual_distance)
