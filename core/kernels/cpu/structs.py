"""What Python tells the machine code. Every field is an int64; addresses and strides are in bytes."""

import numpy

from .. import BLOCK_SIZE

BLOCK = BLOCK_SIZE
"""A block of the KV cache is [layers, key heads, 2, BLOCK × head size]; keys are transposed."""
GROUP = 4
"""The most tokens in a group."""
STRIP = 32
"""Rows of a matrix in one task."""
PANEL = 1024
"""Columns of a matrix decoded at a time, so that four rows of them stay in the first-level cache."""

NORMALIZE, ADAPT, MULTIPLY, ROTATE, ATTEND, GATE = range(6)
FLOAT32, BFLOAT16, INT8, FOUR_BIT = range(4)


def _record(fields: str) -> numpy.dtype[numpy.void]:
    return numpy.dtype([(field, numpy.int64) for field in fields.split()], align=True)


MATRIX = _record("kind weights scales book bias height width column first_strip")
"""`column` is where its output starts, and `first_strip` its first task, among the matrices of one phase."""
PHASE = _record(
    "operation tasks source reordered source_stride target target_stride width gain key_gain layer "
    "first last clears ahead_first ahead_last"
)
"""`tasks` is for each group, except to MULTIPLY. Its matrices are those from `first` up to `last`; it fetches
the adapters of those from `ahead_first` up to `ahead_last`."""
GROUPS = _record("row count position blocks adapter")
"""Consecutive tokens of one request. `blocks` lists addresses; `adapter` lists (down, up, rank) for each matrix."""
SIZES = _record("itemsize heads key_heads head_size rotations tokens threads scratch scratch_stride")
