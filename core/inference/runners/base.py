"""What the engine asks of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ...common.operation import OperationContext
from ...models.adapters import Adapter
from ...models.routing import fixed_routing
from ..block_manager import BlockManager
from ..device import ComputeDevice
from ..forward_batch import ForwardBatch
from ..kv_pool import CacheGroup, KVCache, KVPool
from ..sampler import TokenSampler
from ..scheduler import StepLimits


class ModelRunner(ABC):
    """Runs a model on batches, for one thread at a time, in inference mode and on its device's stream."""

    cache: KVCache
    limits: StepLimits
    is_batch_invariant = False
    """Whether a sequence's logits have the same bits, whatever else is in its steps."""
    tree: Any = None
    """transformers' layers, if it calls any."""
    reserved_bytes = 0
    """What it holds for as long as it lives, beyond the weights."""

    def __init__(self, device: ComputeDevice) -> None:
        self.device = device
        self.sampler = TokenSampler(device)
        self.overlaps = device.is_asynchronous
        """Whether the next step may start before this one's tokens have been read."""

    @abstractmethod
    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        """Compute the batch into the cache, and return the [sampled, vocabulary] logits.

        `previous` is the last step's tokens, if they are still on the device.
        """

    def cache_groups(self, block_bytes: int) -> list[CacheGroup]:
        """Return its caches, full attention's first. `block_bytes` is an estimate, for a runner that has no better."""
        return [CacheGroup(self.cache, block_bytes, BlockManager())]

    def trial_pools(self) -> list[KVPool]:
        """Return pools that are on no ledger."""
        return [KVPool(group.cache, group.block_bytes, blocks=group.blocks) for group in self.cache_groups(1)]

    def fixed_routing(self) -> AbstractContextManager[None]:
        """Send every token to the same experts, as the parity check does on the plain path."""
        return fixed_routing(self.tree) if self.tree else nullcontext()

    def warm_up(self, task: OperationContext) -> bool:
        """Do what makes steps faster once the runner is known to be right. Returns whether anything changed."""
        return False

    def overhead(self, adapters: Iterable[Adapter | None]) -> int:
        """Return the bytes that it takes to run these adapters together."""
        return 0

    def clear(self) -> None:  # noqa: B027 - most runners keep nothing between steps
        """Let go of what was kept for sequences, as none is running."""

    def _tokens(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        """Return the batch's input ids and positions on the device."""
        tokens = self.device.upload(np.array([batch.input_ids, batch.positions]))
        fill_in_flight(tokens[0], previous)
        return tokens

    def _sampled_rows(self, batch: ForwardBatch, hidden: torch.Tensor) -> torch.Tensor:
        if batch.num_decodes == len(batch.sampled):
            return hidden[: batch.num_decodes]
        return hidden.index_select(0, self.device.upload(np.array(batch.logit_rows)))


def fill_in_flight(input_ids: torch.Tensor, previous: torch.Tensor | None) -> None:
    """Replace the ids that stand for the last step's tokens, in place and without reading those."""
    if previous is not None:
        # For a negative id, ~id is its row.
        drawn = previous.index_select(0, (~input_ids).clamp_(min=0)).long()
        torch.where(input_ids < 0, drawn, input_ids, out=input_ids)
