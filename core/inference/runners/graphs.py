"""What the CUDA runners share: a step's inputs as one flat tensor, Triton's products and LoRA, and CUDA graphs.

A graph's rows are single tokens, each with its own context and adapter, so short prompt chunks replay beside replies.
A larger step is launched kernel by kernel, with its prompts in tiles.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.operation import OperationContext
from ...kernels import BLOCK_SIZE, reference
from ...kernels.triton import lora, sampling
from ...kernels.triton.elementwise import Projected
from ...kernels.triton.tiles import Tile, Tiles
from ...kernels.weight import LinearWeight
from ...models import runtime
from ...models.loading import Weights
from .. import cuda_graphs
from ..block_manager import BlockManager
from ..cache_layout import Kind
from ..device import CUDADevice
from ..forward_batch import ForwardBatch
from ..hybrid_blocks import StateBlockManager
from ..kv_cache import SegmentedKVCache, flat_block_tables
from ..llama import HEAD
from ..lora import LoRASlots, add_runs, runs_of
from ..products import FastestProducts
from ..sampler import TokenSampler
from ..scheduler import StepLimits
from .base import ModelRunner, fill_in_flight

_GRAPH_RANK = 256
"""The largest rank that a graph has room for."""
_MAX_REREAD_TOKENS, _MAX_REREAD_RANKS = 1 << 18, 1 << 13
"""In a graph each token of a prompt reads its whole context and adapter. Beyond these sums, tiles are quicker."""
_TILE = len(Tile._fields)


class Paged(NamedTuple):
    """A step's way into one cache."""

    token_blocks: torch.Tensor
    """The address of the block that each token's key and value, or its state, go to."""
    tiles: list[Tiles]


class StepInputs(NamedTuple):
    """Views of one step's flat int64 inputs."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    paged: dict[Kind, Paged]
    blocks: torch.Tensor
    """The addresses in every block table."""

    @classmethod
    def of(
        cls, flat: torch.Tensor, kinds: list[Kind], rows: int, singles: int, chunks: int = 0, chunk_tokens: int = 0
    ) -> "StepInputs":
        """Cut up inputs that have `singles` tiles of one token, then `chunks` of up to `chunk_tokens`."""
        sizes = [rows, rows, *[rows, _TILE * singles, _TILE * chunks] * len(kinds)]
        (input_ids, positions, *parts, blocks), paged = flat.split([*sizes, len(flat) - sum(sizes)]), {}
        for number, kind in enumerate(kinds):
            token_blocks, *tables = parts[3 * number : 3 * number + 3]
            tiles = [Tiles(table.view(-1, _TILE), most) for table, most in zip(tables, (1, chunk_tokens), strict=True)]
            paged[kind] = Paged(token_blocks, [each for each in tiles if len(each.table)])
        return cls(input_ids, positions, paged, blocks)


class Step(NamedTuple):
    inputs: StepInputs
    max_rank: int = _GRAPH_RANK
    recording: bool = False
    batch: ForwardBatch | None = None
    """None where every row is a single token and may be replayed."""


class GraphRunner(ModelRunner):
    device: CUDADevice
    limits = StepLimits(2048, 512)
    max_bucket = 512

    caches: dict[Kind, SegmentedKVCache]
    _head: LinearWeight
    _tile_tokens: int

    def __init__(
        self,
        weights: Weights,
        device: CUDADevice,
        shapes: Mapping[str, tuple[int, int]],
        projections: list[LinearWeight],
    ) -> None:
        """`shapes` are the (out, in) features of each module that an adapter may change, in their order."""
        super().__init__(device)
        self.sampler = TokenSampler(device, sampling.sample)
        self.slots = LoRASlots(shapes, weights.dtype, device)
        self.graphs = cuda_graphs.CUDAGraphRunner(device)
        self.products = FastestProducts(projections, weights.dtype, device)

    @abstractmethod
    def _hidden(self, step: Step) -> torch.Tensor:
        """Return the [rows, hidden] states that the output layer reads."""

    def project(
        self, step: Step, inputs: torch.Tensor, weight: LinearWeight, first_module: int, heights: Sequence[int]
    ) -> Projected:
        """Multiply by the modules that are side by side in `weight`, and by each row's adapter for them."""
        product, extra = partial(self.products, inputs, weight), inputs.new_empty(len(inputs), weight.shape[0])

        def adapt() -> None:
            for tiles in step.inputs.paged[BlockManager].tiles:
                lora.lora(inputs, tiles, self.slots.table, first_module, heights, step.max_rank, extra)

        # The adapters' kernels are small, and hide behind the base's product.
        if step.recording:
            return Projected(self.device.in_parallel(adapt, product), extra)
        adapt()
        return Projected(product(), extra)

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        max_rank = max((max(adapter.ranks) for adapter in set(batch.adapters) if adapter), default=1)
        if bucket := self._bucket(batch, max_rank):
            flat = self.device.upload(self._stage(batch, bucket, 1)[0])
            fill_in_flight(flat[:bucket], previous)
            hidden = self.graphs.replay(bucket, flat)
        else:
            staged, num_tiles = self._stage(batch, batch.num_tokens, self._tile_tokens)
            counts = batch.num_tokens, batch.num_decodes, num_tiles - batch.num_decodes
            inputs = StepInputs.of(self.device.upload(staged), list(self.caches), *counts, self._tile_tokens)
            fill_in_flight(inputs.input_ids, previous)
            hidden = self._hidden(Step(inputs, max_rank, batch=batch))
        hidden = self._sampled_rows(batch, hidden)
        if not batch.sampled:
            return hidden
        logits = reference.linear(hidden, self._head)
        if any(adapter and HEAD in adapter.layers for adapter in set(batch.adapters)):
            add_runs(HEAD, runs_of(sequence.adapter for sequence in batch.sampled), hidden, logits)
        return logits

    def _bucket(self, batch: ForwardBatch, max_rank: int) -> int | None:
        """Return the bucket whose graph is to run the batch, if any is."""
        bucket, prompts = cuda_graphs.bucket_for(batch.num_tokens), batch.positions[batch.num_decodes :]
        # A recurrence cannot take a prompt's tokens side by side.
        if bucket is None or max_rank > _GRAPH_RANK or (prompts and StateBlockManager in self.caches):
            return None
        if sum(prompts) > _MAX_REREAD_TOKENS or len(prompts) * max_rank > _MAX_REREAD_RANKS:
            return None
        most = len(self.caches) * ((3 + _TILE) * bucket + sum(map(len, batch.block_tables)))
        return bucket if self.graphs.fits(bucket, most) else None

    def _stage(self, batch: ForwardBatch, rows: int, tile_tokens: int) -> tuple[NDArray[np.int64], int]:
        """Lay a batch out as `StepInputs` reads it, padded to `rows`. Also returns the number of tiles."""
        bounds, count, positions = np.array(batch.cu_seqlens), batch.num_tokens, np.array(batch.positions)
        owner = np.arange(len(batch.sequences)).repeat(np.diff(bounds))
        tokens = np.zeros((2, rows), np.int64)
        tokens[:, :count] = batch.input_ids, positions
        first = np.flatnonzero((np.arange(count) - bounds[owner]) % tile_tokens == 0)
        tiled, slots = owner[first], np.array(self.slots.assign(batch.adapters))
        sizes = np.minimum(tile_tokens, bounds[tiled + 1] - first)
        parts, lists = [tokens.ravel()], list[NDArray[np.int64]]()
        for kind, cache in self.caches.items():
            blocks, tables = flat_block_tables(list(map(kind.table, batch.sequences)))
            addresses, token_blocks = cache.addresses[blocks], np.zeros(rows, np.int64)
            token_blocks[:count] = addresses[tables[owner] + (positions // BLOCK_SIZE if kind.grows else 0)]
            tiles = np.zeros((len(first) + rows - count, _TILE), np.int64)
            starts = tables[tiled] + sum(map(len, lists))
            tiles[: len(first)].T[:] = first, sizes, positions[first], starts, slots[tiled]
            parts += token_blocks, tiles.ravel()
            lists.append(addresses)
        return np.concatenate([*parts, *lists]), len(first) + rows - count

    def _graph_step(self, flat: torch.Tensor, rows: int, *, recording: bool = True) -> torch.Tensor:
        return self._hidden(Step(StepInputs.of(flat, list(self.caches), rows, rows), recording=recording))

    def warm_up(self, task: OperationContext) -> bool:
        """Choose the faster product for each shape, and record every bucket."""
        # The largest first, so that the others fit in its memory.
        buckets = [bucket for bucket in reversed(cuda_graphs.BUCKETS) if bucket <= self.max_bucket]
        self.products.choose(buckets, task)
        for done, bucket in enumerate(buckets):
            task.report("Compiling GPU kernels", done, len(buckets))
            # Nothing may be compiled or set up inside a recording.
            hidden = self._graph_step(self.graphs.inputs, bucket, recording=False)
        # A bias or a grammar makes the logits float32, and compiling for that later would hold up every reply.
        self.sampler.sample(hidden.new_zeros(1, self._head.shape[0], dtype=torch.float32), [None])
        with runtime.TORCH_STATE_LOCK.held(task):
            # A recording cannot take memory back from torch's cache.
            runtime.empty_cuda_cache()
            for done, bucket in enumerate(buckets):
                task.check()
                task.report("Recording CUDA graphs", done, len(buckets))
                self.graphs.capture(self._graph_step, bucket)
        self.reserved_bytes = self.device.reserved_bytes() + self.graphs.inputs.nbytes + self.slots.table.nbytes
        return True
