"""What each of a model's layers keeps between steps, and where in a block, found by passing one token through it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..kernels import BLOCK_SIZE
from ..models import architectures
from .block_manager import BlockManager
from .failed_trials import UnsuitedError
from .hybrid_blocks import StateBlockManager, WindowBlockManager
from .kv_pool import CacheGroup, KVCache
from .mixers import DeltaInputs, Heads, empty_state

Kind = type[BlockManager]
"""A kind of state, by the class that hands out its blocks."""
_BOOKKEEPING_BYTES = 1024
"""What a block is counted as where no layer has full attention, so that the prompt cache still has a limit."""


class AttentionPlace(NamedTuple):
    kind: Kind
    owner: Any
    """The layer that writes these keys and values. Gemma 4's last layers read an earlier one's."""
    offset: int
    """Where its [2, 16, key heads, size] numbers begin in a block."""
    group: int
    """The query heads for each key head."""
    size: int


class CacheLayout:
    """For a model that `mixers.take_over` has been given."""

    def __init__(self, tree: Any, dtype: torch.dtype) -> None:
        self.attention: dict[Any, AttentionPlace] = {}
        self.states: dict[Any, int] = {}
        """Where each recurrent layer's history begins in a block. Its memory follows."""
        self.numbers = Counter[Kind]({BlockManager: 0})
        """How many a block of each kind holds."""
        self._dtype, self._heads = dtype, dict[Any, Heads]()
        zero = torch.zeros(1, 1, dtype=torch.int64, device=tree.get_input_embeddings().weight.device)
        tree(input_ids=zero, position_ids=zero, use_cache=False, greenroom_mixer=self)
        windows = [heads.window for heads in self._heads.values()]
        if reason := architectures.why_not_by_layers(tree, windows):
            raise UnsuitedError(reason)
        self._window = max(filter(None, windows), default=0)

    def attend(self, layer: Any, heads: Heads) -> torch.Tensor:
        shared = (other for other, seen in self._heads.items() if seen.key.data_ptr() == heads.key.data_ptr())
        if (owner := next(shared, None)) is not None:
            self.attention[layer] = self.attention[owner]
        else:
            kind, (_, key_heads, size) = WindowBlockManager if heads.window else BlockManager, heads.key.shape
            self.attention[layer] = AttentionPlace(
                kind, layer, self.numbers[kind], heads.query.shape[1] // key_heads, size
            )
            self.numbers[kind] += BLOCK_SIZE * (heads.key.numel() + heads.value.numel())
        self._heads[layer] = heads
        return heads.value.new_zeros(*heads.query.shape[:2], heads.value.shape[2])

    def recur(self, layer: Any, inputs: DeltaInputs) -> torch.Tensor:
        self.states[layer] = self.numbers[StateBlockManager]
        self.numbers[StateBlockManager] += sum(each.numel() for each in empty_state(layer, 1, torch.device("meta")))
        return inputs.mixed.new_zeros(1, layer.num_v_heads, layer.head_v_dim)

    @property
    def kinds(self) -> list[Kind]:
        return list(self.numbers)

    def dtype_of(self, kind: Kind) -> torch.dtype:
        return torch.float32 if kind is StateBlockManager else self._dtype

    def groups(self, caches: Mapping[Kind, KVCache], max_chunk: int) -> list[CacheGroup]:
        """Give each kind's cache its size and a new block manager."""
        return [
            CacheGroup(
                cache,
                self.numbers[kind] * self.dtype_of(kind).itemsize or _BOOKKEEPING_BYTES,
                WindowBlockManager(self._window, max_chunk) if kind is WindowBlockManager else kind(),
            )
            for kind, cache in caches.items()
        ]
