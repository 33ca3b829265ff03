"""One token's step of a gated delta net, for each row, on a state that is found by its address."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .tiles import as_pointer

_CHANNELS, _VALUES = 256, 32


class States(NamedTuple):
    """Where the rows' float32 states are: a [taps - 1, channels] history, then [heads, key size, value size]."""

    blocks: torch.Tensor
    """The address of each row's block, or 0 for padding."""
    offset: int
    """Where the layer's state begins in a block."""
    positions: torch.Tensor
    """A row at position 0 starts from zeros, whatever its block holds."""


@triton.jit
def _state_of(blocks: tl.tensor, offset: int, positions: tl.tensor, like: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's row's state, and whether it may be written and read."""
    address = tl.load(blocks + tl.program_id(0))
    return (
        as_pointer(address, like) + offset,
        address != 0,
        (address != 0) & (tl.load(positions + tl.program_id(0)) > 0),
    )


@triton.jit(do_not_specialize_on_alignment=["blocks", "positions"])
def _convolve(
    inputs: tl.tensor, taps: tl.tensor, blocks: tl.tensor, offset: int, positions: tl.tensor, output: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    history, real, started = _state_of(blocks, offset, positions, output)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    at, within = tl.program_id(0) * WIDTH + channel, channel < WIDTH
    newer = tl.load(inputs + at, within, 0.0).to(tl.float32)
    total = newer * tl.load(taps + channel * TAPS + TAPS - 1, within, 0.0)
    for back in tl.static_range(2, TAPS + 1):
        older = tl.load(history + (TAPS - back) * WIDTH + channel, within & started, 0.0)
        total += older * tl.load(taps + channel * TAPS + TAPS - back, within, 0.0)
        # Loads and stores may be spread over the threads differently.
        tl.debug_barrier()
        tl.store(history + (TAPS - back) * WIDTH + channel, newer, within & real)
        newer = older
    tl.store(output + at, total * tl.sigmoid(total), within)


@triton.jit(do_not_specialize_on_alignment=["blocks", "positions"])
def _recur(
    mixed: tl.tensor, decay: tl.tensor, beta: tl.tensor, blocks: tl.tensor, offset: int, positions: tl.tensor,
    output: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    states, real, started = _state_of(blocks, offset, positions, mixed)
    row, head = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, PADDED)[:, None], (tl.program_id(2) * VALUES + tl.arange(0, VALUES))[None, :]
    own = mixed + row * (2 * KEYS + HEADS * SIZE)
    query = tl.load(own + head // (HEADS // KEY_HEADS) * KEY_SIZE + i, i < KEY_SIZE, 0.0)
    key = tl.load(own + KEYS + head // (HEADS // KEY_HEADS) * KEY_SIZE + i, i < KEY_SIZE, 0.0)
    value = tl.load(own + 2 * KEYS + head * SIZE + j, j < SIZE, 0.0)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    at, within = states + (head * KEY_SIZE + i) * SIZE + j, (i < KEY_SIZE) & (j < SIZE)
    memory = tl.load(at, within & started, 0.0) * tl.exp(tl.load(decay + row * HEADS + head))
    rate = tl.load(beta + row * HEADS + head).to(tl.float32)
    memory += key * (value - tl.sum(memory * key, 0, keep_dims=True)) * rate
    tl.store(at, memory, within & real)
    tl.store(output + (row * HEADS + head) * SIZE + j, tl.sum(memory * query, 0, keep_dims=True), j < SIZE)


def delta_step(
    inputs: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    taps: torch.Tensor,
    key_size: int,
    states: States,
    output: torch.Tensor,
) -> None:
    """Convolve [rows, channels] inputs by [channels, taps], update the states, and fill [rows, heads, size]."""
    (rows, width), (_, heads, size), length = inputs.shape, output.shape, taps.shape[1]
    mixed, key_heads = torch.empty_like(inputs, dtype=torch.float32), (width - heads * size) // (2 * key_size)
    _convolve[rows, triton.cdiv(width, _CHANNELS)](inputs, taps, *states, mixed, width, length, _CHANNELS)
    memories = states._replace(offset=states.offset + (length - 1) * width)
    _recur[rows, heads, triton.cdiv(size, _VALUES)](
        mixed,
        decay,
        beta,
        *memories,
        output,
        heads,
        key_heads,
        key_size,
        size,
        triton.next_power_of_2(key_size),
        _VALUES,
    )
