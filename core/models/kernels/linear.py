"""Linear layers: the base's matrices for all tokens at once, and each request's own adapter."""

from typing import Any

from .records import BFLOAT16, FLOAT32, FOUR_BIT, GROUP, PANEL, STRIP
from .vectors import (
    add_totals,
    decode_block,
    kernel,
    load,
    load_bfloat16,
    load_int8,
    load_stored,
    multiply_add,
    prefetch,
    read,
    read_int,
    spread,
    store,
)


@kernel
def fill(address: int, count: int, value: float) -> None:
    for offset in range(0, 4 * count, 32):
        store(address + offset, spread(value))


@kernel
def _decode(matrix: Any, row: int, column: int, depth: int, target: int) -> None:
    """Part of a row, as float32."""
    first, weights, scales = row * matrix.width + column, matrix.weights, matrix.scales
    if matrix.kind == FOUR_BIT:
        at = matrix.planes
        planes = (load(at), load(at + 32), load(at + 64), load(at + 96))
        for block in range(first >> 6, (first + depth) >> 6):
            values, scale = decode_block(weights + 32 * block, planes), spread(read(scales + 4 * block))
            for part in range(8):
                store(target + 32 * part, values[part] * scale)
            target += 256
    elif matrix.kind == BFLOAT16:
        for index in range(0, depth, 8):
            store(target + 4 * index, load_bfloat16(weights + 2 * (first + index)))
    else:
        scale = spread(read(scales + 4 * row) / 127)
        for index in range(0, depth, 8):
            store(target + 4 * index, load_int8(weights + first + index) * scale)


@kernel
def _three_tokens(rows: tuple[int, ...], depth: int, x: int, x_stride: int, y: int, y_stride: int, ahead: int) -> None:
    """Twelve sums and four operands fill the sixteen registers."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = spread(0)
    for offset in range(0, 4 * depth, 32):
        prefetch(ahead + 2 * offset)
        a, b, c = load(x + offset), load(x + x_stride + offset), load(x + 2 * x_stride + offset)
        w = load(rows[0] + offset)
        a0, b0, c0 = multiply_add(w, a, a0), multiply_add(w, b, b0), multiply_add(w, c, c0)
        w = load(rows[1] + offset)
        a1, b1, c1 = multiply_add(w, a, a1), multiply_add(w, b, b1), multiply_add(w, c, c1)
        w = load(rows[2] + offset)
        a2, b2, c2 = multiply_add(w, a, a2), multiply_add(w, b, b2), multiply_add(w, c, c2)
        w = load(rows[3] + offset)
        a3, b3, c3 = multiply_add(w, a, a3), multiply_add(w, b, b3), multiply_add(w, c, c3)
    add_totals(y, a0, a1, a2, a3)
    add_totals(y + y_stride, b0, b1, b2, b3)
    add_totals(y + 2 * y_stride, c0, c1, c2, c3)


@kernel
def _one_token(rows: tuple[int, ...], depth: int, x: int, y: int, ahead: int) -> None:
    a0 = a1 = a2 = a3 = spread(0)
    for offset in range(0, 4 * depth, 32):
        prefetch(ahead + 2 * offset)
        a = load(x + offset)
        a0, a1 = multiply_add(load(rows[0] + offset), a, a0), multiply_add(load(rows[1] + offset), a, a1)
        a2, a3 = multiply_add(load(rows[2] + offset), a, a2), multiply_add(load(rows[3] + offset), a, a3)
    add_totals(y, a0, a1, a2, a3)


@kernel
def multiply(phase: Any, matrix: Any, strip: int, tokens: int, scratch: int) -> None:
    """Add a strip of the matrix, times every token, to the target. Targets are padded to whole vectors."""
    width, last, x_stride, y_stride = matrix.width, matrix.height - 1, phase.source_stride, phase.target_stride
    panels = (width + PANEL - 1) // PANEL
    panel = (width // panels + 63) & ~63
    for column in range(0, width, panel):
        depth = min(panel, width - column)
        for row in range(strip * STRIP, min(strip * STRIP + STRIP, last + 1), 4):
            if matrix.kind == FLOAT32:
                start, stride = matrix.weights + 4 * (row * width + column), 4 * width
            else:
                start, stride = scratch, 4 * depth + 64
                for offset in range(min(4, last + 1 - row)):
                    _decode(matrix, row + offset, column, depth, scratch + offset * stride)
            left = (last - row) * stride
            rows = (start, start + min(stride, left), start + min(2 * stride, left), start + min(3 * stride, left))
            x, y = phase.source + 4 * column, phase.target + 4 * (matrix.column + row)
            for token in range(0, tokens - 2, 3):
                _three_tokens(rows, depth, x + token * x_stride, x_stride, y + token * y_stride, y_stride, scratch)
            for token in range(tokens - tokens % 3, tokens):
                _one_token(rows, depth, x + token * x_stride, y + token * y_stride, scratch)


@kernel
def mix(
    x: int, x_stride: int, count: int, matrix: int, height: int, width: int, itemsize: int, y: int, y_stride: int
) -> None:
    """y += x @ matrix, for up to four rows of x. It reads and writes on to a multiple of sixteen columns."""
    last = (count - 1) * x_stride
    x1, x2, x3 = x + min(x_stride, last), x + min(2 * x_stride, last), x + last
    for column in range(0, width, 16):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = spread(0)
        for row in range(height):
            index = row * width + column
            low, high = load_stored(matrix, index, itemsize), load_stored(matrix, index + 8, itemsize)
            factor = spread(read(x + 4 * row))
            a0, a1 = multiply_add(factor, low, a0), multiply_add(factor, high, a1)
            factor = spread(read(x1 + 4 * row))
            b0, b1 = multiply_add(factor, low, b0), multiply_add(factor, high, b1)
            factor = spread(read(x2 + 4 * row))
            c0, c1 = multiply_add(factor, low, c0), multiply_add(factor, high, c1)
            factor = spread(read(x3 + 4 * row))
            d0, d1 = multiply_add(factor, low, d0), multiply_add(factor, high, d1)
        sums = (a0, a1, b0, b1, c0, c1, d0, d1)
        for part in range(2 * count):
            at = y + (part >> 1) * y_stride + 4 * column + 32 * (part & 1)
            store(at, load(at) + sums[part])


@kernel
def adapt(phase: Any, matrix: Any, number: int, group: Any, itemsize: int, scratch: int) -> None:
    """Add the bias and the adapter's part to a group's outputs."""
    y = phase.target + group.row * phase.target_stride + 4 * matrix.column
    for token in range(group.count):
        if phase.clears:
            fill(y + token * phase.target_stride, matrix.height, 0.0)
        if matrix.bias:
            for index in range(0, matrix.height, 8):
                at = y + token * phase.target_stride + 4 * index
                store(at, load(at) + load_stored(matrix.bias, index, itemsize))
    entry = group.adapter + 24 * number
    if group.adapter and read_int(entry):
        x, rank = phase.source + group.row * phase.source_stride, read_int(entry + 16)
        padded = (rank + 15) & ~15
        fill(scratch, GROUP * padded, 0.0)
        mix(x, phase.source_stride, group.count, read_int(entry), matrix.width, rank, itemsize, scratch, 4 * padded)
        mix(
            scratch, 4 * padded, group.count, read_int(entry + 8), rank, matrix.height, itemsize, y, phase.target_stride
        )
