"""A sequence's blocks in all of a model's pools, of which there is one for each kind of layer."""

from ..kernels import BLOCK_SIZE
from .block_manager import ABSENT
from .hybrid_blocks import StateBlockManager
from .kv_pool import KVPool
from .sequence import Sequence

_MIN_SAVED_TOKENS = 32
"""Saving a recurrent state costs a step and a copy, which fewer tokens would not repay."""
_REWRITTEN_TOKENS = 8
"""A conversation's next prompt often differs in the last few of this one, which open the reasoning."""


class KVManager:
    def __init__(self, pools: list[KVPool]) -> None:
        """The first pool is full attention's, which has a block for every token."""
        self.pools = pools
        self.is_paged = pools[0].cache.is_paged
        self._states = next((pool for pool in pools if isinstance(pool.blocks, StateBlockManager)), None)
        self._saves: dict[Sequence, list[int]] = {}
        """The lengths at which a prompt's recurrent state is yet to be saved, in order."""

    def _match(self, sequence: Sequence, most: int) -> int:
        """Count the blocks of the longest prefix that every pool can go on from."""
        while (found := min((pool.blocks.match(sequence, most) for pool in self.pools[1:]), default=most)) < most:
            most = found
        return most

    def allocate(self, sequence: Sequence, spare: int, overhead: int) -> None:
        """Give a sequence its blocks, with room for `spare` more, or raise `DoesNotFitError` and give it none.

        `overhead` is the other bytes that the runner will hold once it runs.
        """
        for pool in self.pools:
            pool.trim()
        seen = self.pools[0].blocks.match(sequence)
        try:
            while not self._fill_tables(sequence, self._match(sequence, seen), spare, overhead):
                self.free(sequence)
                seen = self.pools[0].blocks.match(sequence)
        except Exception:
            self.free(sequence)
            raise
        self._plan_saves(sequence, seen)

    def _fill_tables(self, sequence: Sequence, count: int, spare: int, overhead: int) -> bool:
        """Start from a prefix of `count` blocks. Returns False if making room in one pool has evicted it from another.

        A pool is filled before the next is asked, since the next could take the room that it was granted.
        """
        sequence.num_computed_tokens = BLOCK_SIZE * count
        for number, pool in enumerate(self.pools):
            if number and pool.blocks.match(sequence, count) < count:
                return False
            pool.watch(sequence.adapter)
            pool.blocks.admit(sequence, count)
            pool.reserve(pool.blocks.num_missing(sequence) + spare * pool.blocks.grows, 0 if number else overhead)
            pool.cache.copy(pool.blocks.extend(sequence))
        return True

    def _plan_saves(self, sequence: Sequence, seen: int) -> None:
        """Plan to save a recurrent state where the prompt leaves those before it, and where it ends."""
        if not (self._states and self._states.max_cached()):
            return
        lengths = [sequence.num_computed_tokens]
        for count in (seen, (len(sequence.tokens) - _REWRITTEN_TOKENS) // BLOCK_SIZE):
            if BLOCK_SIZE * count >= lengths[-1] + _MIN_SAVED_TOKENS:
                lengths.append(BLOCK_SIZE * count)
        if lengths[1:]:
            self._saves[sequence] = lengths[1:]

    def most_in_a_chunk(self, sequence: Sequence) -> int:
        """Return how many of a prompt's tokens may go in the next step."""
        saves = self._saves.get(sequence)
        return saves[0] - sequence.num_computed_tokens if saves else sequence.num_pending_tokens

    def save_states(self) -> None:
        """Save the recurrent states that have come to a planned length, if there is room."""
        for sequence in [each for each, lengths in self._saves.items() if lengths[0] == each.num_computed_tokens]:
            if later := self._saves.pop(sequence)[1:]:
                self._saves[sequence] = later
            assert self._states and isinstance(self._states.blocks, StateBlockManager)
            if self._states.reserve_spare():
                self._states.cache.copy(self._states.blocks.save(sequence))

    def copy_start_of_block(self, source: Sequence, sequence: Sequence, end: int) -> None:
        """Let a newcomer skip to `end`, within its next block, by copying that from a sequence which has it."""
        number = sequence.num_computed_tokens // BLOCK_SIZE
        if self._states or end <= sequence.num_computed_tokens:
            return
        moves = [(pool.blocks.table(source)[number], pool.blocks.table(sequence)[number]) for pool in self.pools]
        if all(block != ABSENT for block, _ in moves):
            for pool, move in zip(self.pools, moves, strict=True):
                pool.cache.copy([move])
            sequence.num_computed_tokens = end

    def publish(self, sequence: Sequence) -> None:
        for pool in self.pools if self.is_paged else ():
            pool.blocks.publish(sequence)

    def free(self, sequence: Sequence) -> None:
        for pool in self.pools:
            pool.blocks.free(sequence)
            pool.cache.release(sequence)
        self._saves.pop(sequence, None)
        sequence.num_computed_tokens = 0

    def settle(self, overhead: int) -> None:
        for pool in self.pools:
            pool.settle(overhead)

    def evict_cached(self) -> None:
        for pool in self.pools:
            pool.blocks.trim(0)
