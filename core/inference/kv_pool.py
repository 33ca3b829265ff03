"""The size of a KV cache, which shares its device with training and with other bases.

Blocks in use are held firmly. The rest of the capacity, cached prefixes included, is spare: the ledger takes it back
for anyone who needs it. The capacity grows by half at a time, so changes are rare.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..common.errors import DoesNotFitError
from ..common.units import GB
from ..models.runtime import is_out_of_memory
from .block_manager import BlockManager
from .sequence import Sequence

if TYPE_CHECKING:
    from ..models.adapters import Adapter

Allowance = Callable[[int, int], int]
"""From the bytes needed and the bytes wanted to those granted. Raises `DoesNotFitError` if the need cannot be met."""
_MIN_GROWTH_BLOCKS = 16
_MAX_GROWTH_BYTES = GB
_BACKOFF = 64
"""Reservations to make, after spare memory was refused or taken back, before asking for it again."""


class KVCache(Protocol):
    """Where a runner keeps its layers' state."""

    is_paged: bool
    """Whether it is in the blocks. If it belongs to sequences, the blocks only count its memory, and none is shared."""

    def resize(self, capacity: int) -> None:
        """Hold this many blocks, keeping the contents of the first ones."""

    def copy(self, moves: list[tuple[int, int]]) -> None:
        """Copy each (from, to) pair of blocks."""

    def release(self, sequence: Sequence) -> None:
        """Drop the state that is kept for this sequence outside the blocks."""


class CacheGroup(NamedTuple):
    """Layers that keep one kind of state, in blocks of their own."""

    cache: KVCache
    block_bytes: int
    blocks: BlockManager


def unlimited(needed: int, wanted: int) -> int:
    """Grant any allowance, for a trial whose few blocks are on no ledger."""
    return max(needed, wanted)


def out_of_memory() -> DoesNotFitError:
    return DoesNotFitError("The device ran out of memory. Close other programs, or shorten the request.")


class KVPool:
    def __init__(
        self,
        cache: KVCache,
        block_bytes: int,
        allowance: Allowance = unlimited,
        prefix_cache_bytes: Callable[[], int] = lambda: 0,
        blocks: BlockManager | None = None,
    ) -> None:
        self.cache = cache
        self.blocks = blocks or BlockManager()
        self._block_bytes = block_bytes
        self._allowance = allowance
        self._prefix_cache_bytes = prefix_cache_bytes
        # A recurrent state is one block, of tens of megabytes.
        self._min_growth = max(1, min(_MIN_GROWTH_BLOCKS, _MAX_GROWTH_BYTES // 4 // block_bytes))
        self._overhead = 0
        self._backoff = 0
        self._watched = weakref.WeakSet["Adapter"]()
        self._gone: deque[str] = deque()

    def max_cached(self) -> int:
        """Return how many unused blocks the prompt cache may keep."""
        return self._prefix_cache_bytes() // self._block_bytes

    def watch(self, adapter: "Adapter | None") -> None:
        """Arrange to evict a running job's prefixes once it has moved on to other weights."""
        if adapter and adapter.fleeting and adapter not in self._watched:
            self._watched.add(adapter)
            weakref.finalize(adapter, self._gone.append, adapter.digest)

    def trim(self) -> None:
        """Evict the cached blocks that are of no more use, or over the prompt cache's limit."""
        while self._gone:
            self.blocks.forget(self._gone.popleft())
        self.blocks.trim(self.max_cached())

    def reserve(self, count: int, overhead: int | None = None) -> None:
        """Make room to use `count` more blocks, or raise `DoesNotFitError`.

        `overhead` is the other bytes that the runner will hold for these sequences, if that has changed.
        """
        self.trim()
        needed, wanted = self.blocks.num_used + count, self.blocks.capacity
        self._backoff = max(0, self._backoff - 1)
        if not self.cache.is_paged:
            wanted = needed
        elif self._backoff:
            wanted = needed + self._min_growth if needed > wanted else wanted
        elif needed + self.blocks.num_cached > wanted:
            growth = max(self._min_growth, min(wanted // 2, _MAX_GROWTH_BYTES // self._block_bytes))
            roomy = max(needed + self.blocks.num_cached, wanted + growth)
            # For the prompt cache's sake it grows only to a size that it may keep when idle.
            wanted = roomy if needed > wanted else max(wanted, min(roomy, self.max_cached()))
        self._resize(needed, wanted, self._overhead if overhead is None else overhead)
        if self.blocks.capacity < wanted:
            self._backoff = _BACKOFF

    def reserve_spare(self) -> bool:
        """Make room for one block that will only be cached, from free memory or the cache itself. Says if there is."""
        used, capacity = self.blocks.num_used, self.blocks.capacity
        if capacity == used + self.blocks.num_cached and self.blocks.num_cached < self.max_cached():
            self._resize(used, capacity + 1, self._overhead)
        return self.blocks.capacity > used

    def settle(self, overhead: int) -> None:
        """Tell the ledger what is no longer needed. An idle pool keeps no more than the prompt cache may take."""
        self.trim()
        used, wanted = self.blocks.num_used, self.blocks.capacity
        if not self.cache.is_paged:
            wanted = used
        elif not used:
            wanted, self._backoff = min(wanted, self.max_cached()) if self.blocks.num_cached else 0, 0
        self._resize(used, wanted, min(overhead, self._overhead))

    def release_spare(self) -> None:
        """Shrink to the blocks in use, as the ledger has given the rest to someone else."""
        used = self.blocks.num_used
        self._backoff = _BACKOFF if used else 0
        self._resize(used, used, self._overhead)

    def _grant(self, needed: int, wanted: int, overhead: int) -> int:
        size = self._block_bytes
        granted = self._allowance(needed * size + overhead, wanted * size + overhead)
        self._overhead = overhead
        return (granted - overhead) // size

    def _resize(self, needed: int, wanted: int, overhead: int) -> None:
        before = self.blocks.capacity
        capacity = self._grant(needed, wanted, overhead)
        if capacity < before:
            self.cache.copy(self.blocks.resize(capacity))
            self.cache.resize(capacity)
        elif capacity > before:
            try:
                self.cache.resize(capacity)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.cache.resize(before)
            else:
                self.blocks.resize(capacity)
                return
            # The device has less than the ledger knew of, so go without the spare part.
            if capacity == needed:
                self._grant(self.blocks.num_used, before, overhead)
                raise out_of_memory()
            self._resize(needed, max(needed, before), overhead)
