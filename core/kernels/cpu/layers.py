"""The rest of a decoder layer, for one group of tokens."""

import math
from typing import Any

from .gemv import mix
from .simd import (
    exp,
    fill,
    kernel,
    larger,
    load,
    load_stored,
    multiply_add,
    read,
    read_int,
    spread,
    store,
    total,
    write,
    write_stored,
)
from .structs import BLOCK


@kernel
def normalize(source: int, target: int, width: int, gain: int, itemsize: int, epsilon: float) -> None:
    squares = spread(0)
    for offset in range(0, 4 * width, 32):
        squares = multiply_add(load(source + offset), load(source + offset), squares)
    scale = spread(1 / math.sqrt(total(squares) / width + epsilon))
    for index in range(0, width, 8):
        store(target + 4 * index, load(source + 4 * index) * scale * load_stored(gain, index, itemsize))


@kernel
def gate(source: int, target: int, width: int) -> None:
    """Multiply the SiLU of the source's first half by its second."""
    for offset in range(0, 4 * width, 32):
        x = load(source + offset)
        store(target + offset, x / (spread(1) + exp(spread(0) - x)) * load(source + 4 * width + offset))


@kernel
def _keys_at(sizes: Any, group: Any, block: int, layer: int, head: int) -> Any:
    """Return the address of a block's keys. Their values follow them."""
    offset = (layer * sizes.key_heads + head) * 2 * BLOCK * sizes.head_size * sizes.itemsize
    return read_int(group.blocks + 8 * block) + offset


@kernel
def rotate(phase: Any, sizes: Any, group: Any, token: int, epsilon: float) -> None:
    """Turn a token's queries and keys to its position, and put its keys and values in the cache."""
    size, half, position = sizes.head_size, 2 * sizes.head_size, group.position + token
    row = phase.source + (group.row + token) * phase.source_stride
    cosines = sizes.rotations + (group.row + token) * 4 * size
    for head in range(sizes.heads + sizes.key_heads):
        at = row + 4 * size * head
        if phase.gain:
            normalize(at, at, size, phase.gain if head < sizes.heads else phase.key_gain, sizes.itemsize, epsilon)
        for offset in range(0, half, 32):
            cosine, sine = load(cosines + offset), load(cosines + half + offset)
            first, second = load(at + offset), load(at + half + offset)
            store(at + offset, first * cosine - second * sine)
            store(at + half + offset, second * cosine + first * sine)
    place = position % BLOCK
    for head in range(sizes.key_heads):
        cache, key = _keys_at(sizes, group, position // BLOCK, phase.layer, head), row + 4 * size * (sizes.heads + head)
        value = key + 4 * size * sizes.key_heads
        for index in range(size):
            write_stored(cache, index * BLOCK + place, sizes.itemsize, read(key + 4 * index))
            write_stored(cache, (BLOCK + place) * size + index, sizes.itemsize, read(value + 4 * index))


@kernel
def _soften(scores: int, seen: int, padded: int, scale: float, spare: int) -> Any:
    """Turn scores into softmax weights, which are zero from `seen` on. Returns their sum."""
    for index in range(seen, padded):
        write(scores + 4 * index, -math.inf)
    tops = load(scores)
    for offset in range(32, 4 * seen, 32):
        tops = larger(tops, load(scores + offset))
    store(spare, tops)
    for lane in range(8):
        tops = larger(tops, spread(read(spare + 4 * lane)))
    for offset in range(0, 4 * seen, 32):
        store(scores + offset, exp((load(scores + offset) - tops) * spread(scale)))
    for index in range(seen, padded):
        write(scores + 4 * index, 0)
    sums = spread(0)
    for offset in range(0, 4 * seen, 32):
        sums = sums + load(scores + offset)
    return total(sums)


@kernel
def _query_at(rows: int, stride: int, sizes: Any, group: Any, key_head: int, query: int) -> Any:
    """Locate one of a key head's queries, which are counted token by token."""
    sharing = sizes.heads // sizes.key_heads
    return rows + (group.row + query // sharing) * stride + 4 * sizes.head_size * (key_head * sharing + query % sharing)


@kernel
def attend(phase: Any, sizes: Any, group: Any, key_head: int, scratch: int) -> None:
    """Attend for every (token, query head) that shares this key head, four at a time."""
    size, itemsize, sharing = sizes.head_size, sizes.itemsize, sizes.heads // sizes.key_heads
    vectors, sums, scores = (scratch, 4 * size), scratch + 16 * size, scratch + 16 * size + 64
    to_values, first_keys = BLOCK * size * itemsize, _keys_at(sizes, group, 0, phase.layer, key_head)
    for first in range(0, group.count * sharing, 4):
        count = min(4, group.count * sharing - first)
        seen = group.position + (first + count - 1) // sharing + 1
        blocks = (seen + BLOCK - 1) // BLOCK
        stride = 4 * BLOCK * blocks
        for query in range(count):
            at = _query_at(phase.source, phase.source_stride, sizes, group, key_head, first + query)
            for offset in range(0, 4 * size, 32):
                store(scratch + 4 * size * query + offset, load(at + offset))
        fill(scores, count * BLOCK * blocks, 0.0)
        keys = first_keys
        for block in range(1, blocks + 1):
            ahead = _keys_at(sizes, group, block, phase.layer, key_head) if block < blocks else first_keys + to_values
            mix(count, vectors, (keys, size, BLOCK, itemsize), (scores + 4 * BLOCK * (block - 1), stride), ahead)
            keys = ahead
        for query in range(count):
            own = group.position + (first + query) // sharing + 1
            write(sums + 4 * query, _soften(scores + query * stride, own, BLOCK * blocks, size**-0.5, sums + 32))
        fill(scratch, count * size, 0.0)
        values = first_keys + to_values
        for block in range(blocks):
            ahead = _keys_at(sizes, group, min(block + 1, blocks - 1), phase.layer, key_head) + to_values
            filled = min(BLOCK, seen - BLOCK * block)
            mix(count, (scores + 4 * BLOCK * block, stride), (values, filled, size, itemsize), vectors, ahead)
            values = ahead
        for query in range(count):
            at = _query_at(phase.target, phase.target_stride, sizes, group, key_head, first + query)
            for offset in range(0, 4 * size, 32):
                store(at + offset, load(scratch + 4 * size * query + offset) / spread(read(sums + 4 * query)))
