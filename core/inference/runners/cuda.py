"""The CUDA runner for a Llama or a dense Qwen: `LlamaModel` on Triton kernels, replayed from CUDA graphs."""

import torch

from ...kernels import BLOCK_SIZE
from ...kernels.triton import attention, elementwise
from ...kernels.triton.elementwise import Projected
from ...models.loading import Weights
from ..block_manager import BlockManager
from ..device import CUDADevice
from ..kv_cache import SegmentedKVCache
from ..llama import LlamaModel, Projection, Rotation
from .graphs import GraphRunner, Step


class TritonOps:
    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    swiglu = staticmethod(elementwise.swiglu)

    def __init__(self, runner: "CUDARunner", step: Step) -> None:
        self._runner, self._step = runner, step

    def project(self, inputs: torch.Tensor, projection: Projection) -> Projected:
        modules = projection.first_module, projection.heights
        return self._runner.project(self._step, inputs, projection.fused_weight, *modules)

    def attend(self, qkv: Projected, rotation: Rotation, number: int) -> torch.Tensor:
        model, inputs = self._runner.model, self._step.inputs
        gains, paged = model.layers[number].head_gains, inputs.paged[BlockManager]
        places = inputs.positions, paged.token_blocks
        query = elementwise.rope_and_cache(qkv, rotation, gains, model.epsilon, model.key_heads, *places, number)
        output, offset = torch.empty_like(query), number * self._runner.layer_numbers
        for tiles in paged.tiles:
            attention.paged_attention(query, tiles, inputs.blocks, model.key_heads, offset, model.scale, output)
        return output


class CUDARunner(GraphRunner):
    cache: SegmentedKVCache

    def __init__(self, weights: Weights, device: CUDADevice) -> None:
        self.model = model = LlamaModel(weights.model)
        projections = [each.fused_weight for layer in model.layers for each in layer.projections]
        super().__init__(weights, device, model.shapes, projections)
        self.layer_numbers = 2 * BLOCK_SIZE * model.key_heads * model.head_size
        self.cache = SegmentedKVCache(len(model.layers) * self.layer_numbers, weights.dtype, device.torch)
        self.caches, self._head = {BlockManager: self.cache}, model.head.fused_weight
        self._tile_tokens = attention.prefill_tile_tokens(model.heads // model.key_heads, model.head_size)

    def _hidden(self, step: Step) -> torch.Tensor:
        return self.model.forward(step.inputs.input_ids, step.inputs.positions, TritonOps(self, step))
