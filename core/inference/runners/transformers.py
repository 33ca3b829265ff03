"""Runners on transformers' own layers: batched over our attention, or one sequence at a time on the model's cache."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...kernels import BLOCK_SIZE
from ...models import architectures
from ...models.adapters import Adapter
from ...models.loading import Weights
from ...models.sharing import share_weights
from .. import mixers
from ..attention import PagedAttention
from ..cache_layout import CacheLayout
from ..device import ComputeDevice
from ..forward_batch import ForwardBatch
from ..hybrid_blocks import StateBlockManager
from ..kv_cache import DenseKVCache
from ..kv_pool import CacheGroup
from ..lora import LoRAManager
from ..mixers import DeltaInputs, DeltaState, Heads, delta_rule, empty_state
from ..scheduler import StepLimits
from ..sequence import Sequence
from .base import ModelRunner
from .torch import torch_limits


class TorchMixer:
    """One step's attention and recurrence on the caches, in torch's operations."""

    def __init__(self, batch: ForwardBatch, runner: "BatchedHFRunner") -> None:
        self._batch, self._runner, self._layout = batch, runner, runner.layout
        self._attention = {
            kind: PagedAttention(batch, [kind.table(each) for each in batch.sequences], cache, runner.device)
            for kind, cache in runner.caches.items()
            if kind is not StateBlockManager
        }
        if StateBlockManager in runner.caches:
            firsts = [batch.positions[start] for start in batch.cu_seqlens[:-1]]
            self._states, starts = runner.device.upload(np.array([[s.state_table[0] for s in batch.sequences], firsts]))
            self._is_new = starts == 0

    def attend(self, layer: Any, heads: Heads) -> torch.Tensor:
        place = self._layout.attention[layer]
        query, key, value, scale, window, sinks, _ = heads
        attention = self._attention[place.kind]
        return attention.attend(place.owner, query, key, value, scale, window, sinks, writes=place.owner is layer)

    def recur(self, layer: Any, inputs: DeltaInputs) -> torch.Tensor:
        batch, device, outputs = self._batch, inputs.mixed.device, []
        stored = self._runner.caches[StateBlockManager].of(layer, *empty_state(layer, 0, device))
        # Replies go in one call, and each prompt chunk in its own.
        groups = [range(batch.num_decodes), *(range(n, n + 1) for n in range(batch.num_decodes, len(batch.sequences)))]
        for group in filter(None, groups):
            blocks, is_new = (each[group.start : group.stop].to(device) for each in (self._states, self._is_new))
            state = (
                each.index_select(0, blocks).masked_fill_(is_new.view(-1, *[1] * (each.dim() - 1)), 0)
                for each in stored
            )
            rows = slice(batch.cu_seqlens[group.start], batch.cu_seqlens[group.stop])
            own = DeltaInputs(*(each[rows].unflatten(0, (len(group), -1)) for each in inputs))
            output, after = delta_rule(layer, own, DeltaState(*state))
            outputs.append(output.flatten(0, 1))
            for each, new in zip(stored, after, strict=True):
                each.index_copy_(0, blocks, new)
        return torch.cat(outputs)


class BatchedHFRunner(ModelRunner):
    """Batches most models whose layers attend or are gated delta nets, and a base that is spread over GPUs."""

    def __init__(self, weights: Weights, device: ComputeDevice) -> None:
        super().__init__(device)
        self.tree, self.limits = share_weights(weights.model, for_serving=True), torch_limits(device)
        mixers.take_over(self.tree)
        self.layout = CacheLayout(self.tree, weights.dtype)
        self.caches = {
            kind: DenseKVCache(device, 1 if kind is StateBlockManager else BLOCK_SIZE) for kind in self.layout.kinds
        }
        self._lora, self._is_spread = LoRAManager(device.torch, self.tree), weights.is_spread

    def cache_groups(self, block_bytes: int) -> list[CacheGroup]:
        return self.layout.groups(self.caches, self.limits.max_prefill_tokens)

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        self._lora.select(batch)
        input_ids, positions = self._tokens(batch, previous)[:, None]
        logits: torch.Tensor = self.tree(
            input_ids=input_ids,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=self._kept_rows(batch),
            greenroom_mixer=TorchMixer(batch, self),
        ).logits
        return logits[0, : len(batch.sampled)].to(self.device.torch)

    def _kept_rows(self, batch: ForwardBatch) -> int | list[int] | torch.Tensor:
        if len(batch.sampled) == batch.num_tokens:
            return batch.num_tokens
        # A tensor would be moved to the first GPU, and the rows are on the last.
        rows = batch.logit_rows or [0]
        return rows if self._is_spread else self.device.upload(np.array(rows))

    def overhead(self, adapters: Iterable[Adapter | None]) -> int:
        return self._lora.overhead(adapters)

    def clear(self) -> None:
        self._lora.clear()


class SequenceStates:
    """Each sequence's own cache, of whatever kind its model makes. The pool's blocks only count its memory."""

    is_paged = False

    def __init__(self) -> None:
        self.of: dict[Sequence, Any] = {}

    def resize(self, capacity: int) -> None:
        """The model's caches grow by themselves."""

    def copy(self, moves: list[tuple[int, int]]) -> None:
        """The blocks hold nothing."""

    def release(self, sequence: Sequence) -> None:
        self.of.pop(sequence, None)


class HFRunner(ModelRunner):
    """Runs one sequence at a time. It is slower, but takes any model or adapter that transformers and PEFT can."""

    cache: SequenceStates

    def __init__(self, weights: Weights, device: ComputeDevice) -> None:
        super().__init__(device)
        self.cache, self.overlaps = SequenceStates(), False
        # The cache of some models cannot take a prompt in parts.
        chunk = sys.maxsize if architectures.why_not_by_design(weights.model) else 256
        self.limits = StepLimits(chunk, chunk, 4)
        self.tree = share_weights(weights.model, for_serving=True)
        self._lora = LoRAManager(device.torch, self.tree)
        arguments = inspect.signature(self.tree.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def _forward_one(self, sequence: Sequence, first: int, last: int) -> torch.Tensor:
        tree = sequence.adapter.tree if sequence.adapter else None
        if tree is None:
            tree = self.tree
            self._lora.select_one(sequence.adapter)
        # No cache: this is the prompt's start, or the model keeps none and must read everything again.
        cache = self.cache.of.get(sequence)
        input_ids = self.device.upload(np.array([sequence.tokens[0 if cache is None else first : last + 1]]))
        output = tree(input_ids=input_ids, use_cache=True, **{self._cache_name: cache}, **self._options)
        self.cache.of[sequence] = output.get(self._cache_name)
        logits: torch.Tensor = output.logits[0, -1]
        return logits.to(self.device.torch)

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        logits = {}
        for number, sequence in enumerate(batch.sequences):
            rows = batch.rows(number)
            logits[sequence] = self._forward_one(sequence, batch.positions[rows[0]], batch.positions[rows[-1]])
        return torch.stack([logits[sequence] for sequence in batch.sampled]) if batch.sampled else torch.empty(0, 0)

    def clear(self) -> None:
        self._lora.clear()
