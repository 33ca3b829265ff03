"""CUDA graphs of short micro-batches, whose time would otherwise go on launching kernels."""

import logging
from collections.abc import Callable, Hashable

import torch

from ....inference.device import CUDADevice
from ....models import runtime
from .batch import BatchSizes, PackedBatch
from .model import LlamaPass

log = logging.getLogger(__name__)


class RecordedPass:
    """A forward graph, and a backward one that must be replayed before any other graph is."""

    def __init__(
        self, device: CUDADevice, make: Callable[[PackedBatch], LlamaPass], sizes: BatchSizes, trains: bool
    ) -> None:
        self.sizes = sizes
        self.seconds = 0.0
        """The longest that a replay has held up a chat."""
        self._inputs = inputs = torch.zeros(sum(sizes.fields), dtype=torch.int64, device=device.torch)
        self._gradient = gradient = torch.zeros(sizes.predictions, dtype=torch.float32, device=device.torch)
        begun: list[LlamaPass] = []

        def forward() -> torch.Tensor:
            begun.append(make(PackedBatch(inputs, sizes)))
            return begun[0].forward(for_backward=trains)

        with device.stream():
            self._forward, self._log_probs = device.capture(forward)
            if trains:
                self._backward, _ = device.capture(lambda: begun[0].backward(gradient))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        self._inputs.copy_(inputs)
        self._forward()
        return self._log_probs.clone()

    def backward(self, grad_log_probs: torch.Tensor) -> None:
        self._gradient.copy_(grad_log_probs)
        self._backward()


class PassGraphs:
    """One graph for each kind of pass and each bucket of tokens, all in the memory of the largest."""

    def __init__(self, device: CUDADevice) -> None:
        self._device = device
        self._recorded: dict[tuple[Hashable, bool, int], RecordedPass] = {}
        self.has_failed = False
        self.bytes = 0

    def clear(self) -> None:
        if self._recorded:
            # No replay may be under way when its memory goes.
            self._device.wait_for_own_work()
            self._recorded, self.bytes = {}, 0
        self._device.new_graph_pool()

    def find(self, adapter: Hashable, trains: bool, needed: BatchSizes) -> tuple[RecordedPass | None, BatchSizes]:
        """Return the graph that holds a batch, if any does, and the sizes to pad it to."""
        sizes = needed.bucket()
        if not (recorded := self._recorded.get((adapter, trains, sizes.tokens))):
            return None, sizes
        return (recorded, recorded.sizes) if recorded.sizes.holds(needed) else (None, sizes.union(recorded.sizes))

    def record(
        self, adapter: Hashable, trains: bool, sizes: BatchSizes, make: Callable[[PackedBatch], LlamaPass]
    ) -> None:
        """Record a pass that has just run at these sizes, so that nothing is left to compile."""
        largest = max((tokens for _, is_trained, tokens in self._recorded if is_trained), default=0)
        if trains and sizes.tokens > largest > 0:
            # Its tensors would not fit in the smaller graphs' blocks, and the pool would hold both.
            self.clear()
        # A recording cannot take memory back from torch's cache.
        self._device.wait_for_own_work()
        runtime.empty_cuda_cache()
        try:
            self._recorded[adapter, trains, sizes.tokens] = RecordedPass(self._device, make, sizes, trains)
            self.bytes = self._device.reserved_bytes()
        except RuntimeError as error:
            if runtime.poisons_cuda(error):
                raise
            log.warning("A training step could not be recorded, so its kernels are launched one by one", exc_info=True)
            self.has_failed = True
            self.clear()
