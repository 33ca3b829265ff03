"""Vectors of eight float32, and the few instructions on them that Numba does not offer. For x86 with AVX2."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numpy.typing import NDArray

LANES = 8
_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS, _BYTES = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES), ir.VectorType(_I8, 32)

kernel: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
"""For a function that only other machine code calls."""


class VectorType(types.Type):  # type: ignore[misc]
    pass


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


VECTOR, INT, FLOAT = VectorType("float32x8"), types.int64, types.float32


def _define(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if value is None else value

    template = type("Template", (ConcreteTemplate,), {"key": function, "cases": [signature]})
    infer_global(function, types.Function(template))
    lower_builtin(function, *signature.args)(lower)


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make an intrinsic of a function that writes LLVM's code with the builder `b`, which kernels do not pass."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        _define(emit, result(*arguments), emit)
        return emit

    return define


def call(b: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def _shuffle(b: Any, first: Any, second: Any, order: list[int]) -> Any:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _read(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), typ=kind, align=1)


def _write(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


for _name, _code in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), VECTOR(VECTOR, VECTOR), getattr(ir.IRBuilder, _code))


# Memory


@instruction(INT, INT)
def read_int(b: Any, address: Any) -> Any:
    return _read(b, address, _I64)


@instruction(FLOAT, INT)
def read(b: Any, address: Any) -> Any:
    return _read(b, address, _F32)


@instruction(types.void, INT, FLOAT)
def write(b: Any, address: Any, value: Any) -> None:
    _write(b, address, value)


@instruction(types.void, INT, FLOAT)
def write_bfloat16(b: Any, address: Any, value: Any) -> None:
    bits = b.bitcast(value, _I32)
    to_even = b.add(b.and_(b.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
    _write(b, address, b.trunc(b.lshr(b.add(bits, to_even), _I32(16)), _I16))


@instruction(VECTOR, INT)
def load(b: Any, address: Any) -> Any:
    return _read(b, address, _FLOATS)


@instruction(VECTOR, INT)
def load_bfloat16(b: Any, address: Any) -> Any:
    return b.bitcast(b.shl(b.zext(_read(b, address, ir.VectorType(_I16, LANES)), _INTS), _INTS(16)), _FLOATS)


@instruction(VECTOR, INT)
def load_int8(b: Any, address: Any) -> Any:
    return b.sitofp(_read(b, address, ir.VectorType(_I8, LANES)), _FLOATS)


@instruction(types.void, INT, VECTOR)
def store(b: Any, address: Any, value: Any) -> None:
    _write(b, address, value)


@instruction(types.void, INT)
def prefetch(b: Any, address: Any) -> None:
    """Prefetch a cache line. It is harmless at any address."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(address, _I8.as_pointer()), _I32(0), _I32(2), _I32(1))


@kernel
def load_stored(address: int, index: int, itemsize: int) -> Any:
    """Load a vector from an array in the base's precision."""
    return load(address + 4 * index) if itemsize == 4 else load_bfloat16(address + 2 * index)


@kernel
def write_stored(address: int, index: int, itemsize: int, value: float) -> None:
    if itemsize == 4:
        write(address + 4 * index, value)
    else:
        write_bfloat16(address + 2 * index, value)


# Arithmetic


@instruction(VECTOR, FLOAT)
def spread(b: Any, value: Any) -> Any:
    single = b.insert_element(_FLOATS(ir.Undefined), value, _I32(0))
    return _shuffle(b, single, single, [0] * LANES)


@kernel
def fill(address: int, count: int, value: float) -> None:
    for offset in range(0, 4 * count, 32):
        store(address + offset, spread(value))


@instruction(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(b: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(b, "llvm.fma.v8f32", _FLOATS, left, right, addend)


@instruction(VECTOR, VECTOR, VECTOR)
def larger(b: Any, left: Any, right: Any) -> Any:
    return b.select(b.fcmp_ordered("<", left, right), right, left)


def _add_neighbours(b: Any, left: Any, right: Any) -> Any:
    evens = [0, 2, 8, 10, 4, 6, 12, 14]
    return b.fadd(_shuffle(b, left, right, evens), _shuffle(b, left, right, [place + 1 for place in evens]))


def _totals(b: Any, *four: Any) -> Any:
    halves = _add_neighbours(b, _add_neighbours(b, *four[:2]), _add_neighbours(b, *four[2:]))
    return b.fadd(_shuffle(b, halves, halves, [0, 1, 2, 3]), _shuffle(b, halves, halves, [4, 5, 6, 7]))


@instruction(FLOAT, VECTOR)
def total(b: Any, vector: Any) -> Any:
    return b.extract_element(_totals(b, *[vector] * 4), _I32(0))


@instruction(types.void, INT, VECTOR, VECTOR, VECTOR, VECTOR)
def add_totals(b: Any, address: Any, *four: Any) -> None:
    """Add each vector's total to one of the four floats at an address."""
    _write(b, address, b.fadd(_read(b, address, ir.VectorType(_F32, 4)), _totals(b, *four)))


@instruction(VECTOR, VECTOR)
def exp(b: Any, x: Any) -> Any:
    """Compute e^x as 2^n times a series. It is held within e^±60, as smaller products would be slow denormals."""
    for comparison, bound in (("<", _FLOATS(-60.0)), (">", _FLOATS(60.0))):
        x = b.select(b.fcmp_ordered(comparison, x, bound), bound, x)
    # Adding 1.5 × 2^23 rounds to a whole number, and leaves that in the low bits.
    shifted = multiply_add(b, x, _FLOATS(1.4426950408889634), _FLOATS(12582912.0))
    n = b.fsub(shifted, _FLOATS(12582912.0))
    # ln 2 in two parts, the first short enough to multiply exactly.
    rest = multiply_add(b, n, _FLOATS(-1.428606820309417e-6), multiply_add(b, n, _FLOATS(-0.693145751953125), x))
    series = _FLOATS(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(b, series, rest, _FLOATS(1 / factorial))
    return b.fmul(series, b.bitcast(b.shl(b.add(b.bitcast(shifted, _INTS), _INTS(127)), _INTS(23)), _FLOATS))


# 4-bit codes

_DECODED_ORDER = [
    2 * (16 * half + 4 * word + byte) + nibble
    for nibble, word, half, byte in itertools.product(range(2), range(4), range(2), range(4))
]
"""Which of a block's codes is in each lane. Bytes are widened within a vector's halves, high nibbles first."""


def _interleave(b: Any, first: Any, second: Any, bits: int) -> list[Any]:
    """Interleave within each 128-bit half, as the processor does: the low quarters of both, then the high."""
    count = 256 // bits
    first, second = (b.bitcast(vector, ir.VectorType(ir.IntType(bits), count)) for vector in (first, second))
    quarter = count // 4
    order = [half + place + side for half in (0, count // 2) for place in range(quarter) for side in (0, count)]
    return [_shuffle(b, first, second, [place + offset for place in order]) for offset in (0, quarter)]


def _look_up_bytes(b: Any, address: Any, book: Any, scale: Any) -> Any:
    """Decode with AVX2, which can look up only bytes in a table of sixteen."""
    packed = _read(b, address, _BYTES)
    tables = [b.bitcast(b.extract_value(book, 2 + byte), _BYTES) for byte in range(4)]
    values = []
    for codes in (b.lshr(packed, _BYTES(4)), b.and_(packed, _BYTES(15))):
        first, second, third, fourth = (call(b, "llvm.x86.avx2.pshuf.b", _BYTES, table, codes) for table in tables)
        for low, high in zip(_interleave(b, first, second, 8), _interleave(b, third, fourth, 8), strict=True):
            values += [b.fmul(b.bitcast(vector, _FLOATS), scale) for vector in _interleave(b, low, high, 16)]
    return cgutils.pack_array(b, values)


def _look_up_floats(b: Any, address: Any, book: Any, scale: Any) -> Any:
    """Decode with AVX-512, to the same bits in half of the instructions."""
    low, high = (b.fmul(b.extract_value(book, half), scale) for half in range(2))
    words, values = _read(b, address, _INTS), []
    for shift, word in itertools.product((4, 0), range(4)):
        # The look-up reads only the low four bits of each lane.
        shifts = _INTS([shift + 8 * (lane % 4) for lane in range(LANES)])
        codes = b.lshr(_shuffle(b, words, words, [word] * 4 + [word + 4] * 4), shifts)
        values.append(call(b, "llvm.x86.avx512.vpermi2var.ps.256", _FLOATS, low, codes, high))
    return cgutils.pack_array(b, values)


@instruction(types.UniTuple(VECTOR, 8), INT, types.UniTuple(VECTOR, 6), VECTOR)
def decode_block(b: Any, address: Any, book: Any, scale: Any) -> Any:
    """Return the values of 64 codes times a scale, in `_DECODED_ORDER`. `book` is laid out by `code_book`."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return (_look_up_floats if "+avx512vl" in features else _look_up_bytes)(b, address, book, scale)


@instruction(types.void, INT, INT)
def reorder_block(b: Any, source: Any, target: Any) -> None:
    """Copy 64 floats into the order of `decode_block`. Doing so once for an input spares sorting every weight."""
    values = _read(b, source, ir.VectorType(_F32, len(_DECODED_ORDER)))
    _write(b, target, _shuffle(b, values, values, _DECODED_ORDER))


def code_book(values: NDArray[numpy.float32]) -> NDArray[numpy.uint8]:
    """Lay sixteen values out as six vectors: themselves, then each of their four bytes, twice over."""
    raw = values.view(numpy.uint8)
    return numpy.concatenate([raw, numpy.tile(raw.reshape(16, 4).T, 2).ravel()])


@kernel
def load_book(address: int) -> Any:
    planes = load(address + 64), load(address + 96), load(address + 128), load(address + 160)
    return load(address), load(address + 32), planes[0], planes[1], planes[2], planes[3]
