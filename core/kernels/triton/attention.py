"""Causal attention over a paged KV cache. The query heads that share a key head read it once."""

import torch
import triton
import triton.language as tl

from .. import BLOCK_SIZE
from .tiles import Tiles, as_pointer, load_tile

_PREFILL_QUERIES = 64
_MAX_SPLITS = 32
_PROGRAMS = 256
"""About as many as keep a large card busy. Few decoding rows make that many by splitting their contexts."""
_FEW_ROWS = 64
"""Up to here, one long context among short ones would hold up the step unless it were split further."""


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["tiles", "blocks"])
def _attend(
    query: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, output: tl.tensor, log_mass: tl.tensor, layer: int,
    scale: float, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    first_row, num_tokens, first_position, table, _ = load_tile(tiles)
    key_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    token, index = tl.arange(0, QUERIES) // GROUP, tl.arange(0, PADDED)[None, :]
    head = (first_row + token) * HEADS + key_head * GROUP + tl.arange(0, QUERIES) % GROUP
    real, within, length = token < num_tokens, index < SIZE, first_position + num_tokens
    queries = tl.load(query + head[:, None] * SIZE + index, real[:, None] & within, 0.0)

    top, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(split * KEYS, length, splits * KEYS):
        position = start + tl.arange(0, KEYS)
        written = position < length
        block = as_pointer(tl.load(blocks + table + position // BLOCK, written, 0), query)
        at = (block + ((2 * layer * BLOCK + position % BLOCK) * KEY_HEADS + key_head) * SIZE)[:, None] + index
        keys = tl.load(at, written[:, None] & within, 0.0)
        values = tl.load(at + BLOCK * KEY_HEADS * SIZE, written[:, None] & within, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(position[None, :] <= first_position + token[:, None], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        top, mass = higher, mass * fade + tl.sum(weights, 1)

    # A split beyond the context has no mass.
    mass = tl.maximum(mass, 1e-30)
    part = head * splits + split
    tl.store(output + part[:, None] * SIZE + index, total / mass[:, None], real[:, None] & within)
    if SPLIT:
        tl.store(log_mass + part, top + tl.log(mass), real)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["tiles"])
def _combine(
    parts: tl.tensor, log_mass: tl.tensor, tiles: tl.tensor, output: tl.tensor, splits: int,
    SIZE: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    _, num_tokens, _, _, _ = load_tile(tiles)
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, index = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    part, real = head * splits + split, (split < splits) & (num_tokens > 0)
    mass = tl.load(log_mass + part, real, -1e30)
    share = tl.exp(mass - tl.max(mass))
    values = tl.load(parts + part[:, None] * SIZE + index[None, :], real[:, None] & (index < SIZE)[None, :], 0.0)
    tl.store(output + head * SIZE + index, tl.sum(values * share[:, None], 0) / tl.sum(share), index < SIZE)


def prefill_tile_tokens(heads: int, key_heads: int) -> int:
    """Return how many of a prompt's tokens go in one tile."""
    return max(2, _PREFILL_QUERIES // (heads // key_heads))


def paged_attention(
    query: torch.Tensor,
    tiles: Tiles,
    blocks: torch.Tensor,
    key_heads: int,
    layer: int,
    scale: float,
    output: torch.Tensor,
) -> None:
    """Attend for the tiles' rows of `query`, [tokens, heads, size], and write the same rows of `output`.

    `blocks` holds the addresses of every sequence's blocks, one sequence after another.
    """
    (_, heads, size), count, decoding = query.shape, len(tiles.table), tiles.max_tokens == 1
    padded = max(16, triton.next_power_of_2(size))
    queries = max(16, triton.next_power_of_2(tiles.max_tokens * (heads // key_heads)))
    splits, parts, log_mass = 1, output, output
    if decoding:
        splits = min(_MAX_SPLITS, max(8 if count <= _FEW_ROWS else 2, _PROGRAMS // (count * key_heads)))
        parts = query.new_empty(count, heads, splits, size, dtype=torch.float32)
        log_mass = query.new_empty(count, heads, splits, dtype=torch.float32)
    _attend[count, key_heads, splits](
        query, tiles.table, blocks, parts, log_mass, layer, scale,
        heads, key_heads, size, padded, BLOCK_SIZE, queries, 64 if padded <= 128 else 32, decoding, num_stages=2,
    )  # fmt: skip
    if decoding:
        _combine[count, heads](parts, log_mass, tiles.table, output, splits, size, padded, _MAX_SPLITS)
