"""The base's matrices times all of a pass's tokens. Four rows at a time are decoded, used and forgotten."""

from typing import Any

from .simd import (
    add_totals,
    decode_block,
    kernel,
    load,
    load_bfloat16,
    load_book,
    load_int8,
    load_stored,
    multiply_add,
    prefetch,
    read,
    read_int,
    reorder_block,
    spread,
    store,
)
from .structs import BFLOAT16, FLOAT32, FOUR_BIT, INT8, PANEL, STRIP

Ints = tuple[int, ...]
_BITS = (32, 16, 8, 4)
"""For each kind of matrix."""


@kernel
def _decode(matrix: Any, row: int, column: int, depth: int, target: int) -> None:
    """Write part of a row as float32. 4-bit values are in the order of `reorder_block`."""
    first, weights, scales = row * matrix.width + column, matrix.weights, matrix.scales
    if matrix.kind == FOUR_BIT:
        book = load_book(matrix.book)
        for block in range(first >> 6, (first + depth) >> 6):
            values = decode_block(weights + 32 * block, book, spread(read(scales + 4 * block)))
            for part in range(8):
                store(target + 32 * part, values[part])
            target += 256
    elif matrix.kind == BFLOAT16:
        for index in range(0, depth, 8):
            store(target + 4 * index, load_bfloat16(weights + 2 * (first + index)))
    else:
        scale = spread(read(scales + 4 * row) / 127)
        for index in range(0, depth, 8):
            store(target + 4 * index, load_int8(weights + first + index) * scale)


@kernel
def _three_tokens(rows: Ints, depth: int, x: int, x_stride: int, y: int, y_stride: int, ahead: Ints) -> Any:
    """Multiply four rows by three tokens: twelve sums and four operands fill the sixteen registers.

    `ahead` is two addresses to fetch from meanwhile, each with its pace. It is returned, moved on.
    """
    weights, weights_pace, adapter, adapter_pace = ahead
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = spread(0)
    for offset in range(0, 4 * depth, 32):
        prefetch(weights)
        prefetch(adapter)
        weights, adapter = weights + weights_pace, adapter + adapter_pace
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
    return weights, weights_pace, adapter, adapter_pace


@kernel
def _one_token(rows: Ints, depth: int, x: int, y: int) -> None:
    a0 = a1 = a2 = a3 = spread(0)
    for offset in range(0, 4 * depth, 32):
        a = load(x + offset)
        a0, a1 = multiply_add(load(rows[0] + offset), a, a0), multiply_add(load(rows[1] + offset), a, a1)
        a2, a3 = multiply_add(load(rows[2] + offset), a, a2), multiply_add(load(rows[3] + offset), a, a3)
    add_totals(y, a0, a1, a2, a3)


@kernel
def _lone_token_of_codes(matrix: Any, row: int, column: int, depth: int, x: int, y: int) -> None:
    """Compute `_one_token`'s sums straight from 4-bit codes, as no other token would use the decoded rows."""
    weights, scales, book, below = matrix.weights, matrix.scales, load_book(matrix.book), matrix.width >> 6
    first, ahead = (row * matrix.width + column) >> 6, (row + 8) * below + (column >> 4)
    a0 = a1 = a2 = a3 = spread(0)
    # The rows take turns in one short loop, which fits the registers.
    for step in range(depth >> 4):
        block, at = first + (step >> 2) + (step & 3) * below, x + 256 * (step >> 2)
        prefetch(weights + 32 * (ahead + step))
        prefetch(scales + 4 * (ahead + step))
        values = decode_block(weights + 32 * block, book, spread(read(scales + 4 * block)))
        for part in range(8):
            a0 = multiply_add(values[part], load(at + 32 * part), a0)
        a0, a1, a2, a3 = a1, a2, a3, a0
    add_totals(y, a0, a1, a2, a3)


@kernel
def _lone_token_of_floats(matrix: Any, row: int, column: int, depth: int, x: int, y: int, itemsize: int) -> None:
    """Compute the same from unquantized rows. Four streams at once defeat the processor's own prefetching."""
    weights, below, first = matrix.weights, matrix.width, row * matrix.width + column
    start = (row + 8) * below + 4 * column
    a0 = a1 = a2 = a3 = spread(0)
    for index in range(0, depth, 8):
        ahead, at, a = weights + itemsize * (start + 4 * index), first + index, load(x + 4 * index)
        prefetch(ahead)
        if itemsize == 4:
            prefetch(ahead + 64)
        a0 = multiply_add(load_stored(weights, at, itemsize), a, a0)
        a1 = multiply_add(load_stored(weights, at + below, itemsize), a, a1)
        a2 = multiply_add(load_stored(weights, at + 2 * below, itemsize), a, a2)
        a3 = multiply_add(load_stored(weights, at + 3 * below, itemsize), a, a3)
    add_totals(y, a0, a1, a2, a3)


@kernel
def _adapter_ahead(phase: Any, matrices: Any, groups: Any, itemsize: int, turn: int, turns: int) -> Ints:
    """Return this step's part of the adapters to prefetch: an address, and bytes.

    Products wait for arithmetic and adapters for memory, so fetching these during those makes them nearly free.
    """
    count = min(phase.ahead_last, len(matrices)) - phase.ahead_first
    if count > 0:
        each = max(1, turns // (count * len(groups)))
        unit, part = divmod(turn, each)
        if unit < count * len(groups):
            group, number = groups[unit // count], phase.ahead_first + unit % count
            if group.adapter and group.count == 1:
                entry = group.adapter + 24 * number
                size = (matrices[number].width + matrices[number].height) * read_int(entry + 16) * itemsize // each
                if size:
                    return read_int(entry) + part * size, size
    return phase.source, 0


@kernel
def reorder(phase: Any, group: Any, width: int) -> None:
    """Copy a group's inputs into the order in which 4-bit weights are decoded."""
    for row in range(group.row, group.row + group.count):
        for offset in range(row * phase.source_stride, row * phase.source_stride + 4 * width, 256):
            reorder_block(phase.source + offset, phase.reordered + offset)


@kernel
def _lone_token(phase: Any, matrix: Any, top: int, panel: int, adapter: Ints) -> None:
    """Multiply a whole strip by one token. `adapter` is an address to prefetch meanwhile, and its bytes."""
    width, size = matrix.width, adapter[1] // (STRIP // 4)
    for row in range(top, top + STRIP, 4):
        y, ahead = phase.target + 4 * (matrix.column + row), adapter[0] + (row - top) // 4 * size
        for offset in range(0, size, 64):
            prefetch(ahead + offset)
        for column in range(0, width, panel):
            depth = min(panel, width - column)
            if matrix.kind == FOUR_BIT:
                _lone_token_of_codes(matrix, row, column, depth, phase.reordered + 4 * column, y)
            elif matrix.kind == BFLOAT16:
                _lone_token_of_floats(matrix, row, column, depth, phase.source + 4 * column, y, 2)
            else:
                _lone_token_of_floats(matrix, row, column, depth, phase.source + 4 * column, y, 4)


@kernel
def multiply(phase: Any, task: int, matrices: Any, groups: Any, sizes: Any, scratch: int) -> None:
    """Add a strip of a matrix, times every token, to the target. Targets are padded to whole vectors."""
    number = phase.last - 1
    while matrices[number].first_strip > task:
        number -= 1
    matrix, tokens, x_stride, y_stride = matrices[number], sizes.tokens, phase.source_stride, phase.target_stride
    width, last, top = matrix.width, matrix.height - 1, (task - matrix.first_strip) * STRIP
    panels = (width + PANEL - 1) // PANEL
    panel, turn = (width // panels + 63) & ~63, task * panels * (STRIP // 4)
    if tokens == 1 and matrix.kind != INT8 and top + STRIP <= matrix.height:
        _lone_token(
            phase, matrix, top, panel, _adapter_ahead(phase, matrices, groups, sizes.itemsize, task, phase.tasks)
        )
        return
    row_bytes, source = width * _BITS[matrix.kind] // 8, phase.reordered if matrix.kind == FOUR_BIT else phase.source
    for column in range(0, width, panel):
        depth = min(panel, width - column)
        for row in range(top, min(top + STRIP, last + 1), 4):
            x, y = source + 4 * column, phase.target + 4 * (matrix.column + row)
            if matrix.kind == FLOAT32:
                start, stride = matrix.weights + 4 * (row * width + column), 4 * width
            else:
                start, stride = scratch, 4 * depth + 64
                for offset in range(min(4, last + 1 - row)):
                    _decode(matrix, row + offset, column, depth, scratch + offset * stride)
            left = (last - row) * stride
            rows = (start, start + min(stride, left), start + min(2 * stride, left), start + min(3 * stride, left))
            if tokens > 2:
                steps, turns = tokens // 3 * (depth >> 3), phase.tasks * panels * (STRIP // 4)
                adapter, size = _adapter_ahead(phase, matrices, groups, sizes.itemsize, turn, turns)
                below = matrix.weights + (row + 4) * row_bytes
                ahead = (below, 0 if column else min(64, 4 * row_bytes // steps + 1), adapter, -(-size // steps))
                for token in range(0, tokens - 2, 3):
                    at, to = x + token * x_stride, y + token * y_stride
                    ahead = _three_tokens(rows, depth, at, x_stride, to, y_stride, ahead)
            for token in range(tokens - tokens % 3, tokens):
                _one_token(rows, depth, x + token * x_stride, y + token * y_stride)
            turn += 1
