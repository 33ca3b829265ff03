"""A projection with its LoRA matrices, forwards and backwards. A dequantized weight lives for one product."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer

from ....inference.llama import Projection
from ....kernels import reference
from ....kernels.weight import LinearWeight
from ....models.adapters import why_not_stackable
from ...trainers.lora import OWN


def why_not_adapter(model: Any) -> str | None:
    names = [name.replace(f".{OWN}.", ".") for name, weight in model.named_parameters() if weight.requires_grad]
    reason = why_not_stackable(model.peft_config[OWN].to_dict(), names)
    return reason and f"its adapter is not plain LoRA ({reason})"


class _LayerSlice(NamedTuple):
    """One layer's share of a projection."""

    columns: slice
    """Its columns in the projection's output."""
    ranks: slice
    """Its columns in `xa`."""
    scale: float
    b: torch.Tensor
    grad_b: torch.Tensor


class AdaptedProjection:
    """A fused projection with LoRA. The A matrices of its layers are one matrix, as their base weights are."""

    def __init__(self, weight: LinearWeight, a: torch.Tensor, grad_a: torch.Tensor, parts: list[_LayerSlice]):
        self._weight, self._a, self._grad_a, self._parts = weight, a, grad_a, parts

    def xa(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the [tokens, ranks] product of the inputs and A, which the backward pass needs."""
        return inputs @ self._a.T if self._parts else inputs.new_empty(len(inputs), 0)

    def forward(self, inputs: torch.Tensor, xa: torch.Tensor) -> torch.Tensor:
        output = torch.nn.functional.linear(inputs, reference.dense(self._weight, inputs.dtype), self._weight.bias)
        for part in self._parts:
            output[:, part.columns].addmm_(xa[:, part.ranks], part.b.T, alpha=part.scale)
        return output

    def backward_b(self, gradient: torch.Tensor, xa: torch.Tensor) -> torch.Tensor:
        """Write the gradients of the B matrices, and return that of `xa`."""
        grad_xa = torch.empty_like(xa)
        for part in self._parts:
            own = gradient[:, part.columns]
            part.grad_b.addmm_(own.T, xa[:, part.ranks], beta=0, alpha=part.scale)
            grad_xa[:, part.ranks].addmm_(own, part.b, beta=0, alpha=part.scale)
        return grad_xa

    def backward_inputs(self, gradient: torch.Tensor, grad_xa: torch.Tensor) -> torch.Tensor:
        grad_inputs = gradient @ reference.dense(self._weight, gradient.dtype)
        return grad_inputs.addmm_(grad_xa, self._a) if self._parts else grad_inputs

    def backward_a(self, grad_xa: torch.Tensor, inputs: torch.Tensor) -> None:
        """Write the gradient of the A matrices."""
        if self._parts:
            torch.mm(grad_xa.T, inputs, out=self._grad_a)


class LoRAWeights:
    """One of a PEFT model's adapters in the base's precision, at addresses that never change.

    PEFT's float32 matrices stay the masters, which the optimizer changes and a checkpoint saves.
    """

    def __init__(
        self, base_model: Any, name: str | None, projections: Iterable[Projection], dtype: torch.dtype
    ) -> None:
        """Copy the adapter called `name`. With no name it is the bare base."""
        adapted = {projection: self._adapted_layers(base_model, name, projection) for projection in projections}
        self._masters: list[torch.Tensor] = [
            getattr(layer, side)[name].weight
            for layers in adapted.values()
            for side in ("lora_A", "lora_B")
            for _, layer in layers
        ]
        count = sum(master.numel() for master in self._masters)
        self._values = torch.empty(count, dtype=dtype, device=base_model.device)
        self._copies = self._like_masters(self._values)
        self._gradient = torch.empty_like(self._values) if name == OWN else self._values
        self._total = torch.empty_like(self._values, dtype=torch.float32) if name == OWN else self._values
        self._totals, self._taken = self._like_masters(self._total), 0
        self.projections = {each: self._projection(each, name, layers) for each, layers in adapted.items()}

    @staticmethod
    def _adapted_layers(base_model: Any, name: str | None, projection: Projection) -> list[tuple[slice, Any]]:
        columns = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(projection.heights)]))
        layers = zip(columns, map(base_model.get_submodule, projection.names), strict=True)
        return [(place, layer) for place, layer in layers if isinstance(layer, LoraLayer) and name in layer.r]

    def _like_masters(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([master.numel() for master in self._masters]) if self._masters else ()
        return [part.view(master.shape) for part, master in zip(parts, self._masters, strict=True)]

    def _take(self, height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the next matrix in the order of the masters, and its gradient."""
        place = slice(self._taken, self._taken + height * width)
        self._taken = place.stop
        return self._values[place].view(height, width), self._gradient[place].view(height, width)

    def _projection(
        self, projection: Projection, name: str | None, layers: list[tuple[slice, Any]]
    ) -> AdaptedProjection:
        ranks = [0, *itertools.accumulate(layer.r[name] for _, layer in layers)]
        a = self._take(ranks[-1], projection.width)
        parts = [
            _LayerSlice(columns, slice(first, last), layer.scaling[name], *self._take(layer.out_features, last - first))
            for (columns, layer), (first, last) in zip(layers, itertools.pairwise(ranks), strict=True)
        ]
        return AdaptedProjection(projection.fused_weight, *a, parts)

    def refresh(self) -> None:
        """Copy the masters' present values."""
        if self._masters:
            torch._foreach_copy_(self._copies, self._masters)

    def accumulate(self) -> None:
        """Add the last backward pass's gradient to the masters', in float32."""
        if self._masters[0].grad is not None:
            self._total.add_(self._gradient)
            return
        self._total.copy_(self._gradient)
        for master, total in zip(self._masters, self._totals, strict=True):
            master.grad = total
