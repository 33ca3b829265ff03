"""The rest of a decoder layer, for one group of tokens."""

import math
from typing import Any

from .linear import fill, mix
from .records import BLOCK
from .vectors import (
    exp,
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
    """SiLU of the source's first half, times its second."""
    for offset in range(0, 4 * width, 32):
        x = load(source + offset)
        store(target + offset, x / (spread(1) + exp(spread(0) - x)) * load(source + 4 * width + offset))


@kernel
def _keys_at(sizes: Any, group: Any, block: int, layer: int, head: int) -> Any:
    """Their values follow them."""
    offset = (layer * sizes.key_heads + head) * 2 * BLOCK * sizes.head_size * sizes.itemsize
    return read_int(group.blocks + 8 * block) + offset


@kernel
def rotate(phase: Any, sizes: Any, group: Any, token: int, epsilon: float) -> None:
    """Turn a token's queries and keys to its position, and put its keys and values in the cache."""
    size, half, position = sizes.head_size, 2 * sizes.head_size, group.position + token
    row, cosines = phase.source + (group.row + token) * phase.source_stride, sizes.rotations
    cosines += (group.row + token) * 4 * size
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
    """Scores to weights, which are zero from `seen` on. Returns their sum."""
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
def attend(phase: Any, sizes: Any, group: Any, key_head: int, scratch: int) -> None:
    """Every (token, query head) that shares this key head, four at a time."""
    size, itemsize, sharing = sizes.head_size, sizes.itemsize, sizes.heads // sizes.key_heads
    vectors, sums, scores = scratch, scratch + 16 * size, scratch + 16 * size + 64
    for first in range(0, group.count * sharing, 4):
        count = min(4, group.count * sharing - first)
        seen = group.position + (first + count - 1) // sharing + 1
        blocks = (seen + BLOCK - 1) // BLOCK
        stride = 4 * BLOCK * blocks
        for query in range(count):
            token, head = divmod(first + query, sharing)
            at = phase.source + (group.row + token) * phase.source_stride + 4 * size * (key_head * sharing + head)
            for offset in range(0, 4 * size, 32):
                store(vectors + 4 * size * query + offset, load(at + offset))
        fill(scores, count * BLOCK * blocks, 0.0)
        for block in range(blocks):
            keys = _keys_at(sizes, group, block, phase.layer, key_head)
            mix(vectors, 4 * size, count, keys, size, BLOCK, itemsize, scores + 4 * BLOCK * block, stride)
        for query in range(count):
            own = group.position + (first + query) // sharing + 1
            write(sums + 4 * query, _soften(scores + query * stride, own, BLOCK * blocks, size**-0.5, sums + 32))
        fill(vectors, count * size, 0.0)
        for block in range(blocks):
            values = _keys_at(sizes, group, block, phase.layer, key_head) + BLOCK * size * itemsize
            filled = min(BLOCK, seen - BLOCK * block)
            mix(scores + 4 * BLOCK * block, stride, count, values, filled, size, itemsize, vectors, 4 * size)
        for query in range(count):
            token, head = divmod(first + query, sharing)
            at = phase.target + (group.row + token) * phase.target_stride + 4 * size * (key_head * sharing + head)
            for offset in range(0, 4 * size, 32):
                store(at + offset, load(vectors + 4 * size * query + offset) / spread(read(sums + 4 * query)))
