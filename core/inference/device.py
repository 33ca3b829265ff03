"""Moving data to and from a device without waiting for it, and recording work on a GPU. All of torch.cuda is here."""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

from ..common.errors import UnavailableError
from ..models import runtime

T = TypeVar("T")
_TIMED_REPLAYS = 5
_POOLED_STREAMS = 32
_STREAM_OWNERS = weakref.WeakValueDictionary[tuple[torch.device, int], "CUDADevice"]()


class ComputeDevice:
    """The processor, on which every operation has finished when its call returns."""

    is_asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def stream(self) -> AbstractContextManager[None]:
        """Send this thread's operations to the engine's own stream."""
        return contextlib.nullcontext()

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: torch.Tensor) -> Callable[[], list[Any]]:
        """Start reading a tensor. Returns a function that waits for its values."""
        return tensor.tolist

    def synchronize(self) -> None:
        """Wait for the engine's stream."""

    def record_use(self, tensor: torch.Tensor) -> None:
        """Keep another stream's tensor, once it is freed, from being overwritten while this one may still read it."""


class CUDADevice(ComputeDevice):
    is_asynchronous = True

    def __init__(self, device: torch.device, priority: int) -> None:
        super().__init__(device)
        self._stream, self._side = (self._own_stream(priority) for _ in range(2))
        self.new_graph_pool()

    def _own_stream(self, priority: int) -> torch.cuda.Stream:
        """Claim a stream that nobody else holds. Torch reuses them, and a recording would take in others' work."""
        for _ in range(_POOLED_STREAMS):
            stream = torch.cuda.Stream(self.torch, priority=priority)
            if _STREAM_OWNERS.setdefault((self.torch, stream.cuda_stream), self) is self:
                return stream
        raise UnavailableError("Too many bases are loaded on this GPU. Unload one.")

    @property
    def name(self) -> str:
        major, minor = torch.cuda.get_device_capability(self.torch)
        return f"{torch.cuda.get_device_name(self.torch)} sm{major}{minor}"

    def reserved_bytes(self) -> int:
        """Return what the recorded graphs hold for their activations."""
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(self._graph_pool))

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        # Triton launches on the thread's current device, whatever its arguments are on.
        with torch.cuda.device(self.torch), torch.cuda.stream(self._stream):
            yield

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        # A copy from pageable memory would wait for the stream.
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Callable[[], list[Any]]:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        # Blocking, or the wait would spin on a core that a trainer could use.
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(tensor.device))

        def wait() -> list[Any]:
            done.synchronize()
            return host.tolist()

        return wait

    def synchronize(self) -> None:
        self._stream.synchronize()

    def wait_for_own_work(self) -> None:
        """Wait for this thread's present stream."""
        torch.cuda.current_stream(self.torch).synchronize()

    def new_graph_pool(self) -> None:
        """Record later graphs in memory of their own. A pool cannot be used again once its graphs have all gone."""
        self._graph_pool = torch.cuda.graph_pool_handle()

    def record_use(self, tensor: torch.Tensor) -> None:
        if tensor.device == self.torch:
            tensor.record_stream(self._stream)

    def in_parallel(self, side: Callable[[], None], main: Callable[[], T]) -> T:
        """Record two pieces of work as branches of a graph. What `side` allocates must not outlive it."""
        self._side.wait_stream(self._stream)
        try:
            with torch.cuda.stream(self._side):
                side()
            return main()
        finally:
            self._stream.wait_stream(self._side)

    def capture(self, work: Callable[[], T], *, keep: bool = True) -> tuple[Callable[[], None], T]:
        """Record work that has run once before. Returns a function that replays it, and the output that it rewrites.

        The caller holds `TORCH_STATE_LOCK`, since nobody may draw random numbers on the card meanwhile. Graphs to
        `keep` share their memory, so an output must be used before the next replay of any.
        """
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        with runtime.CUDA_GRAPHS.held():
            # Collecting another graph in the middle of a capture would spoil it.
            gc.disable()
            try:
                # Other threads go on using the card.
                graph.capture_begin(pool=self._graph_pool if keep else None, capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
            finally:
                if collects:
                    gc.enable()

        def replay() -> None:
            with runtime.CUDA_GRAPHS.held():
                graph.replay()

        return replay, output

    def time(self, work: Callable[[], None]) -> float:
        """Return the milliseconds that work takes in a graph, where launches cost nothing."""
        replay, _ = self.capture(work, keep=False)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_REPLAYS + 1)]
        for mark in marks:
            replay()
            mark.record()
        marks[-1].synchronize()
        # Its memory is a pool of its own, which nothing else could use.
        del replay
        runtime.empty_cuda_cache()
        return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(marks))


def open_device(device: torch.device, priority: int = -1) -> ComputeDevice:
    """Open a device. The default priority is high, which lets a reply's kernels in between a training step's."""
    return CUDADevice(device, priority) if device.type == "cuda" else ComputeDevice(device)
