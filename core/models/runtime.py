"""State that the whole process shares: the heavy libraries, and the right to touch their globals."""

import contextlib
import ctypes
import functools
import gc
import importlib
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator

from ..schema.task import Task

_import_lock = threading.RLock()


def quieten_hub() -> None:
    """Must come before `huggingface_hub` is imported, which reads these once."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Xet transfers run in native code that a cancel cannot reach.
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Wrap every late import of a module that needs torch. Transformers' lazy imports break when threads race."""
    with _import_lock:
        _import_libraries()
        yield


def libraries_loaded() -> bool:
    return _import_libraries.cache_info().currsize > 0


@functools.cache
def _import_libraries() -> None:
    quieten_hub()
    # So that an index in CUDA_VISIBLE_DEVICES means the same GPU to CUDA as to NVML.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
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


class Turns:
    """A first-come, first-served lock. With an ordinary one, a trainer would win it back every time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[int] = deque()

    def _join(self, task: Task | None) -> None:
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
    def turn(self, task: Task | None = None) -> Iterator[None]:
        try:
            self._join(task)
            yield
        finally:
            self._leave()

    def give_way(self) -> None:
        """For the holder: let those who are waiting go first."""
        self._leave()
        self._join(None)


GLOBALS = Turns()
"""Held to load a model, add LoRA layers or train: each uses the default dtype, the global generator or both."""


def cached_bytes(device: str) -> int:
    """What torch keeps from the driver but is not using. Zero until CUDA has started."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    index = cuda_indices.get(device)
    return 0 if cuda is None or index is None else int(cuda.memory_reserved(index) - cuda.memory_allocated(index))


cuda_indices: dict[str, int] = {}
"""A GPU's UUID -> CUDA's number for it, for each GPU that has been used."""


def release_memory() -> None:
    # Module trees hold reference cycles.
    gc.collect()
    if cuda_indices:
        sys.modules["torch"].cuda.empty_cache()
    if sys.platform == "linux":
        # glibc keeps freed pages unless asked; musl has no such call.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    )


def poisons_cuda(error: BaseException) -> bool:
    """After these, every CUDA call in the process fails, and only a restart helps."""
    signs = (
        "illegal memory access",
        "device-side assert",
        "unspecified launch failure",
        "illegal instruction",
        "misaligned address",
        "uncorrectable ECC",
    )
    return "CUDA" in str(error) and any(sign in str(error) for sign in signs)
