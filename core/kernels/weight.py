"""A linear layer's weights as the kernels take them."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class LinearWeight:
    """Views of a loaded model's own tensors, in bitsandbytes' layout if they are quantized."""

    data: torch.Tensor
    """[out, in] floats or int8, or 4-bit codes packed two to a byte."""
    bias: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    """For int8: the largest magnitude in each row, which 127 stands for."""
    quant_state: Any = None
    """For 4 bits: bitsandbytes' scales and code book."""

    @property
    def shape(self) -> tuple[int, int]:
        """Return the numbers of output and input features."""
        height, width = self.quant_state.shape if self.quant_state else self.data.shape
        return height, width
