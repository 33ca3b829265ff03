"""The work between a layer's matrix products: RMS norm, SwiGLU and RoPE.

Each kernel also adds up the product before it from its partial sums and its LoRA term, which saves a launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .. import BLOCK_SIZE
from .tiles import as_pointer

_SWIGLU_COLUMNS = 1024
_ROPE_HEADS = 8


class Projected(NamedTuple):
    """A projection's output, not yet added up."""

    sums: torch.Tensor
    """[splits, tokens, width]"""
    lora: torch.Tensor
    """[tokens, width]"""


@triton.jit
def _load_projected(
    sums: tl.tensor, lora: tl.tensor, columns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    """Add up columns of the row that is this program's first index, in float32."""
    at = tl.program_id(0) * WIDTH + columns
    total = tl.load(lora + at, mask, 0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * tl.num_programs(0) * WIDTH + at, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def _add_rms_norm(
    residual: tl.tensor, sums: tl.tensor, lora: tl.tensor, gain: tl.tensor, output: tl.tensor, epsilon: float,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    at, mask = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    hidden = tl.load(residual + at, mask, 0.0)
    if SPLITS > 0:
        hidden += _load_projected(sums, lora, columns, mask, WIDTH, SPLITS)
        tl.store(residual + at, hidden, mask)
    scale = tl.rsqrt(tl.sum(hidden * hidden) / WIDTH + epsilon)
    tl.store(output + at, hidden * scale * tl.load(gain + columns, mask, 0.0).to(tl.float32), mask)


def add_rms_norm(residual: torch.Tensor, update: Projected | None, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Add `update` to the float32 `residual` in place, and return its RMS norm in the gain's precision."""
    tokens, width = residual.shape
    output, padded = torch.empty_like(residual, dtype=gain.dtype), triton.next_power_of_2(width)
    sums, lora = update or (output, output)
    splits, warps = len(sums) if update else 0, min(16, max(1, padded // 256))
    _add_rms_norm[(tokens,)](residual, sums, lora, gain, output, epsilon, width, padded, splits, num_warps=warps)
    return output


@triton.jit
def _swiglu(
    sums: tl.tensor,
    lora: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < WIDTH
    gate = _load_projected(sums, lora, columns, mask, 2 * WIDTH, SPLITS)
    up = _load_projected(sums, lora, WIDTH + columns, mask, 2 * WIDTH, SPLITS)
    tl.store(output + tl.program_id(0) * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)


def swiglu(gate_up: Projected) -> torch.Tensor:
    """Multiply the SiLU of each row's first half by its second half."""
    splits, tokens, both = gate_up.sums.shape
    output = gate_up.lora.new_empty(tokens, width := both // 2)
    _swiglu[tokens, triton.cdiv(width, _SWIGLU_COLUMNS)](*gate_up, output, width, _SWIGLU_COLUMNS, splits)
    return output


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["positions", "blocks"])
def _rope_and_cache(
    sums: tl.tensor, lora: tl.tensor, cos: tl.tensor, sin: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor,
    positions: tl.tensor, blocks: tl.tensor, query: tl.tensor, layer: int, epsilon: float,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_HALF: tl.constexpr, NORMED: tl.constexpr,
    BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = SIZE // 2
    WIDTH: tl.constexpr = (HEADS + 2 * KEY_HEADS) * SIZE
    row, index = tl.program_id(0), tl.arange(0, PADDED_HALF)[None, :]
    head = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    within, is_query, is_value = index < HALF, head < HEADS, head >= HEADS + KEY_HEADS
    mask = within & (head < HEADS + 2 * KEY_HEADS)
    first = _load_projected(sums, lora, head * SIZE + index, mask, WIDTH, SPLITS)
    second = _load_projected(sums, lora, head * SIZE + HALF + index, mask, WIDTH, SPLITS)
    x, y = first, second
    if NORMED:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / SIZE + epsilon)
        x *= scale * tl.where(is_query, tl.load(query_gain + index, within), tl.load(key_gain + index, within))
        upper = HALF + index
        y *= scale * tl.where(is_query, tl.load(query_gain + upper, within), tl.load(key_gain + upper, within))
    cosine, sine = tl.load(cos + row * HALF + index, within), tl.load(sin + row * HALF + index, within)
    first = tl.where(is_value, first, x * cosine - y * sine)
    second = tl.where(is_value, second, y * cosine + x * sine)

    to = query + (row * HEADS + head) * SIZE + index
    tl.store(to, first, mask & is_query)
    tl.store(to + HALF, second, mask & is_query)

    address, place = tl.load(blocks + row), tl.load(positions + row) % BLOCK
    slot = (2 * layer + is_value.to(tl.int32)) * BLOCK + place
    cached = as_pointer(address, query) + (slot * KEY_HEADS + head - HEADS - KEY_HEADS * is_value) * SIZE + index
    keep = mask & (head >= HEADS) & (address != 0)
    tl.store(cached, first, keep)
    tl.store(cached + HALF, second, keep)


def rope_and_cache(
    qkv: Projected,
    rotation: tuple[torch.Tensor, torch.Tensor],
    gains: tuple[torch.Tensor, torch.Tensor] | None,
    epsilon: float,
    key_heads: int,
    positions: torch.Tensor,
    blocks: torch.Tensor,
    layer: int,
) -> torch.Tensor:
    """Rotate the queries and keys, write the keys and values to the cache, and return [tokens, heads, size] queries.

    `rotation` is cosines and sines, [tokens, size / 2]. `gains` are the queries' and the keys', if they have a norm.
    `blocks` holds the address of each token's block, or 0 for padding. A block is [layers, 2, 16, key heads, size].
    """
    (splits, tokens, width), size = qkv.sums.shape, 2 * rotation[0].shape[1]
    heads = width // size - 2 * key_heads
    query = qkv.lora.new_empty(tokens, heads, size)
    _rope_and_cache[tokens, triton.cdiv(width // size, _ROPE_HEADS)](
        *qkv, *rotation, *(gains or (query, query)), positions, blocks, query, layer, epsilon,
        heads, key_heads, size, triton.next_power_of_2(size // 2), gains is not None, BLOCK_SIZE, _ROPE_HEADS, splits,
        num_warps=2,
    )  # fmt: skip
    return query
