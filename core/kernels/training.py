"""The element-wise work of training, with its gradients, in plain torch. `compiled` fuses each into one kernel.

The base is frozen, so no gain needs a gradient. A backward function also returns its forward's output where an
adapter's gradient needs that, which is cheaper than keeping it.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from . import reference

P = ParamSpec("P")
R = TypeVar("R")
Pair = tuple[torch.Tensor, torch.Tensor]


def _unit(inputs: torch.Tensor, epsilon: float) -> Pair:
    """Return the inputs at a root mean square of one, in float32, and the factor that took them there."""
    scale = torch.rsqrt(inputs.float().square().mean(dim=-1, keepdim=True) + epsilon)
    return inputs.float() * scale, scale


def _unit_backward(gradient: torch.Tensor, unit: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return scale * (gradient - unit * (gradient * unit).mean(dim=-1, keepdim=True))


def rms_norm(hidden: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    return (_unit(hidden, epsilon)[0] * gain).to(hidden.dtype)


def add_rms_norm(hidden: torch.Tensor, update: torch.Tensor, gain: torch.Tensor, epsilon: float) -> Pair:
    """Return the residual stream after an update, and its norm."""
    hidden = hidden + update
    return hidden, rms_norm(hidden, gain, epsilon)


def rms_norm_backward(
    grad_norm: torch.Tensor, grad_hidden: torch.Tensor, hidden: torch.Tensor, gain: torch.Tensor, epsilon: float
) -> Pair:
    """Add the norm's gradient to the residual stream's. Also returns the norm."""
    unit, scale = _unit(hidden, epsilon)
    total = grad_hidden + _unit_backward(grad_norm.float() * gain, unit, scale)
    return total.to(hidden.dtype), (unit * gain).to(hidden.dtype)


def swiglu_backward(gradient: torch.Tensor, gate_up: torch.Tensor) -> Pair:
    """Return the gradient of `reference.swiglu`'s input, and its output."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    halves = gradient * up * (sigmoid + silu * (1 - sigmoid)), gradient * silu
    return torch.cat([half.to(gate_up.dtype) for half in halves], dim=-1), (silu * up).to(gate_up.dtype)


def rope(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, gains: Pair | None, epsilon: float, keys: int
) -> Pair:
    """Return the rotated queries and keys of [tokens, all heads, size], which has `keys` key heads.

    `cos` and `sin` are [tokens, size / 2]. `gains` are for a norm of each head, if the model has one.
    """
    query, key = qkv[:, : -2 * keys], qkv[:, -2 * keys : -keys]
    if gains:
        query, key = _unit(query, epsilon)[0] * gains[0], _unit(key, epsilon)[0] * gains[1]
    query, key = (reference.rope(heads, cos, sin, None, epsilon).to(qkv.dtype) for heads in (query, key))
    return query, key


def rope_backward(
    grad_query: torch.Tensor,
    grad_key: torch.Tensor,
    grad_value: torch.Tensor,
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    gains: Pair | None,
    epsilon: float,
) -> torch.Tensor:
    """Return the gradient of `qkv`."""
    keys = grad_key.shape[1]
    grad_query, grad_key = (reference.rope(heads.float(), cos, -sin, None, epsilon) for heads in (grad_query, grad_key))
    if gains:
        grad_query = _unit_backward(grad_query * gains[0], *_unit(qkv[:, : -2 * keys], epsilon))
        grad_key = _unit_backward(grad_key * gains[1], *_unit(qkv[:, -2 * keys : -keys], epsilon))
    return torch.cat([part.to(qkv.dtype) for part in (grad_query, grad_key, grad_value)], dim=1)


def log_probs(logits: torch.Tensor, labels: torch.Tensor, temperature: torch.Tensor) -> Pair:
    """Return each row's log-probability of its label, and the gradient of that with respect to the row's logits."""
    everything = (logits.float() / temperature).log_softmax(dim=-1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (is_label.float() - everything.exp()) / temperature
    return everything.gather(1, labels[:, None])[:, 0], gradient.to(logits.dtype)


def compiled(function: Callable[P, R], backend: Any = "inductor") -> Callable[P, R]:
    """Fuse a function for any number of tokens, which is the first size of every tensor but a gain or a scalar.

    It is compiled at its first call, and cached on disk.
    """
    # A pool of compiling processes would outlive the job.
    options: Any = {"compile_threads": 1} if backend == "inductor" else None
    fused = torch.compile(function, fullgraph=True, dynamic=False, backend=backend, options=options)

    def with_any_rows(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (value.dim() > 1 or not value.is_floating_point()):
            # Detached, a view brings no conditions on the tensor that it came from.
            torch._dynamo.maybe_mark_dynamic(value := value.detach(), 0)
        return value

    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        return fused(*map(with_any_rows, arguments), **keywords)

    return call
