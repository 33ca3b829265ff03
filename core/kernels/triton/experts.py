"""Rows that are sorted by expert, times each one's expert. Nothing is read back, so it can be in a graph."""

import torch
import triton
import triton.language as tl

from ..experts import SCALE_BLOCK, ExpertWeights
from .matmul import code_book, load_4bit, lookup_for

_COLUMNS = 64


@triton.jit(do_not_specialize_on_alignment=["bounds"])
def _grouped(
    inputs: tl.tensor, weight: tl.tensor, scales: tl.tensor, code: tl.tensor, bounds: tl.tensor, output: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    QUANTIZED: tl.constexpr, LOOKUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0).to(tl.int64)
    first, end = tl.load(bounds + expert).to(tl.int32), tl.load(bounds + expert + 1).to(tl.int32)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    source = tl.minimum(column, HEIGHT - 1)
    for start in range(first, end, ROWS):
        row, total = start + tl.arange(0, ROWS)[None, :], tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(tl.cdiv(WIDTH, DEPTH)):
            k = step * DEPTH + tl.arange(0, DEPTH)
            x = tl.load(inputs + row * WIDTH + k[:, None], (row < end) & (k[:, None] < WIDTH), 0.0)
            if QUANTIZED:
                matrix = load_4bit(weight, scales, code, expert * HEIGHT + source, step, x, WIDTH, LOOKUP, DEPTH)
            else:
                at = weight + expert * HEIGHT * WIDTH + source * ROW_STRIDE + k[None, :] * COLUMN_STRIDE
                matrix = tl.load(at, k[None, :] < WIDTH, 0.0)
            total = tl.dot(matrix, x, total)
        tl.store(output + row * HEIGHT + column, total, (row < end) & (column < HEIGHT))


def grouped_linear(inputs: torch.Tensor, weights: ExpertWeights, bounds: torch.Tensor) -> torch.Tensor:
    """Multiply [rows, in] by experts. Expert i has the rows from `bounds[i]` up to `bounds[i + 1]`."""
    (count, height, width), data = weights.shape, weights.data
    output, quantized = inputs.new_empty(len(inputs), height), weights.scales is not None
    stored = (data, weights.scales, code_book(data.device)) if quantized else (data, data, data)
    _grouped[count, triton.cdiv(height, _COLUMNS)](
        inputs.contiguous(), *stored, bounds, output, height, width, *data.stride()[1:], quantized,
        lookup_for("nf4", inputs.dtype), 16 if len(inputs) <= 16 * count else 64, _COLUMNS,
        SCALE_BLOCK if width % 128 else 128,
    )  # fmt: skip
    return output
