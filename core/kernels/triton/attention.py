"""Causal attention over a paged KV cache. The query heads that share a key head read it once."""

import torch
import triton
import triton.language as tl

from .. import BLOCK_SIZE
from .tiles import Tiles, as_pointer, load_tile

_PREFILL_QUERIES = 64
_KEY_NUMBERS = 8192
"""In the keys that are read at once, which must fit a small card's shared memory."""
_MAX_SPLITS = 32
_PROGRAMS = 256
"""About as many as keep a large card busy. Few decoding rows make that many by splitting their contexts."""
_FEW_ROWS = 64
"""Up to here, one long context among short ones would hold up the step unless it were split further."""


@triton.jit(do_not_specialize_on_alignment=["positions", "blocks"])
def _write(
    keys: tl.tensor, values: tl.tensor, positions: tl.tensor, blocks: tl.tensor, offset: int,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0), tl.arange(0, PADDED)
    address = tl.load(blocks + row)
    at = as_pointer(address, keys) + offset + tl.load(positions + row) % BLOCK * WIDTH + index
    real = (index < WIDTH) & (address != 0)
    tl.store(at, tl.load(keys + row * WIDTH + index, real), real)
    tl.store(at + BLOCK * WIDTH, tl.load(values + row * WIDTH + index, real), real)


def write_to_cache(
    keys: torch.Tensor, values: torch.Tensor, positions: torch.Tensor, blocks: torch.Tensor, offset: int
) -> None:
    """Write [tokens, key heads, size] keys and values. `blocks` has each token's block's address, or 0 for padding."""
    width = keys[0].numel()
    _write[(len(keys),)](
        keys.contiguous(),
        values.contiguous(),
        positions,
        blocks,
        offset,
        width,
        triton.next_power_of_2(width),
        BLOCK_SIZE,
    )


@triton.jit(do_not_specialize_on_alignment=["tiles", "blocks"])
def _attend(
    query: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, sinks: tl.tensor, output: tl.tensor, log_mass: tl.tensor,
    offset: int, scale: float, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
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
    if SINKS:
        # One split has them: a score each, and no value.
        sink = tl.load(sinks + key_head * GROUP + tl.arange(0, QUERIES) % GROUP).to(tl.float32)
        top, mass = tl.where(split == 0, sink, top), tl.where(split == 0, 1.0, mass)
    oldest = tl.maximum(0, first_position - WINDOW + 1) if WINDOW > 0 else 0
    for start in range(oldest + split * KEYS, length, splits * KEYS):
        position = start + tl.arange(0, KEYS)
        written = position < length
        block = as_pointer(tl.load(blocks + table + position // BLOCK, written, 0), query)
        at = (block + offset + (position % BLOCK * KEY_HEADS + key_head) * SIZE)[:, None] + index
        keys = tl.load(at, written[:, None] & within, 0.0)
        values = tl.load(at + BLOCK * KEY_HEADS * SIZE, written[:, None] & within, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        behind = first_position + token[:, None] - position[None, :]
        scores = tl.where((behind >= 0) & (behind < WINDOW) if WINDOW > 0 else behind >= 0, scores, -1e30)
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


def prefill_tile_tokens(group: int, size: int) -> int:
    """Return how many of a prompt's tokens go in one tile, given the query heads for each key head, and their size."""
    return max(2, _PREFILL_QUERIES // (1 if size <= 256 else 2) // group)


def paged_attention(
    query: torch.Tensor,
    tiles: Tiles,
    blocks: torch.Tensor,
    key_heads: int,
    offset: int,
    scale: float,
    output: torch.Tensor,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """Attend for the tiles' rows of `query`, [tokens, heads, size], and write the same rows of `output`.

    `blocks` holds the addresses of every sequence's blocks, one sequence after another. The layer's
    [2, 16, key heads, size] numbers begin at `offset` in each. Blocks before the window are not read.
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
        query, tiles.table, blocks, query if sinks is None else sinks, parts, log_mass, offset, scale,
        heads, key_heads, size, padded, window or 0, sinks is not None, BLOCK_SIZE, queries,
        min(64, max(16, _KEY_NUMBERS // padded)), decoding, num_stages=2, num_warps=4 if padded <= 128 else 8,
    )  # fmt: skip
    if decoding:
        _combine[count, heads](parts, log_mass, tiles.table, output, splits, size, padded, _MAX_SPLITS)
