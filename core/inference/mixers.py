"""Takes over the two places where transformers' layers look at other tokens: attention, and a gated delta net.

Everything else in a layer works a token at a time, so any rows can go through it as one flat sequence. Each forward
pass is given a `Mixer`, as `greenroom_mixer`, which knows whose tokens they are.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from transformers import AttentionInterface

from ..kernels import reference
from ..models import architectures
from .failed_trials import UnsuitedError

_NAME = "greenroom"
_UNSUPPORTED = ("softcap", "position_bias")


class Heads(NamedTuple):
    """What a layer attends with. The three tensors are [tokens, heads, size]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    """For each head, a score that takes its share of the softmax and adds nothing."""
    dropout: float


class DeltaInputs(NamedTuple):
    mixed: torch.Tensor
    """[tokens, channels]: the queries, keys and values, before their convolution."""
    decay: torch.Tensor
    """[tokens, value heads], as logarithms in float32."""
    beta: torch.Tensor
    """[tokens, value heads]"""


class DeltaState(NamedTuple):
    """In float32."""

    history: torch.Tensor
    """[sequences, taps - 1, channels]"""
    memory: torch.Tensor
    """[sequences, value heads, key size, value size]"""


class Mixer(Protocol):
    """Both methods return [tokens, heads, value size]."""

    def attend(self, layer: Any, heads: Heads) -> torch.Tensor: ...

    def recur(self, layer: Any, inputs: DeltaInputs) -> torch.Tensor: ...


def take_over(model: Any) -> Callable[[], None]:
    """Make a model call its forward pass's mixer. Returns a function that undoes this."""
    own, nets = model.config._attn_implementation, architectures.delta_nets(model)
    model.config._attn_implementation = _NAME
    for net in nets:
        net.forward = partial(_delta_net, net)

    def undo() -> None:
        model.config._attn_implementation = own
        for net in nets:
            del net.forward

    return undo


def _attention(
    layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    if option := next((name for name in _UNSUPPORTED if options.get(name) is not None), None):
        raise UnsuitedError(f"its attention uses {option}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale, dropout = options.get("scaling") or query.shape[-1] ** -0.5, options.get("dropout") or 0.0
    heads = Heads(query, key, value, scale, options.get("sliding_window"), options.get("s_aux"), dropout)
    return options["greenroom_mixer"].attend(layer, heads)[None], None


AttentionInterface.register(_NAME, _attention)


def _delta_net(layer: Any, hidden_states: torch.Tensor, *, greenroom_mixer: Mixer, **_: Any) -> Any:
    rows = hidden_states[0]
    decay = -layer.A_log.float().exp() * torch.nn.functional.softplus(layer.in_proj_a(rows).float() + layer.dt_bias)
    output = greenroom_mixer.recur(layer, DeltaInputs(layer.in_proj_qkv(rows), decay, layer.in_proj_b(rows).sigmoid()))
    gated = layer.norm(output.flatten(0, 1), layer.in_proj_z(rows).view(-1, layer.head_v_dim))
    return layer.out_proj(gated.view(1, len(rows), -1))


def empty_state(layer: Any, sequences: int, device: torch.device) -> DeltaState:
    shapes = (layer.conv_kernel_size - 1, layer.conv_dim), (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    return DeltaState(*(torch.zeros(sequences, *shape, dtype=torch.float32, device=device) for shape in shapes))


def delta_rule(layer: Any, inputs: DeltaInputs, state: DeltaState) -> tuple[torch.Tensor, DeltaState]:
    """Run a delta net's convolution and recurrence, on inputs that have a dimension for sequences before the tokens.

    The state that is given may be overwritten.
    """
    mixed, history = reference.causal_conv(inputs.mixed, state.history, layer.conv1d.weight[:, 0])
    parts = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    query, key, value = (part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True))
    if mixed.shape[1] == 1 and torch.is_inference_mode_enabled():
        step = reference.delta_step(query[:, 0], key[:, 0], value[:, 0], inputs.decay, inputs.beta, state.memory)
        return step[:, None], DeltaState(history, state.memory)
    # The model's own function, which uses flash-linear-attention if that is installed.
    output, memory = sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule(
        query,
        key,
        value,
        g=inputs.decay,
        beta=inputs.beta,
        initial_state=state.memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, DeltaState(history, memory)
