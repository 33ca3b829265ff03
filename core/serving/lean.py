"""A Llama's or Qwen's forward pass in few operations, since on a GPU a decoding step is mostly their launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from ..models import family
from ..models.fusing import fused
from .attention import Pass
from .stack import AdapterStack


def _normalize(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


class _Projection:
    """Layers that share an input, as one product where their weights lie together."""

    def __init__(self, tree: Any, stack: AdapterStack, prefix: str, names: Sequence[str]) -> None:
        self._stack, self._names = stack, [prefix + name for name in names]
        self._layers = [tree.get_submodule(name) for name in self._names]
        self._heights = [layer.out_features for layer in self._layers]
        self._product = fused(self._layers)

    def __call__(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        if self._product is None:
            # The stack's hooks add the adapters.
            return [layer(inputs) for layer in self._layers]
        parts = self._product(inputs).split(self._heights, dim=-1)
        return [self._stack.add(name, inputs, part) for name, part in zip(self._names, parts, strict=True)]


class LeanForward:
    def __init__(self, tree: Any, stack: AdapterStack) -> None:
        self._tree = tree
        kinds = (family.QKV, family.OUT, family.GATE_UP, family.DOWN)
        self._layers = [
            (layer, [_Projection(tree, stack, f"model.layers.{number}.", names) for names in kinds])
            for number, layer in enumerate(tree.model.layers)
        ]

    def __call__(self, tokens: torch.Tensor, current: Pass) -> torch.Tensor:
        inner, size = self._tree.model, self._tree.model.layers[0].self_attn.head_dim
        hidden = inner.embed_tokens(tokens.flatten())
        cosines, sines = (table[:, :, None] for table in inner.rotary_emb(hidden, current.positions))
        # With the sign here, a head is turned by rolling it halfway round.
        sines = torch.cat([-sines[..., : size // 2], sines[..., size // 2 :]], dim=-1)
        for number, (layer, (qkv, out, gate_up, down)) in enumerate(self._layers):
            attention = layer.self_attn
            parts = qkv(_normalize(layer.input_layernorm, hidden))
            query, key, value = (part.reshape(*tokens.shape, -1, size) for part in parts)
            if hasattr(attention, "q_norm"):
                query, key = _normalize(attention.q_norm, query), _normalize(attention.k_norm, key)
            both = torch.cat([query, key], dim=2)
            both = torch.addcmul(both * cosines, both.roll(size // 2, dims=-1), sines).transpose(1, 2)
            query, key = both.split([query.shape[2], key.shape[2]], dim=1)
            attended = current.attend(number, query, key, value.transpose(1, 2), attention.scaling, None)
            hidden = hidden + out(attended.flatten(0, 1).flatten(1))[0]
            gate, up = gate_up(_normalize(layer.post_attention_layernorm, hidden))
            hidden = hidden + down(silu(gate) * up)[0]
        logits: torch.Tensor = self._tree.lm_head(_normalize(inner.norm, hidden.unflatten(0, tokens.shape)[:, -1]))
        return logits
