"""Causal attention over sequences of any lengths in one call, by the FlashAttention that torch ships.

A sequence may have more keys than queries. Its last query then lines up with its last key.
"""

from typing import NamedTuple

import torch

_FIRST_CAPABILITY = 8
_MAX_HEAD_SIZE = 192
"""Beyond this, the backward pass needs more shared memory than consumer cards have."""


class SequenceLengths(NamedTuple):
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    """int32 [sequences + 1]: where each begins. Keys beyond the last get a gradient that is not numbers."""
    max_seqlen_q: int
    max_seqlen_k: int


class Attended(NamedTuple):
    output: torch.Tensor
    logsumexp: torch.Tensor
    rng_state: torch.Tensor
    unused: torch.Tensor


def why_not(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if not torch.backends.cuda.is_flash_attention_available():
        return "this build of torch has no FlashAttention"
    if torch.cuda.get_device_capability(device)[0] < _FIRST_CAPABILITY:
        return "this GPU is too old for FlashAttention"
    if dtype == torch.float32:
        return "it runs in float32"
    return f"its heads are of size {head_size}" if head_size % 8 or head_size > _MAX_HEAD_SIZE else None


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: SequenceLengths, scale: float
) -> Attended:
    """Attend with [tokens, heads, size] queries, over keys and values that may have fewer heads."""
    results = torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, True, False, scale=scale)
    return Attended(*results[:4])


def backward(
    gradient: torch.Tensor, inputs: tuple[torch.Tensor, ...], attended: Attended, lengths: SequenceLengths, scale: float
) -> tuple[torch.Tensor, ...]:
    """Return the gradients of the query, key and value that `forward` was given."""
    before, after = attended[:2], attended[2:]
    return tuple(
        torch.ops.aten._flash_attention_backward(gradient, *inputs, *before, *lengths, 0.0, True, *after, scale=scale)
    )
