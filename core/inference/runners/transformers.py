"""Runners on transformers' own layers: batched over our attention, or one sequence at a time on the model's cache."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...models import architectures
from ...models.adapters import Adapter
from ...models.loading import Weights
from ...models.sharing import share_weights
from .. import attention
from ..device import ComputeDevice
from ..forward_batch import ForwardBatch
from ..kv_cache import DenseKVCache
from ..lora import LoRAManager
from ..scheduler import StepLimits
from ..sequence import Sequence
from .base import ModelRunner
from .torch import torch_limits


class BatchedHFRunner(ModelRunner):
    """Batches most models whose layers all attend, and a base that is spread over GPUs."""

    cache: DenseKVCache

    def __init__(self, weights: Weights, device: ComputeDevice) -> None:
        super().__init__(device)
        self.cache, self.limits = DenseKVCache(device), torch_limits(device)
        self.tree = share_weights(weights.model, for_serving=True)
        self.tree.config._attn_implementation = attention.NAME
        self._lora = LoRAManager(device.torch, self.tree)
        self._windows: list[int | None] = []

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        self._lora.select(batch)
        step = attention.PagedAttention(batch, self.cache, self.device)
        input_ids, positions = self._tokens(batch, previous)[:, None]
        options = {"logits_to_keep": self.device.upload(np.array(batch.logit_rows or [0])), "greenroom_attention": step}
        if len(batch.sampled) == batch.num_tokens:
            options["logits_to_keep"] = batch.num_tokens
        logits: torch.Tensor = self.tree(input_ids=input_ids, position_ids=positions, use_cache=False, **options).logits
        self._windows = list(step.windows.values())
        return logits[0, : len(batch.sampled)].to(self.device.torch)

    def why_not_after_trial(self) -> str | None:
        return architectures.why_not_by_layers(self.tree, self._windows)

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
