"""Who uses which block of the KV cache, and which blocks hold a prefix that can be used again."""

import hashlib
import heapq
from array import array
from collections import OrderedDict

from ..kernels import BLOCK_SIZE
from .sequence import BlockHash, Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _hashes(sequence: Sequence, count: int) -> list[BlockHash]:
    """Return the hashes of the sequence's first `count` blocks, or of more."""
    hashes = sequence.block_hashes
    for start in range(len(hashes) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
        tokens = array("q", sequence.tokens[start : start + BLOCK_SIZE]).tobytes()
        hashes.append((sequence.weights_digest, hashlib.sha256((hashes[-1][1] if hashes else b"") + tokens).digest()))
    return hashes


class BlockManager:
    """Blocks are numbered from 0 up to the capacity. Each is used, cached (unused, but still findable) or empty."""

    def __init__(self) -> None:
        self._references: list[int] = []
        self._holders: dict[Sequence, None] = {}
        # A heap: low numbers go first, so that shrinking has little to move.
        self._empty: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[BlockHash, int] = {}
        self._hash_of: dict[int, BlockHash] = {}

    @property
    def capacity(self) -> int:
        return len(self._references)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_used(self) -> int:
        return len(self._references) - len(self._empty) - len(self._cached)

    def match(self, sequence: Sequence) -> list[int]:
        """Find the blocks of the longest known prefix. It leaves out the last token, whose logits are needed."""
        count, found = (len(sequence.tokens) - 1) // BLOCK_SIZE, []
        for key in _hashes(sequence, count)[:count]:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def num_to_admit(self, sequence: Sequence) -> int:
        """Count the blocks that admitting a sequence would add to those in use."""
        return blocks_for(len(sequence.tokens)) - sum(self._references[block] > 0 for block in self.match(sequence))

    def admit(self, sequence: Sequence) -> None:
        """Give a sequence blocks for all its tokens, beginning with those that are already computed."""
        sequence.block_table = array("q", self.match(sequence))
        for block in sequence.block_table:
            self._references[block] += 1
            self._cached.pop(block, None)
        sequence.num_published_blocks = len(sequence.block_table)
        sequence.num_computed_tokens = BLOCK_SIZE * len(sequence.block_table)
        self._holders[sequence] = None
        while len(sequence.block_table) < blocks_for(len(sequence.tokens)):
            self.extend(sequence)

    def extend(self, sequence: Sequence) -> None:
        """Give a sequence one more block: an empty one, or else the cached one that was used longest ago."""
        if not self._empty:
            self.trim(len(self._cached) - 1)
        block = heapq.heappop(self._empty)
        self._references[block] = 1
        sequence.block_table.append(block)

    def publish(self, sequence: Sequence) -> None:
        """Let others find the sequence's full blocks."""
        count = min(sequence.num_computed_tokens, len(sequence.tokens)) // BLOCK_SIZE
        for number in range(sequence.num_published_blocks, count):
            key, block = _hashes(sequence, count)[number], sequence.block_table[number]
            if self._block_of.setdefault(key, block) == block:
                self._hash_of[block] = key
            sequence.num_published_blocks = number + 1

    def free(self, sequence: Sequence) -> None:
        """Take a sequence's blocks back. Those that were published stay cached."""
        del self._holders[sequence]
        # A text's end is evicted before its start, without which it could not be found.
        for block in reversed(sequence.block_table):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                heapq.heappush(self._empty, block)
        sequence.block_table = array("q")
        sequence.num_computed_tokens = sequence.num_published_blocks = 0

    def _evict(self, block: int) -> None:
        del self._cached[block], self._block_of[self._hash_of.pop(block)]
        heapq.heappush(self._empty, block)

    def trim(self, count: int) -> None:
        """Keep only this many cached blocks."""
        while len(self._cached) > count:
            self._evict(next(iter(self._cached)))

    def forget(self, weights_digest: str) -> None:
        """Evict what was computed by weights that will not come again."""
        for block in [block for block in self._cached if self._hash_of[block][0] == weights_digest]:
            self._evict(block)

    def resize(self, capacity: int) -> list[tuple[int, int]]:
        """Change the capacity, to no less than is used. Returns the (from, to) copies that the cache must make."""
        if capacity >= self.capacity:
            self._empty += range(self.capacity, capacity)
            self._references += [0] * (capacity - self.capacity)
            return []
        self.trim(capacity - self.num_used)
        beyond = [block for block in range(capacity, self.capacity) if self._references[block] or block in self._cached]
        moved = {block: heapq.heappop(self._empty) for block in beyond}
        for old, new in moved.items():
            self._references[new] = self._references[old]
            if key := self._hash_of.pop(old, None):
                self._hash_of[new], self._block_of[key] = key, new
        if moved:
            self._cached = OrderedDict.fromkeys(moved.get(block, block) for block in self._cached)
            for sequence in self._holders:
                sequence.block_table = array("q", (moved.get(block, block) for block in sequence.block_table))
        self._empty = sorted(block for block in self._empty if block < capacity)
        del self._references[capacity:]
        return list(moved.items())
