"""The CUDA runner: `LlamaModel` on Triton kernels, replayed from CUDA graphs.

A graph's rows are single tokens, each with its own context and adapter, so short prompt chunks replay beside replies.
A larger step is launched kernel by kernel, with its prompts in tiles.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.operation import OperationContext
from ...kernels import BLOCK_SIZE, reference
from ...kernels.triton import attention, elementwise, lora, matmul, sampling
from ...kernels.triton.elementwise import Projected
from ...kernels.triton.tiles import Tile, Tiles
from ...kernels.weight import LinearWeight
from ...models import runtime
from ...models.loading import Weights
from ..cuda_graphs import BUCKETS, CUDAGraphRunner, bucket_for
from ..device import CUDADevice
from ..forward_batch import ForwardBatch
from ..kv_cache import SegmentedKVCache, flat_block_tables
from ..llama import HEAD, LlamaModel, Projection, Rotation
from ..lora import LoRASlots, add_runs, runs_of
from ..sampler import TokenSampler
from ..scheduler import StepLimits
from .base import ModelRunner, fill_in_flight

log = logging.getLogger(__name__)
_GRAPH_RANK = 256
"""The largest rank that a graph has room for."""
_MAX_REREAD_TOKENS, _MAX_REREAD_RANKS = 1 << 18, 1 << 13
"""In a graph each token of a prompt reads its whole context and adapter. Beyond these sums, tiles are quicker."""
_MARGIN = 0.9
"""Our product is used if it takes at most this part of the library's time. Noise should not decide."""
_TIMED_LAYERS = 16
"""Enough that their weights do not stay in the card's cache."""
_TILE = len(Tile._fields)


class StepInputs(NamedTuple):
    """Views of one step's flat int64 inputs."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    token_blocks: torch.Tensor
    """The address of the block that each token's key and value go to."""
    tiles: list[Tiles]
    blocks: torch.Tensor

    @classmethod
    def of(cls, flat: torch.Tensor, rows: int, singles: int, chunks: int = 0, chunk_tokens: int = 0) -> "StepInputs":
        """Cut up inputs that have `singles` tiles of one token, then `chunks` of up to `chunk_tokens`."""
        sizes = [rows, rows, rows, _TILE * singles, _TILE * chunks]
        input_ids, positions, token_blocks, *tables, blocks = flat.split([*sizes, len(flat) - sum(sizes)])
        tiles = [Tiles(table.view(-1, _TILE), most) for table, most in zip(tables, (1, chunk_tokens), strict=True)]
        return cls(input_ids, positions, token_blocks, [each for each in tiles if len(each.table)], blocks)


def _library_product(inputs: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    return reference.linear(inputs, weight)[None]


Product = Callable[[torch.Tensor, LinearWeight], torch.Tensor]


class TritonOps:
    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    swiglu = staticmethod(elementwise.swiglu)

    def __init__(self, runner: "CUDARunner", inputs: StepInputs, max_rank: int, *, recording: bool) -> None:
        self._runner, self._inputs, self._max_rank, self._recording = runner, inputs, max_rank, recording

    def project(self, inputs: torch.Tensor, projection: Projection) -> Projected:
        runner, weight = self._runner, projection.fused_weight
        product = partial(runner.products.get((weight.shape, len(inputs)), _library_product), inputs, weight)
        extra = inputs.new_empty(len(inputs), weight.shape[0])

        def adapt() -> None:
            for tiles in self._inputs.tiles:
                lora.lora(
                    inputs,
                    tiles,
                    runner.slots.table,
                    projection.first_module,
                    projection.heights,
                    self._max_rank,
                    extra,
                )

        # The adapters' kernels are small, and hide behind the base's product.
        if self._recording:
            return Projected(runner.device.in_parallel(adapt, product), extra)
        adapt()
        return Projected(product(), extra)

    def attend(self, qkv: Projected, rotation: Rotation, number: int) -> torch.Tensor:
        model, inputs = self._runner.model, self._inputs
        gains, places = model.layers[number].head_gains, (inputs.positions, inputs.token_blocks)
        query = elementwise.rope_and_cache(qkv, rotation, gains, model.epsilon, model.key_heads, *places, number)
        output = torch.empty_like(query)
        for tiles in inputs.tiles:
            attention.paged_attention(query, tiles, inputs.blocks, model.key_heads, number, model.scale, output)
        return output


class CUDARunner(ModelRunner):
    cache: SegmentedKVCache
    device: CUDADevice
    limits = StepLimits(2048, 512)

    def __init__(self, weights: Weights, device: CUDADevice) -> None:
        super().__init__(device)
        self.model = model = LlamaModel(weights.model)
        self.sampler, self._dtype = TokenSampler(device, sampling.sample), weights.dtype
        numbers = len(model.layers) * 2 * BLOCK_SIZE * model.key_heads * model.head_size
        self.cache = SegmentedKVCache(numbers, weights.dtype, device.torch)
        self.slots = LoRASlots(model.shapes, weights.dtype, device)
        self.graphs = CUDAGraphRunner(device)
        self.products: dict[tuple[tuple[int, int], int], Product] = {}
        """Where our product beats the library's, by the weight's shape and the rows."""
        self._tile_tokens = attention.prefill_tile_tokens(model.heads, model.key_heads)

    # A step

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        max_rank = max((max(adapter.ranks) for adapter in set(batch.adapters) if adapter), default=1)
        if bucket := self._bucket(batch, max_rank):
            flat = self.device.upload(self._stage(batch, bucket, 1)[0])
            fill_in_flight(flat[:bucket], previous)
            hidden = self.graphs.replay(bucket, flat)
        else:
            staged, num_tiles = self._stage(batch, batch.num_tokens, self._tile_tokens)
            counts = batch.num_tokens, batch.num_decodes, num_tiles - batch.num_decodes
            inputs = StepInputs.of(self.device.upload(staged), *counts, self._tile_tokens)
            fill_in_flight(inputs.input_ids, previous)
            ops = TritonOps(self, inputs, max_rank, recording=False)
            hidden = self.model.forward(inputs.input_ids, inputs.positions, ops)
        hidden = self._sampled_rows(batch, hidden)
        if not batch.sampled:
            return hidden
        logits = reference.linear(hidden, self.model.head.fused_weight)
        if any(adapter and HEAD in adapter.layers for adapter in set(batch.adapters)):
            add_runs(HEAD, runs_of(sequence.adapter for sequence in batch.sampled), hidden, logits)
        return logits

    def _bucket(self, batch: ForwardBatch, max_rank: int) -> int | None:
        """Return the bucket whose graph is to run the batch, if any is."""
        bucket = bucket_for(batch.num_tokens)
        if bucket is None or max_rank > _GRAPH_RANK:
            return None
        prompts = batch.positions[batch.num_decodes :]
        if sum(prompts) > _MAX_REREAD_TOKENS or len(prompts) * max_rank > _MAX_REREAD_RANKS:
            return None
        return bucket if self.graphs.fits(bucket, (3 + _TILE) * bucket + sum(map(len, batch.block_tables))) else None

    def _stage(self, batch: ForwardBatch, rows: int, tile_tokens: int) -> tuple[NDArray[np.int64], int]:
        """Lay a batch out as `StepInputs` reads it, padded to `rows`. Also returns the number of tiles."""
        (blocks, tables), bounds, count = flat_block_tables(batch), np.array(batch.cu_seqlens), batch.num_tokens
        addresses, positions = self.cache.addresses[blocks], np.array(batch.positions)
        owner = np.arange(len(tables)).repeat(np.diff(bounds))
        tokens = np.zeros((3, rows), np.int64)
        tokens[:, :count] = batch.input_ids, positions, addresses[tables[owner] + positions // BLOCK_SIZE]
        first = np.flatnonzero((np.arange(count) - bounds[owner]) % tile_tokens == 0)
        owner, slots = owner[first], np.array(self.slots.assign(batch.adapters))
        tiles = np.zeros((len(first) + rows - count, _TILE), np.int64)
        sizes = np.minimum(tile_tokens, bounds[owner + 1] - first)
        tiles[: len(first)].T[:] = first, sizes, positions[first], tables[owner], slots[owner]
        return np.concatenate([tokens.ravel(), tiles.ravel(), addresses]), len(tiles)

    def _graph_step(self, flat: torch.Tensor, rows: int, *, recording: bool = True) -> torch.Tensor:
        inputs = StepInputs.of(flat, rows, rows)
        ops = TritonOps(self, inputs, _GRAPH_RANK, recording=recording)
        return self.model.forward(inputs.input_ids, inputs.positions, ops)

    # At load

    def warm_up(self, task: OperationContext) -> bool:
        """Choose the faster product for each shape, and record every bucket."""
        self._choose_products(task)
        # The largest first, so that the others fit in its memory.
        for done, bucket in enumerate(reversed(BUCKETS)):
            task.report("Compiling GPU kernels", done, len(BUCKETS))
            # Nothing may be compiled or set up inside a recording.
            hidden = self._graph_step(self.graphs.inputs, bucket, recording=False)
        # A bias or a grammar makes the logits float32, and compiling for that later would hold up every reply.
        self.sampler.sample(hidden.new_zeros(1, self.model.head.heights[0], dtype=torch.float32), [None])
        with runtime.TORCH_STATE_LOCK.held(task):
            # A recording cannot take memory back from torch's cache.
            runtime.empty_cuda_cache()
            for done, bucket in enumerate(reversed(BUCKETS)):
                task.check()
                task.report("Recording CUDA graphs", done, len(BUCKETS))
                self.graphs.capture(self._graph_step, bucket)
        self.reserved_bytes = self.device.reserved_bytes() + self.graphs.inputs.nbytes + self.slots.table.nbytes
        return True

    def _choose_products(self, task: OperationContext) -> None:
        """Time our product against the library's, for each shape of weight and each small bucket."""
        kinds = zip(*(layer.projections for layer in self.model.layers[:_TIMED_LAYERS]), strict=True)
        shapes = [[projection.fused_weight for projection in kind] for kind in kinds]
        shapes = [weights for weights in shapes if all(map(matmul.supports, weights))]
        cases, sound = [(weights, rows) for rows in BUCKETS if rows <= matmul.MAX_ROWS for weights in shapes], []
        for done, (weights, rows) in enumerate(cases):
            task.report("Compiling GPU kernels", done, len(cases))
            inputs = torch.randn(rows, weights[0].shape[1], generator=torch.Generator().manual_seed(0))
            if _our_product_is_right(inputs := inputs.to(self.device.torch, self._dtype), weights[0]):
                sound.append((inputs, weights))
        with runtime.TORCH_STATE_LOCK.held(task):
            for inputs, weights in sound:
                products = (matmul.quantized_matmul, _library_product)
                ours, theirs = (self.device.time(partial(_multiply_all, each, inputs, weights)) for each in products)
                if ours <= _MARGIN * theirs:
                    self.products[weights[0].shape, len(inputs)] = matmul.quantized_matmul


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
