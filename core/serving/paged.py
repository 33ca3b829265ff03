"""The lane of the processor's kernels. A request's cache is a list of blocks, and full ones are shared, not copied."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ..models.kernels.program import MOST_TOKENS, Piece, Program
from ..models.kernels.records import BLOCK
from .batched import BatchedLane
from .generation import Generation
from .lanes import Stepped
from .prefixes import PrefixCache


class PagedLane(BatchedLane):
    chunk_alone = MOST_TOKENS
    chunk_beside_replies = 36

    _blocks: dict[Generation, list[torch.Tensor]]

    def __init__(self, program: Program, token_bytes: int, prefixes: PrefixCache | None) -> None:
        self._program = program
        super().__init__(token_bytes, prefixes)

    def footprint(self, members: Sequence[Generation]) -> int:
        return self._token_bytes * sum(member.limit + -member.limit % BLOCK for member in members)

    def _advance(self, chunks: dict[Generation, int]) -> Stepped:
        counts = {member: 1 for member in self.members if self.unread(member) == 1} | chunks
        pieces = []
        for member, count in counts.items():
            self.suspects = [member]
            self._program.admit(member.adapter)
            start, blocks = self.read[member], self._blocks[member]
            while BLOCK * len(blocks) < start + count:
                blocks.append(self._program.new_block())
            self.read[member] += count
            pieces.append(
                Piece(member.tokens[start : start + count], start, blocks, member.adapter, not self.unread(member))
            )
        self.suspects = list(counts)
        return [member for member in counts if not self.unread(member)], self._program.run(pieces)

    def _copy(self, source: Generation, target: Generation, length: int) -> None:
        blocks, full = self._blocks[source], length // BLOCK
        self._blocks[target] = blocks[:full] + ([blocks[full].clone()] if length % BLOCK else [])

    def _block(self, member: Generation, number: int) -> torch.Tensor:
        return self._blocks[member][number]

    def _adopt(self, member: Generation, blocks: Sequence[torch.Tensor]) -> None:
        self._blocks[member] = list(blocks)

    def leave(self, generation: Generation) -> None:
        self._remember(generation)
        self._blocks.pop(generation, None)
        super().leave(generation)

    def clear(self) -> None:
        super().clear()
        self._blocks = defaultdict(list)
