"""The forward pass of a Llama, Qwen 2 or Qwen 3 on a flat batch, written once for torch's operations and Triton's."""

import itertools
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from ..kernels import reference
from ..kernels.weight import LinearWeight
from ..models import architectures, merge_projections

P = TypeVar("P")
Rotation = tuple[torch.Tensor, torch.Tensor]
"""Cosines and sines, float32 [tokens, head size / 2]."""
HEAD = "lm_head"


class Projection:
    """Linear layers that share an input, with their outputs side by side."""

    def __init__(self, tree: Any, names: list[str], first_module: int) -> None:
        self.names, self.first_module = names, first_module
        layers = [tree.get_submodule(name) for name in names]
        self.width: int = layers[0].in_features
        self.heights: list[int] = [layer.out_features for layer in layers]
        self.weight = merge_projections.fused(layers)
        """All of them as one matrix, or None if they are not of a kind or a layout for that."""
        # A lone float layer may have been given a faster product for this processor.
        as_modules = self.weight is None or (len(layers) == 1 and "forward" in vars(layers[0]))
        self._products = layers if as_modules or not self.weight else [partial(reference.linear, weight=self.weight)]

    @property
    def fused_weight(self) -> LinearWeight:
        if self.weight is None:
            raise ValueError(f"{self.names[0]} is not of a kind that the kernels read")
        return self.weight

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: list[torch.Tensor] = [product(inputs) for product in self._products]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class Layer(NamedTuple):
    input_gain: torch.Tensor
    qkv: Projection
    head_gains: tuple[torch.Tensor, torch.Tensor] | None
    """For the norms of query and key heads, which Qwen 3 has."""
    out: Projection
    mlp_gain: torch.Tensor
    gate_up: Projection
    down: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.out, self.gate_up, self.down


class LlamaOps(Protocol[P]):
    """One step's operations. `P` is a projection's output, in whatever form the operation after it takes."""

    def project(self, inputs: torch.Tensor, projection: Projection) -> P: ...

    def add_rms_norm(
        self, residual: torch.Tensor, update: P | None, gain: torch.Tensor, epsilon: float
    ) -> torch.Tensor: ...

    def attend(self, qkv: P, rotation: Rotation, number: int) -> torch.Tensor:
        """Rotate, write to the cache and attend, for the layer of this number. Returns [tokens, heads, size]."""

    def swiglu(self, gate_up: P) -> torch.Tensor: ...


class LlamaModel:
    """Views of a loaded base's tensors, for a model that `architectures.why_not_known` has passed."""

    def __init__(self, tree: Any) -> None:
        config, inner = tree.config, tree.model
        self.heads: int = config.num_attention_heads
        self.key_heads: int = config.num_key_value_heads
        self.head_size: int = inner.layers[0].self_attn.head_dim
        self.scale: float = inner.layers[0].self_attn.scaling
        self.epsilon: float = config.rms_norm_eps
        self.embeddings, self.final_gain = inner.embed_tokens.weight.data, inner.norm.weight.data
        self._frequencies, self._amplitude = inner.rotary_emb.inv_freq.float(), inner.rotary_emb.attention_scaling
        self.shapes: dict[str, tuple[int, int]] = {}
        """The (out, in) features of each module that an adapter may change, in the order of their numbers."""
        self.layers = [self._layer(tree, number) for number in range(len(inner.layers))]
        self.head = self._projection(tree, [HEAD])

    def _projection(self, tree: Any, names: list[str]) -> Projection:
        projection = Projection(tree, names, len(self.shapes))
        self.shapes.update(zip(names, zip(projection.heights, itertools.repeat(projection.width)), strict=True))
        return projection

    def _layer(self, tree: Any, number: int) -> Layer:
        layer = tree.model.layers[number]
        qkv, out, gate_up, down = (
            self._projection(tree, [f"model.layers.{number}.{name}" for name in names])
            for names in (architectures.QKV, architectures.OUT, architectures.GATE_UP, architectures.DOWN)
        )
        attention, first, second = layer.self_attn, layer.input_layernorm, layer.post_attention_layernorm
        gains = (attention.q_norm.weight.data, attention.k_norm.weight.data) if hasattr(attention, "q_norm") else None
        return Layer(first.weight.data, qkv, gains, out, second.weight.data, gate_up, down)

    def rotation(self, positions: torch.Tensor) -> Rotation:
        angles = positions[:, None].float() * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, ops: LlamaOps[P]) -> torch.Tensor:
        """Return the [tokens, hidden] states that the output layer reads. The residual stream is float32."""
        residual, update = self.embeddings.index_select(0, input_ids).float(), None
        rotation = self.rotation(positions)
        for number, layer in enumerate(self.layers):
            qkv = ops.project(ops.add_rms_norm(residual, update, layer.input_gain, self.epsilon), layer.qkv)
            update = ops.project(ops.attend(qkv, rotation, number).flatten(1), layer.out)
            gate_up = ops.project(ops.add_rms_norm(residual, update, layer.mlp_gain, self.epsilon), layer.gate_up)
            update = ops.project(ops.swiglu(gate_up), layer.down)
        return ops.add_rms_norm(residual, update, self.final_gain, self.epsilon)
