"""Process-wide state: importing the heavy libraries, the locks on their globals, and freeing memory."""

import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..common.operation import OperationContext

_M_ARENA_MAX = -8
_import_lock = threading.RLock()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Wrap every late import of a module that needs torch. Transformers' lazy imports break when threads race."""
    with _import_lock:
        _import_libraries()
        yield


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would walk a million new objects again and again as they are imported."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def libraries_loaded() -> bool:
    return _import_libraries.cache_info().currsize > 0


@functools.cache
@_without_collections()
def _import_libraries() -> None:
    # So that an index in CUDA_VISIBLE_DEVICES means the same GPU to CUDA as to NVML.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # OpenMP's threads would spin for milliseconds after each operation, which on a busy machine starves the next.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # The 8-bit path logs a line for every product.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    # On import, bitsandbytes downloads and runs a kernel from the Hub if it can find this package.
    hidden = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    importlib.import_module("peft")
    # cuDNN's attention builds a plan for every new length, which tripled the time of a training step.
    sys.modules["torch"].backends.cuda.enable_cudnn_sdp(False)
    # The libraries stay for good, and walking their objects would stall every reply at each collection.
    gc.collect()
    gc.freeze()


class FairLock:
    """A first-come, first-served lock. With an ordinary one, a trainer would win it back every time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()

    def _join(self, task: OperationContext | None) -> None:
        me = threading.get_ident()
        with self._changed:
            self._line.append(me)
            while self._line[0] != me:
                self._changed.wait(0.1)
                if task:
                    task.check()

    def _leave(self) -> None:
        with self._changed:
            self._line.remove(threading.get_ident())
            self._changed.notify_all()

    @contextlib.contextmanager
    def held(self, task: OperationContext | None = None) -> Iterator[None]:
        try:
            self._join(task)
            yield
        finally:
            self._leave()

    @property
    def is_held(self) -> bool:
        return bool(self._line)

    def give_way(self) -> None:
        """Let the waiting threads go first, and take the lock again. For its holder."""
        self._leave()
        self._join(None)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Release the lock for the length of the block. For its holder."""
        self._leave()
        try:
            yield
        finally:
            self._join(None)


TORCH_STATE_LOCK = FairLock()
"""Held to load a model, add LoRA layers or train: each uses the default dtype, the global generator or both."""


CUDA_GRAPHS = FairLock()
"""Held to record or replay a CUDA graph, or to empty torch's cache: torch allows neither during a recording."""


def cached_bytes(device: str) -> int:
    """Return the bytes that torch keeps from the driver but is not using. Zero until CUDA has started."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    index = cuda_indices.get(device)
    return 0 if cuda is None or index is None else int(cuda.memory_reserved(index) - cuda.memory_allocated(index))


cuda_indices: dict[str, int] = {}
"""A GPU's UUID -> CUDA's number for it, for each GPU that has been used."""


def empty_cuda_cache(*, pinned: bool = False) -> None:
    """Give back what torch keeps from the driver. `pinned` adds the host memory that it has locked for copies."""
    if cuda_indices:
        with CUDA_GRAPHS.held():
            (torch := sys.modules["torch"]).cuda.empty_cache()
            if pinned:
                torch._C._host_emptyCache()


def release_memory() -> None:
    # Module trees hold reference cycles.
    gc.collect()
    empty_cuda_cache(pinned=True)
    # glibc keeps freed pages unless asked.
    _glibc("malloc_trim", 0)


def use_one_heap() -> None:
    """Keep glibc to one heap, as `malloc_trim` leaves the ends of others alone. Call before any thread starts."""
    _glibc("mallopt", _M_ARENA_MAX, 1)


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        # musl has neither the library nor the calls.
        with contextlib.suppress(OSError, AttributeError):
            getattr(ctypes.CDLL("libc.so.6"), function)(*arguments)


def why_no_triton() -> str | None:
    """Say why Triton's kernels cannot run here. It builds a helper in C at its first use."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    # The build for Windows brings a compiler of its own.
    if sys.platform == "win32":
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "there is no C compiler"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python's headers are not installed"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )


def poisons_cuda(error: BaseException) -> bool:
    """Say whether an error makes every later CUDA call in the process fail, so that only a restart helps."""
    signs = (
        "illegal memory access",
        "device-side assert",
        "unspecified launch failure",
        "illegal instruction",
        "misaligned address",
        "uncorrectable ECC",
    )
    return "CUDA" in str(error) and any(sign in str(error) for sign in signs)
