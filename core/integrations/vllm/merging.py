"""Merges an adapter into its base, a tensor at a time. The base's own tensors are shared, and only ever read."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.nn import Int8Params, Params4bit
from transformers.core_model_loading import revert_weight_conversion

from ...common.errors import InvalidInputError
from ...models import experts, layers
from ...models.adapters import Adapter
from ...models.loading import Weights
from ...models.sharing import share_weights


class Merger:
    """Yields merged weights. A quantized layer keeps its rounding, so that vLLM and the trainer hold one policy."""

    def __init__(self, weights: Weights) -> None:
        self._model, self._dtype = share_weights(weights.model), weights.dtype
        self._parameters = dict(self._model.named_parameters())
        self._experts = layers.fused_experts(self._model)
        # The usual layout of the model's checkpoints, not the way back to this one's FP8 or MXFP4.
        self._model._weight_conversions = None

    @cached_property
    def metadata(self) -> list[tuple[str, str, list[int]]]:
        """Each tensor's name, type and shape, which the server is told beforehand."""
        kind = str(self._dtype).removeprefix("torch.")
        return [(name, kind, list(tensor.shape)) for name, tensor in self.tensors(Adapter(0))]

    def require_mergeable(self, adapter: Adapter) -> None:
        if adapter.tree is not None or any(f"{layer}.weight" not in self._parameters for layer in adapter.layers):
            raise InvalidInputError(
                "Only a plain LoRA on layers with weights of their own can be merged for vLLM, and this adapter is "
                "not one. Set sync_method to memory, or start from the base."
            )

    def tensors(self, adapter: Adapter) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._parameters.items():
            path, _, kind = name.rpartition(".")
            if path in self._experts:
                continue
            layer = self._model.get_submodule(path)
            weight = _dequantized(parameter, layer)
            if kind == "weight" and (pair := adapter.layers.get(path)):
                change = pair[0].float() @ pair[1].float()
                # GPT-2's layers keep their weights as [in, out].
                weight = (change if type(layer).__name__ == "Conv1D" else change.T).add_(weight)
            yield name, weight.to(self._dtype).contiguous()
        for path, stacked in self._experts.items():
            experts.dequantize(floats := share_weights(stacked), self._dtype)
            named = {name: weight.data for name, weight in floats.named_parameters(path)}
            # vLLM reads experts as checkpoints store them, which for most mixtures is one by one.
            for name, weight in revert_weight_conversion(self._model, named).items():
                yield name, weight.to(self._dtype).contiguous()


def _dequantized(parameter: Any, layer: Any) -> torch.Tensor:
    weight: torch.Tensor = parameter.data
    if isinstance(parameter, Params4bit):
        weight = functional.dequantize_4bit(weight, parameter.quant_state)
    elif isinstance(parameter, Int8Params):
        weight = functional.int8_vectorwise_dequant(weight, layer.state.SCB if parameter.SCB is None else parameter.SCB)
    return weight
