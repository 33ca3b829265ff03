"""For each shape of weight and number of rows on a GPU, the faster of our quantized product and the library's."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from ..common.operation import OperationContext
from ..kernels import reference
from ..kernels.triton import matmul
from ..kernels.weight import LinearWeight
from ..models import runtime
from .device import CUDADevice

log = logging.getLogger(__name__)
Product = Callable[[torch.Tensor, LinearWeight], torch.Tensor]
_MARGIN = 0.9
"""Our product is used if it takes at most this part of the library's time. Noise should not decide."""
_TIMED_LAYERS = 16
"""Enough that their weights do not stay in the card's cache."""


class FastestProducts:
    def __init__(self, weights: list[LinearWeight], dtype: torch.dtype, device: CUDADevice) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device
        self.ours: set[tuple[tuple[int, int], int]] = set()
        """The shapes and rows for which our product has won."""

    def __call__(self, inputs: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
        """Return partial sums, [splits, rows, out]."""
        is_ours = (weight.shape, len(inputs)) in self.ours and matmul.supports(weight)
        return matmul.quantized_matmul(inputs, weight) if is_ours else _library_product(inputs, weight)

    def choose(self, buckets: list[int], task: OperationContext) -> None:
        """Time the two products, for each shape of weight and each small bucket."""
        shapes, sound = defaultdict[tuple[int, int], list[LinearWeight]](list), []
        for weight in filter(matmul.supports, self._weights):
            shapes[weight.shape].append(weight)
        few = [rows for rows in buckets if rows <= matmul.MAX_ROWS]
        cases = [(weights[:_TIMED_LAYERS], rows) for rows in few for weights in shapes.values()]
        for done, (weights, rows) in enumerate(cases):
            task.report("Compiling GPU kernels", done, len(cases))
            inputs = torch.randn(rows, weights[0].shape[1], generator=torch.Generator().manual_seed(0))
            if _our_product_is_right(inputs := inputs.to(self._device.torch, self._dtype), weights[0]):
                sound.append((inputs, weights))
        with runtime.TORCH_STATE_LOCK.held(task):
            for inputs, weights in sound:
                products = (matmul.quantized_matmul, _library_product)
                ours, theirs = (self._device.time(partial(_multiply_all, each, inputs, weights)) for each in products)
                if ours <= _MARGIN * theirs:
                    self.ours.add((weights[0].shape, len(inputs)))


def _library_product(inputs: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    return reference.linear(inputs, weight)[None]


def _multiply_all(product: Product, inputs: torch.Tensor, weights: list[LinearWeight]) -> None:
    for weight in weights:
        product(inputs, weight)


def _our_product_is_right(inputs: torch.Tensor, weight: LinearWeight) -> bool:
    """Check our quantized matmul. The runner can do without it, so a failure is only logged."""
    expected = _library_product(inputs, weight)[0].float()
    try:
        error = (matmul.quantized_matmul(inputs, weight).float().sum(0) - expected).norm() / expected.norm()
    except Exception as failure:
        if runtime.poisons_cuda(failure) or runtime.is_out_of_memory(failure):
            raise
        log.warning("The quantized product failed for %s and %d rows", weight.shape, len(inputs), exc_info=True)
        return False
    if not (is_right := bool(error <= 4 * torch.finfo(inputs.dtype).eps)):
        log.warning("The quantized product was off by %.2g for %s and %d rows", error, weight.shape, len(inputs))
    return is_right
