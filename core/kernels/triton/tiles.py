"""Tiles: the unit of work of the attention and LoRA kernels. A tile is consecutive tokens of one sequence."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    """One row of the tiles' tensor. A tile of zeros is padding, which the kernels skip."""

    first_row: int
    num_tokens: int
    first_position: int
    block_table: int
    """Where the sequence's blocks begin in the batch's list of block addresses."""
    lora_slot: int


class Tiles(NamedTuple):
    table: torch.Tensor
    """int64 [tiles, 5], a `Tile` in each row."""
    max_tokens: int
    """In any tile. If it is 1, these are decoding rows, and tile i is row i of the batch."""


@triton.jit
def load_tile(table: tl.tensor) -> tuple[tl.tensor, ...]:
    """Read the `Tile` of this program's first index."""
    at = table + tl.program_id(0) * 5
    first_row, num_tokens = tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32)
    return first_row, num_tokens, tl.load(at + 2).to(tl.int32), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def as_pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Turn int64 addresses, which must be multiples of 16, into pointers of another pointer's type."""
    pointer = address.to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(pointer, 16)
