"""A stand-in for a GPU. Its graphs repeat operations and launches on fixed tensors, and run no Python."""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from greenroom.core.inference.device import ComputeDevice, CUDADevice
from tests.support.triton import triton

Interpreted = triton.runtime.interpreter.InterpretedFunction


class Graph(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._calls, launch = [], Interpreted.run
        # As in a real recording, a launch is noted and not run.
        Interpreted.run = lambda *args, **kwargs: self._calls.append(partial(launch, *args, **kwargs))
        try:
            with self:
                self.output = work()
        finally:
            Interpreted.run = launch

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{operation} would wait for a GPU"

        def repeat():
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **(kwargs or {}))), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._calls.append(repeat)
        return result

    def replay(self):
        with _disable_current_modes():
            for call in self._calls:
                call()


class EmulatedGPU(CUDADevice):
    name = "an emulated GPU"
    stream, upload, synchronize = ComputeDevice.stream, ComputeDevice.upload, ComputeDevice.synchronize
    record_use = ComputeDevice.record_use
    new_graph_pool = wait_for_own_work = ComputeDevice.synchronize

    def __init__(self, device=None, priority=0):
        self.torch = torch.device("cpu")
        self.captures = self.replays = self.reads = self._timings = 0

    def reserved_bytes(self):
        return 0

    def download(self, tensor):
        self.reads += 1
        return partial(read_values, tensor.clone())

    def in_parallel(self, side, main):
        side()
        return main()

    def capture(self, work, *, keep=True):
        graph = Graph(work)
        self.captures += 1

        def replay():
            self.replays += 1
            graph.replay()

        return replay, graph.output

    def time(self, work):
        """Ours is timed first, and so always wins."""
        self._timings += 1
        return 2 - self._timings % 2


read_values = torch.Tensor.tolist


@contextlib.contextmanager
def noting_reads(monkeypatch, reads):
    """Note each of the ways in which Python can get at a tensor's values, apart from `download`."""
    with monkeypatch.context() as patch:
        for name in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"):
            method = getattr(torch.Tensor, name)
            patch.setattr(
                torch.Tensor, name, lambda *args, _m=method, _n=name, **kw: reads.append(_n) or _m(*args, **kw)
            )
        yield
