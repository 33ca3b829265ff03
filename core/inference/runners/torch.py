"""The torch runner: `LlamaModel` on the kernels' reference operations. It needs no compiler and runs on any device."""

from collections.abc import Iterable

import torch

from ...kernels import reference
from ...models.adapters import Adapter
from ...models.loading import Weights
from ...models.sharing import share_weights
from ..attention import PagedAttention
from ..device import ComputeDevice
from ..forward_batch import ForwardBatch
from ..kv_cache import DenseKVCache
from ..llama import LlamaModel, Projection, Rotation
from ..lora import LoRAManager
from ..scheduler import StepLimits
from .base import ModelRunner


def torch_limits(device: ComputeDevice) -> StepLimits:
    return StepLimits(2048, 512) if device.is_asynchronous else StepLimits(512, 256, 32)


class TorchOps:
    add_rms_norm = staticmethod(reference.add_rms_norm)
    swiglu = staticmethod(reference.swiglu)

    def __init__(self, model: LlamaModel, lora: LoRAManager, attention: PagedAttention) -> None:
        self._model, self._lora, self._attention = model, lora, attention

    def project(self, inputs: torch.Tensor, projection: Projection) -> torch.Tensor:
        output = projection(inputs)
        for name, part in zip(projection.names, output.split(projection.heights, dim=-1), strict=True):
            self._lora.add(name, inputs, part)
        return output

    def attend(self, qkv: torch.Tensor, rotation: Rotation, number: int) -> torch.Tensor:
        model = self._model
        heads, sizes = qkv.unflatten(1, (-1, model.head_size)), [model.heads, model.key_heads]
        both, value = heads.split([sum(sizes), model.key_heads], dim=1)
        if gains := model.layers[number].head_gains:
            parts = zip(both.split(sizes, dim=1), gains, strict=True)
            query, key = (reference.rope(part, *rotation, gain, model.epsilon) for part, gain in parts)
        else:
            query, key = reference.rope(both, *rotation, None, model.epsilon).split(sizes, dim=1)
        return self._attention.attend(number, query, key, value, model.scale)


class TorchRunner(ModelRunner):
    cache: DenseKVCache

    def __init__(self, weights: Weights, device: ComputeDevice) -> None:
        super().__init__(device)
        self.cache, self.limits = DenseKVCache(device), torch_limits(device)
        self.tree = share_weights(weights.model, for_serving=True)
        self._model = LlamaModel(self.tree)
        self._lora = LoRAManager(device.torch)

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        self._lora.select(batch)
        ops = TorchOps(self._model, self._lora, PagedAttention(batch, batch.block_tables, self.cache, self.device))
        input_ids, positions = self._tokens(batch, previous)
        hidden = self._sampled_rows(batch, self._model.forward(input_ids, positions, ops))
        return ops.project(hidden, self._model.head) if batch.sampled else hidden

    def overhead(self, adapters: Iterable[Adapter | None]) -> int:
        return self._lora.overhead(adapters)

    def clear(self) -> None:
        self._lora.clear()
