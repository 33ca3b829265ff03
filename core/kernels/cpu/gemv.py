"""A few vectors times a small matrix, read row by row: adapters, and a block of keys or values."""

from typing import Any

from .simd import fill, kernel, load, load_stored, multiply_add, prefetch, read, read_int, spread, store
from .structs import GROUP

Rows = tuple[int, int]
"""An address, and the bytes from one row to the next."""
Matrix = tuple[int, int, int, int]
"""An address, height, width and the bytes of a number."""


@kernel
def _mix_one(x: int, matrix: Matrix, y: int, ahead: int) -> None:
    address, height, width, itemsize = matrix
    for column in range(0, width, 16):
        a0 = a1 = spread(0)
        for row in range(height):
            index, factor = row * width + column, spread(read(x + 4 * row))
            prefetch(ahead + index * itemsize)
            a0 = multiply_add(factor, load_stored(address, index, itemsize), a0)
            a1 = multiply_add(factor, load_stored(address, index + 8, itemsize), a1)
        store(y + 4 * column, load(y + 4 * column) + a0)
        store(y + 4 * column + 32, load(y + 4 * column + 32) + a1)


@kernel
def mix(count: int, source: Rows, matrix: Matrix, target: Rows, ahead: int) -> None:
    """Add `source @ matrix` to the target, for up to four rows, while as many bytes are fetched from `ahead`.

    It reads and writes on to a multiple of sixteen columns.
    """
    (x, x_stride), (address, height, width, itemsize), (y, y_stride) = source, matrix, target
    if count == 1:
        _mix_one(x, matrix, y, ahead)
        return
    x1, x2, x3 = x + x_stride, x + min(2, count - 1) * x_stride, x + (count - 1) * x_stride
    for column in range(0, width, 16):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = spread(0)
        for row in range(height):
            index = row * width + column
            prefetch(ahead + index * itemsize)
            low, high = load_stored(address, index, itemsize), load_stored(address, index + 8, itemsize)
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
        down, up, rank = read_int(entry), read_int(entry + 8), read_int(entry + 16)
        source, padded = (phase.source + group.row * phase.source_stride, phase.source_stride), (rank + 15) & ~15
        fill(scratch, GROUP * padded, 0.0)
        mix(group.count, source, (down, matrix.width, rank, itemsize), (scratch, 4 * padded), up)
        mix(group.count, (scratch, 4 * padded), (up, rank, matrix.height, itemsize), (y, phase.target_stride), up + 256)
