"""A mixture's stacked experts as the kernels take them, and their product in plain torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit

SCALE_BLOCK = 64
_WEIGHTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}
"""How many are dequantized in one call. A processor wants them in its cache, and a GPU wants few calls."""


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    data: torch.Tensor
    """[experts, out, in] floats, or [experts, out, in / 2] bytes of NF4 codes."""
    scales: torch.Tensor | None = None
    """For NF4: float32 [experts, out, in / 64]."""

    @classmethod
    def quantized(cls, matrices: torch.Tensor) -> "ExpertWeights":
        """Quantize [experts, out, in] floats, an expert at a time."""
        count, height, width = matrices.shape
        codes = matrices.new_empty(count, height, width // 2, dtype=torch.uint8)
        scales = matrices.new_empty(count, height, width // SCALE_BLOCK, dtype=torch.float32)
        for number, matrix in enumerate(matrices):
            packed, state = quantize_4bit(matrix.contiguous(), blocksize=SCALE_BLOCK, quant_type="nf4")
            codes[number], scales[number] = packed.view(height, -1), state.absmax.view(height, -1)
        return cls(codes, scales)

    @property
    def shape(self) -> tuple[int, int, int]:
        count, height, width = self.data.shape
        return count, height, width if self.scales is None else 2 * width

    def dense(self, chosen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return these experts as [chosen, out, in] floats."""
        data = self.data.index_select(0, chosen)
        if self.scales is None:
            return data.to(dtype)
        shape = torch.Size((len(chosen), *self.shape[1:]))
        scales = self.scales.index_select(0, chosen).flatten()
        state = QuantState(scales, shape, blocksize=SCALE_BLOCK, quant_type="nf4", dtype=dtype)
        values: torch.Tensor = dequantize_4bit(data.view(-1, 1), state)
        return values


def _matrices(weights: ExpertWeights, chosen: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    _, height, width = weights.shape
    for some in chosen.split(max(1, _WEIGHTS_AT_ONCE[chosen.device.type] // (height * width))):
        yield from weights.dense(some, dtype)


class _GroupedLinear(torch.autograd.Function):
    """Dequantizes again for the backward pass, as keeping the floats would undo the saving."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weights: ExpertWeights, bounds: torch.Tensor) -> torch.Tensor:
        counts = bounds.diff()
        chosen = counts.nonzero().flatten()
        context.weights, context.chosen, context.counts = weights, chosen, counts[chosen].tolist()
        groups = zip(inputs.split(context.counts), _matrices(weights, chosen, inputs.dtype), strict=True)
        return torch.cat([rows @ matrix.T for rows, matrix in groups])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        matrices = _matrices(context.weights, context.chosen, gradient.dtype)
        groups = zip(gradient.split(context.counts), matrices, strict=True)
        return torch.cat([rows @ matrix for rows, matrix in groups]), None, None


def grouped_linear(inputs: torch.Tensor, weights: ExpertWeights, bounds: torch.Tensor) -> torch.Tensor:
    """Multiply [rows, in] by frozen experts. Expert i has the rows from `bounds[i]` up to `bounds[i + 1]`.

    This reads `bounds` back from the device, so it cannot be in a graph.
    """
    output: torch.Tensor = _GroupedLinear.apply(inputs, weights, bounds)  # type: ignore[no-untyped-call]
    return output
