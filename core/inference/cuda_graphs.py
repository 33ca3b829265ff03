"""One CUDA graph for each bucket of batch sizes, recorded at load. All that varies between steps is in its inputs."""

import bisect
from collections.abc import Callable

import torch

from .device import CUDADevice

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512)
_MAX_INPUTS = 1 << 20
"""Most are addresses of blocks, so this is 16 million tokens of context in a step."""
Step = Callable[[torch.Tensor, int], torch.Tensor]
"""From flat int64 inputs and a number of rows to the hidden states. Zeros are padding, and touch no cache."""


def bucket_for(rows: int) -> int | None:
    """Return the smallest bucket that holds this many rows."""
    return BUCKETS[bisect.bisect_left(BUCKETS, rows)] if rows <= BUCKETS[-1] else None


class CUDAGraphRunner:
    def __init__(self, device: CUDADevice) -> None:
        self._device = device
        self.inputs = torch.zeros(_MAX_INPUTS, dtype=torch.int64, device=device.torch)
        self._graphs: dict[int, tuple[Callable[[], None], torch.Tensor]] = {}

    def capture(self, step: Step, bucket: int) -> None:
        self._graphs[bucket] = self._device.capture(lambda: step(self.inputs, bucket))

    def fits(self, bucket: int, num_inputs: int) -> bool:
        return bucket in self._graphs and num_inputs <= _MAX_INPUTS

    def replay(self, bucket: int, inputs: torch.Tensor) -> torch.Tensor:
        """Run a step. Its output is good until the next."""
        replay, output = self._graphs[bucket]
        self.inputs[: len(inputs)] = inputs
        replay()
        return output
