"""Block managers for layers that keep less than every token: a sliding window, or one recurrent state."""

from array import array
from collections.abc import Iterable

from ..kernels import BLOCK_SIZE
from .block_manager import ABSENT, BlockManager, Moves, block_hashes, blocks_for
from .sequence import BlockHash, Sequence


class WindowBlockManager(BlockManager):
    """Takes blocks a chunk ahead of a sequence, and gives them back as they leave its window."""

    def __init__(self, window: int, max_chunk: int) -> None:
        super().__init__()
        self._window = window
        # A part of a block may be copied to a sequence after it has been given its blocks.
        self._ahead = max_chunk + BLOCK_SIZE

    @staticmethod
    def table(sequence: Sequence) -> "array[int]":
        return sequence.window_table

    def _first_needed(self, position: int) -> int:
        return max(0, position - self._window + 1) // BLOCK_SIZE

    def _longest(self, hashes: list[BlockHash]) -> int:
        longest = since = 0
        for count, key in enumerate(hashes, 1):
            if key not in self._block_of:
                since = count
            elif since <= self._first_needed(BLOCK_SIZE * count):
                longest = count
        return longest

    def num_missing(self, sequence: Sequence) -> int:
        end = min(sequence.num_tokens, sequence.num_computed_tokens + self._ahead)
        return blocks_for(end) - len(sequence.window_table)

    def lacking(self, running: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences that need more blocks, having taken back those that have left their windows."""
        found = [each for each in running if self.num_missing(each) > 0 and each.num_tokens < each.limit]
        for sequence in found:
            self.publish(sequence)
            # A block late, for a follower that starts from this one's last full block.
            end = self._first_needed(sequence.num_computed_tokens - BLOCK_SIZE)
            self._release(sequence.window_table[:end])
            sequence.window_table[:end] = array("q", [ABSENT]) * end
        return found


class StateBlockManager(BlockManager):
    """Gives each sequence one block, which it rewrites at every token. A prefix is a copy saved at a block's end."""

    grows = False

    @staticmethod
    def table(sequence: Sequence) -> "array[int]":
        return sequence.state_table

    def _first_needed(self, position: int) -> int:
        return max(0, position // BLOCK_SIZE - 1)

    def _longest(self, hashes: list[BlockHash]) -> int:
        return next((count for count in range(len(hashes), 0, -1) if hashes[count - 1] in self._block_of), 0)

    def num_missing(self, sequence: Sequence) -> int:
        return 1

    def lacking(self, running: Iterable[Sequence]) -> list[Sequence]:
        return []

    def extend(self, sequence: Sequence) -> Moves:
        """Give a sequence a block of its own, in place of the saved one that it was admitted with."""
        saved, own = sequence.state_table[-1:], self._take()
        self._release(saved)
        sequence.state_table[:] = array("q", [own])
        return [(block, own) for block in saved]

    def publish(self, sequence: Sequence) -> None:
        """A state is of use to others only once it is saved."""

    def save(self, sequence: Sequence) -> Moves:
        """Keep a copy of the state of a sequence that is at the end of a block."""
        count, block = sequence.num_computed_tokens // BLOCK_SIZE, self._take()
        self._name(block, block_hashes(sequence, count)[count - 1])
        self._release([block])
        return [(sequence.state_table[0], block)]
