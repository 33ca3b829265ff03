"""LoRA with another adapter, of any rank, for each tile. The matrices are read where they lie."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .tiles import Tiles, as_pointer, load_tile

_RANKS = tl.constexpr(16)
_DEPTH, _COLUMNS = 128, 256


@triton.jit
def _shrink_part(
    rows: tl.tensor, real: tl.tensor, down: tl.tensor, rank: tl.tensor, ranks: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply this program's share of the inputs' columns by sixteen columns of `down`."""
    total = tl.zeros((TOKENS, _RANKS), tl.float32)
    for start in range(tl.program_id(2) * DEPTH, WIDTH, SPLITS * DEPTH):
        k = start + tl.arange(0, DEPTH)
        x = tl.load(rows + k[None, :], real & (k[None, :] < WIDTH), 0.0)
        total = tl.dot(x, tl.load(down + k[:, None] * rank + ranks, (k[:, None] < WIDTH) & (ranks < rank), 0.0), total)
    return total


@triton.jit(do_not_specialize=["first_module"], do_not_specialize_on_alignment=["tiles"])
def _shrink(
    inputs: tl.tensor, tiles: tl.tensor, slots: tl.tensor, narrow: tl.tensor, first_module: int, max_rank: int,
    MODULES: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, num_tokens, _, _, slot = load_tile(tiles)
    part, share, shares = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS, tl.num_programs(1) // PARTS
    entry = slots + (slot * MODULES + first_module + part) * 3
    down, rank = as_pointer(tl.load(entry), inputs), tl.load(entry + 2).to(tl.int32)
    token = tl.arange(0, TOKENS)[:, None]
    row, real = first_row + token, token < num_tokens
    for block in range(share, tl.cdiv(rank, _RANKS), shares):
        rows, ranks = inputs + row * WIDTH, block * _RANKS + tl.arange(0, _RANKS)[None, :]
        # Only a rank that the compiler knows to be a multiple of eight is read in vectors.
        if rank % 8 == 0:
            total = _shrink_part(rows, real, down, rank // 8 * 8, ranks, WIDTH, TOKENS, DEPTH, SPLITS)
        else:
            total = _shrink_part(rows, real, down, rank, ranks, WIDTH, TOKENS, DEPTH, SPLITS)
        tl.store(narrow + ((row * PARTS + part) * SPLITS + tl.program_id(2)) * max_rank + ranks, total, real)


@triton.jit(do_not_specialize=["first_module"], do_not_specialize_on_alignment=["tiles"])
def _expand(
    narrow: tl.tensor, tiles: tl.tensor, slots: tl.tensor, output: tl.tensor, first_module: int, max_rank: int,
    MODULES: tl.constexpr, FIRST_END: tl.constexpr, SECOND_END: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, num_tokens, _, _, slot = load_tile(tiles)
    part = tl.program_id(1)
    start = (part == 1).to(tl.int32) * FIRST_END + (part == 2).to(tl.int32) * SECOND_END
    end = (
        FIRST_END + (part > 0).to(tl.int32) * (SECOND_END - FIRST_END) + (part > 1).to(tl.int32) * (WIDTH - SECOND_END)
    )
    height = end - start
    if tl.program_id(2) * COLUMNS >= height:
        return
    entry = slots + (slot * MODULES + first_module + part) * 3
    up, rank = as_pointer(tl.load(entry + 1), output), tl.load(entry + 2).to(tl.int32)
    token, columns = tl.arange(0, TOKENS)[:, None], (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row, real = first_row + token, token < num_tokens
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first_rank in range(0, rank, _RANKS):
        ranks = first_rank + tl.arange(0, _RANKS)
        at = narrow + (row * tl.num_programs(1) + part) * SPLITS * max_rank + ranks[None, :]
        x = tl.zeros((TOKENS, _RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            x += tl.load(at + split * max_rank, real, 0.0)
        matrix = tl.load(up + ranks[:, None] * height + columns, (ranks[:, None] < rank) & (columns < height), 0.0)
        total = tl.dot(x.to(matrix.dtype), matrix, total)
    tl.store(output + row * WIDTH + start + columns, total, real & (columns < height))


def lora(
    inputs: torch.Tensor,
    tiles: Tiles,
    slots: torch.Tensor,
    first_module: int,
    heights: Sequence[int],
    max_rank: int,
    output: torch.Tensor,
) -> None:
    """Write `inputs @ down @ up` of up to three modules, side by side, to the tiles' rows of `output`.

    `slots` is int64 [slots, modules, 3]: the addresses of [in, rank] and [rank, out] matrices, and the rank. A rank
    of 0 gives zeros. `heights` are the modules' output features, and no rank may exceed `max_rank`.
    """
    (rows, width), count, parts, modules = inputs.shape, len(tiles.table), len(heights), slots.shape[1]
    # Decoding has too few rows to fill the card, so its sums are divided among more programs.
    splits = min(8 if tiles.max_tokens == 1 else 2, triton.cdiv(width, _DEPTH))
    tokens = max(16, triton.next_power_of_2(tiles.max_tokens))
    max_rank += -max_rank % _RANKS.value
    narrow = inputs.new_empty(count if tiles.max_tokens == 1 else rows, parts, splits, max_rank, dtype=torch.float32)
    shared, rank_shares = (tiles.table, slots), min(max_rank // _RANKS.value, 4 if count <= 8 else 1)
    _shrink[count, parts * rank_shares, splits](
        inputs, *shared, narrow, first_module, max_rank, modules, parts, width, tokens, _DEPTH, splits
    )
    ends = itertools.accumulate([*heights, 0, 0][:3])
    _expand[count, parts, triton.cdiv(max(heights), _COLUMNS)](
        narrow, *shared, output, first_module, max_rank, modules, *ends, tokens, _COLUMNS, splits
    )
