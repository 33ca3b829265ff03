"""Threads that work through a list of phases together, without the GIL.

They take tasks from one counter, so a thread that starts late or loses its core holds up only the tasks that it has.
"""

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy
from llvmlite import ir
from numba import types

from . import gemm, gemv, layers
from .simd import INT, call, instruction, kernel
from .structs import ADAPT, ATTEND, GATE, MULTIPLY, NORMALIZE

_I64 = ir.IntType(64)
_SPINS = 4000
"""Longer than a task should take. After that, whoever has it may need this core."""
_CACHE_LINE = 64


@instruction(INT, INT)
def _peek(b: Any, counter: Any) -> Any:
    return b.load_atomic(b.inttoptr(counter, _I64.as_pointer()), "acquire", 8, typ=_I64)


@instruction(types.boolean, INT, INT, INT)
def _claim(b: Any, counter: Any, first: Any, last: Any) -> Any:
    return b.extract_value(b.cmpxchg(b.inttoptr(counter, _I64.as_pointer()), first, last, "acq_rel", "acquire"), 1)


@instruction(types.void, INT, INT)
def _add(b: Any, counter: Any, amount: Any) -> None:
    b.atomic_rmw("add", b.inttoptr(counter, _I64.as_pointer()), amount, "acq_rel")


@instruction(types.void)
def _pause(b: Any) -> None:
    call(b, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void, INT)
def _call(b: Any, function: Any) -> None:
    b.call(b.inttoptr(function, ir.FunctionType(ir.IntType(32), []).as_pointer()), [])


@kernel
def _perform(phase: Any, task: int, matrices: Any, groups: Any, sizes: Any, epsilon: float, scratch: int) -> None:
    if phase.operation == MULTIPLY:
        gemm.multiply(phase, task, matrices, groups, sizes, scratch)
        return
    group, part = groups[task // phase.tasks], task % phase.tasks
    if phase.operation == ADAPT:
        if part == 0 and phase.reordered:
            gemm.reorder(phase, group, matrices[phase.first].width)
        gemv.adapt(phase, matrices[phase.first + part], phase.first + part, group, sizes.itemsize, scratch)
    elif phase.operation == ATTEND:
        layers.attend(phase, sizes, group, part, scratch)
    else:
        for row in range(group.row, group.row + group.count):
            source, target = phase.source + row * phase.source_stride, phase.target + row * phase.target_stride
            if phase.operation == NORMALIZE:
                layers.normalize(source, target, phase.width, phase.gain, sizes.itemsize, epsilon)
            elif phase.operation == GATE:
                layers.gate(source, target, phase.width)
            else:
                layers.rotate(phase, sizes, group, row - group.row, epsilon)


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Numba's cache on disk notices a change to this file, or to a variable of the closure, and nothing else.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    fingerprint = int.from_bytes(hashlib.sha256(sources).digest()[:7])

    def work(
        phases: Any, matrices: Any, groups: Any, sizes: Any, epsilon: float, counters: Any, give_way: int, member: int
    ) -> int:
        taken, done = numpy.int64(counters.ctypes.data), numpy.int64(counters.ctypes.data) + _CACHE_LINE
        scratch, end = sizes[0].scratch + member * sizes[0].scratch_stride, 0
        for phase in phases:
            start = end
            end += phase.tasks * (1 if phase.operation == MULTIPLY else len(groups))
            finished = spins = 0
            task = _peek(taken)
            while task < end:
                # Long runs keep a thread on the weights that it has prefetched, and short ones even out the end.
                last = task + max(1, 2 * (end - task) // (3 * sizes[0].threads))
                if _claim(taken, task, last):
                    for own in range(task, last):
                        _perform(phase, own - start, matrices, groups, sizes[0], epsilon, scratch)
                    finished += last - task
                task = _peek(taken)
            _add(done, finished)
            while _peek(done) < end:
                spins += 1
                _pause()
                if spins > _SPINS:
                    _call(give_way)
        return fingerprint

    compile_with = functools.partial(numba.njit, nogil=True, error_model="numpy")
    try:
        return compile_with(cache=True)(work)  # type: ignore[no-any-return]
    except RuntimeError:
        # There is no folder that it may write to.
        return compile_with()(work)  # type: ignore[no-any-return]


def _yield_address() -> int | None:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value


_GIVE_WAY = _yield_address()
_HELPERS = ThreadPoolExecutor(os.cpu_count(), "kernels")


def run(threads: int, phases: Any, matrices: Any, groups: Any, sizes: Any, epsilon: float) -> None:
    """Run the phases. A thread that comes after the last task touches only these arguments, so none is awaited."""
    counters = numpy.zeros(2 * _CACHE_LINE // 8, numpy.int64)
    work = functools.partial(_compiled(), phases, matrices, groups, sizes, epsilon, counters, _GIVE_WAY)
    for member in range(1, threads):
        _HELPERS.submit(work, member)
    work(0)
