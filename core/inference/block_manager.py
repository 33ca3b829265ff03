"""Who uses which block of the KV cache, and which blocks hold a prefix that can be used again."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from ..kernels import BLOCK_SIZE
from .sequence import BlockHash, Sequence

Moves = list[tuple[int, int]]
"""The (from, to) copies of blocks that the cache must make."""
ABSENT = -1
"""In a table, a block that is no longer needed."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def block_hashes(sequence: Sequence, count: int) -> list[BlockHash]:
    """Return the hashes of the sequence's first `count` blocks, or of more."""
    hashes = sequence.block_hashes
    for start in range(len(hashes) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
        tokens = array("q", sequence.tokens[start : start + BLOCK_SIZE]).tobytes()
        hashes.append((sequence.weights_digest, hashlib.sha256((hashes[-1][1] if hashes else b"") + tokens).digest()))
    return hashes


class BlockManager:
    """Blocks are numbered from 0 up to the capacity. Each is used, cached (unused, but still findable) or empty."""

    grows = True
    """Whether a running sequence goes on taking blocks."""

    def __init__(self) -> None:
        self._references: list[int] = []
        self._published: dict[Sequence, int] = {}
        """For each sequence that has been admitted, how many of its blocks others can find."""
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

    @staticmethod
    def table(sequence: Sequence) -> "array[int]":
        return sequence.block_table

    def match(self, sequence: Sequence, most: int | None = None) -> int:
        """Count the blocks of the longest known prefix. It leaves out the last token, whose logits are needed."""
        most = (len(sequence.tokens) - 1) // BLOCK_SIZE if most is None else most
        return self._longest(block_hashes(sequence, most)[:most])

    def _longest(self, hashes: list[BlockHash]) -> int:
        return next((number for number, key in enumerate(hashes) if key not in self._block_of), len(hashes))

    def _first_needed(self, position: int) -> int:
        """Return the number of the first block that the token at this position depends on."""
        return 0

    def admit(self, sequence: Sequence, count: int) -> None:
        """Begin a sequence's table with the blocks of a prefix that `match` has found."""
        first = self._first_needed(BLOCK_SIZE * count)
        found = [self._block_of[key] for key in sequence.block_hashes[first:count]]
        for block in found:
            self._references[block] += 1
            self._cached.pop(block, None)
        self.table(sequence).extend([ABSENT] * first + found)
        self._published[sequence] = count

    def num_missing(self, sequence: Sequence) -> int:
        """Count the blocks that a sequence needs before its next step."""
        return blocks_for(sequence.num_tokens) - len(sequence.block_table)

    def lacking(self, running: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences that need more blocks before their next step."""
        return [each for each in running if BLOCK_SIZE * len(each.block_table) < each.num_tokens < each.limit]

    def extend(self, sequence: Sequence) -> Moves:
        """Give a sequence its missing blocks."""
        self.table(sequence).extend([self._take() for _ in range(self.num_missing(sequence))])
        return []

    def _take(self) -> int:
        """Take an empty block, or else the cached one that was used longest ago."""
        if not self._empty:
            self.trim(len(self._cached) - 1)
        block = heapq.heappop(self._empty)
        self._references[block] = 1
        return block

    def _name(self, block: int, key: BlockHash) -> None:
        if self._block_of.setdefault(key, block) == block:
            self._hash_of[block] = key

    def publish(self, sequence: Sequence) -> None:
        """Let others find the sequence's full blocks."""
        count = min(sequence.num_computed_tokens, len(sequence.tokens)) // BLOCK_SIZE
        for number in range(self._published[sequence], count):
            self._name(self.table(sequence)[number], block_hashes(sequence, count)[number])
            self._published[sequence] = number + 1

    def _release(self, blocks: Iterable[int]) -> None:
        for block in (block for block in blocks if block != ABSENT):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                heapq.heappush(self._empty, block)

    def free(self, sequence: Sequence) -> None:
        """Take a sequence's blocks back, if it has any. Those that were published stay cached."""
        self._published.pop(sequence, None)
        # A text's end is evicted before its start, without which it could not be found.
        self._release(reversed(table := self.table(sequence)))
        del table[:]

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

    def resize(self, capacity: int) -> Moves:
        """Change the capacity, to no less than is used."""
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
            for table in map(self.table, self._published):
                table[:] = array("q", [moved.get(block, block) for block in table])
        self._empty = sorted(block for block in self._empty if block < capacity)
        del self._references[capacity:]
        return list(moved.items())
