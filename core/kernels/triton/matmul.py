"""A few rows times a 4-bit or 8-bit weight, decoded on the way from bitsandbytes' own tensors."""

import functools

import torch
import triton
import triton.language as tl
from bitsandbytes.functional import get_4bit_type

from ..experts import SCALE_BLOCK
from ..weight import LinearWeight

MAX_ROWS = 64
"""With more, it is quicker to dequantize the weight once and use the library's product."""
_COLUMNS = 64
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_REGISTERS = tl.constexpr("=&r,=&r,=&r,=&r,r")
_PROGRAMS = 256


@functools.cache
def lookup_ptx(quant_type: str, dtype: torch.dtype) -> str:
    """Write PTX that turns four bytes of codes ($4) into the 16-bit floats of their high ($0, $1) and low nibbles.

    `prmt` looks four nibbles up in a table of eight bytes. So each byte of the floats takes one lookup among the
    codes 0 to 7, one among 8 to 15, and a third to choose by the code's top bit.
    """
    floats = get_4bit_type(quant_type, device="cpu").to(dtype).view(torch.uint8).view(16, 2)
    low_bytes, high_bytes = (plane.contiguous().view(torch.uint32).tolist() for plane in floats.T)
    lines = ["and.b32 s, $4, 0x77777777;", "shr.u32 p, $4, 1;", "lop3.b32 p, p, 0x44444444, 0x32103210, 0xEA;"]
    for half in (0, 1):
        if half:
            lines += ["shr.u32 s, s, 16;", "shr.u32 p, p, 16;"]
        for register, words in (("l", low_bytes), ("h", high_bytes)):
            lines += [f"prmt.b32 a, {words[0]}, {words[1]}, s;", f"prmt.b32 b, {words[2]}, {words[3]}, s;"]
            lines += [f"prmt.b32 {register}, a, b, p;"]
        lines += [f"prmt.b32 ${half}, l, h, 0x7351;", f"prmt.b32 ${2 + half}, l, h, 0x6240;"]
    return "\n".join(["{ .reg .b32 s, p, a, b, l, h;", *lines, "}"])


def lookup_for(quant_type: str, dtype: torch.dtype) -> str | None:
    # The interpreter has no inline assembly.
    return None if triton.knobs.runtime.interpret else lookup_ptx(quant_type, dtype)


@functools.cache
def code_book(device: torch.device) -> torch.Tensor:
    values: torch.Tensor = get_4bit_type("nf4", device=device)
    return values


@triton.jit
def load_4bit(
    weight: tl.tensor, scales: tl.tensor, code: tl.tensor, source: tl.tensor, step: tl.tensor, like: tl.tensor,
    WIDTH: tl.constexpr, LOOKUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decode the `step`th DEPTH columns of a weight's [rows, 1] `source` rows, into the type of `like`."""
    SCALES: tl.constexpr = DEPTH // _SCALE_BLOCK
    stored = tl.load(weight + source * (WIDTH // 2) + step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :])
    if LOOKUP is None:
        high, low = tl.load(code + (stored >> 4)).to(like.dtype), tl.load(code + (stored & 15)).to(like.dtype)
    else:
        high, low = tl.inline_asm_elementwise(LOOKUP, _REGISTERS, [stored], (like.dtype, like.dtype), True, 4)
    scale = tl.load(scales + source * (WIDTH // _SCALE_BLOCK) + step * SCALES + tl.arange(0, SCALES)[None, :])
    blocks = tl.join(high, low).reshape(source.shape[0], SCALES, _SCALE_BLOCK)
    return (blocks * scale.to(like.dtype)[:, :, None]).reshape(source.shape[0], DEPTH)


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    inputs: tl.tensor, weight: tl.tensor, scales: tl.tensor, code: tl.tensor, bias: tl.tensor, output: tl.tensor,
    num_rows: int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, LOOKUP: tl.constexpr,
    BIASED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    split, row = tl.program_id(1), tl.arange(0, ROWS)[None, :]
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    # Columns past the end read the last one again, so the loop needs no mask for them.
    source = tl.minimum(column, HEIGHT - 1)
    # The weight is the left operand, which tensor cores can take from registers.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(split, WIDTH // DEPTH, SPLITS):
        x = tl.load(inputs + row * WIDTH + step * DEPTH + tl.arange(0, DEPTH)[:, None], row < num_rows, 0.0)
        if BITS == 8:
            decoded = tl.load(weight + source * WIDTH + step * DEPTH + tl.arange(0, DEPTH)[None, :]).to(x.dtype)
        else:
            decoded = load_4bit(weight, scales, code, source, step, x, WIDTH, LOOKUP, DEPTH)
        total = tl.dot(decoded, x, total)
    if BITS == 8:
        total *= tl.load(scales + source) / 127
    if BIASED:
        total += tl.where(split == 0, tl.load(bias + source).to(tl.float32), 0.0)
    tl.store(output + (split * num_rows + row) * HEIGHT + column, total, (row < num_rows) & (column < HEIGHT))


def supports(weight: LinearWeight) -> bool:
    """Say whether `quantized_matmul` can read this weight."""
    if weight.shape[1] % _SCALE_BLOCK.value:
        return False
    if state := weight.quant_state:
        return state.blocksize == _SCALE_BLOCK.value and not state.nested
    return weight.row_scales is not None


def quantized_matmul(inputs: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """Multiply up to `MAX_ROWS` rows by the weight. Returns float32 partial sums, [splits, rows, out]."""
    (height, width), rows, state = weight.shape, len(inputs), weight.quant_state
    depth, strips = 64 if width % 128 else 128, triton.cdiv(height, _COLUMNS)
    splits = max(1, min(8, _PROGRAMS // strips, width // depth))
    output = inputs.new_empty(splits, rows, height, dtype=torch.float32)
    if state:
        lookup = lookup_for(state.quant_type, inputs.dtype)
        stored, bits = (weight.data.view(torch.uint8), state.absmax, state.code), 4
    else:
        stored, bits, lookup = (weight.data, weight.row_scales, output), 8, None
    biased = weight.bias is not None
    _matmul[strips, splits](
        inputs, *stored, weight.bias if biased else output, output, rows,
        height, width, bits, lookup, biased, max(16, triton.next_power_of_2(rows)), _COLUMNS, depth, splits,
    )  # fmt: skip
    return output
