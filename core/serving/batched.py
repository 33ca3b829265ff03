"""What lanes that step many requests in one pass have in common: who reads how much, and what need not be read."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch

from ..data.rendering import shared_length
from ..models.adapters import Adapter
from ..models.kernels.records import BLOCK
from ..models.runtime import is_out_of_memory
from .generation import Generation
from .lanes import Lane, Stepped
from .prefixes import PrefixCache


def _weights_of(member: Generation) -> str | None:
    return member.adapter.digest if member.adapter else "base"


class BatchedLane(Lane):
    chunk_alone: int
    chunk_beside_replies: int
    """Prompt tokens in one step. This is the longest that a prompt holds up anyone's reply."""

    _line: list[Generation]
    """Those whose prompt is still being read, in the order of their next turn."""

    def __init__(self, token_bytes: int, prefixes: PrefixCache | None) -> None:
        self._prefixes = prefixes
        self._watched = weakref.WeakSet[Adapter]()
        super().__init__(token_bytes)

    @abstractmethod
    def _advance(self, chunks: dict[Generation, int]) -> Stepped:
        """Read this many tokens of these members, and the last token of any other that has just one left."""

    @abstractmethod
    def _copy(self, source: Generation, target: Generation, length: int) -> None: ...

    @abstractmethod
    def _block(self, member: Generation, number: int) -> torch.Tensor:
        """For the prefix cache, and so never changed again."""

    @abstractmethod
    def _adopt(self, member: Generation, blocks: Sequence[torch.Tensor]) -> None: ...

    def join(self, generation: Generation) -> None:
        super().join(generation)
        self._line.append(generation)

    def leave(self, generation: Generation) -> None:
        if generation in self._line:
            self._line.remove(generation)
        super().leave(generation)

    def clear(self) -> None:
        super().clear()
        self._line = []

    def step(self) -> Stepped:
        prompts = list(self._line)
        members, logits = self._advance(self._choose_chunks())
        for member in prompts:
            if not self.unread(member):
                self._line.remove(member)
                self._remember(member)
        return members, logits

    def _choose_chunks(self) -> dict[Generation, int]:
        """Prompts take turns, so a short one is not kept waiting by a long one."""
        line = sorted(self._line, key=lambda member: not member.interactive)
        urgent = bool(line) and line[0].interactive
        replying = any(member.interactive or not urgent for member in self.members if member not in self._line)
        room = self.chunk_beside_replies if replying else self.chunk_alone
        chunks: dict[Generation, int] = {}
        for member in line:
            if not room:
                break
            self.suspects = [member]
            self._skip_known(member)
            if self.unread(member) > 1 and not any(self._will_provide(other, member) for other in chunks):
                chunks[member] = min(room, self.unread(member))
                room -= chunks[member]
        self._line.sort(key=chunks.__contains__)
        return chunks

    def _will_provide(self, reader: Generation, member: Generation) -> bool:
        end = min(self.read[member] + BLOCK, len(member.tokens) - 1)
        return reader.adapter is member.adapter and reader.tokens[:end] == member.tokens[:end]

    def _skip_known(self, member: Generation) -> None:
        """Take what the prefix cache or another member has read. The last token is always read, for its logits."""
        opening, before = member.tokens[:-1], self.read[member]
        weights = _weights_of(member)
        blocks = self._prefixes.find(weights, opening) if self._prefixes and weights else []
        if BLOCK * len(blocks) > before:
            self._adopt(member, blocks)
            self.read[member] = BLOCK * len(blocks)
        known = self.read[member]
        lengths = {
            other: min(self.read[other], shared_length(other.tokens, opening))
            for other in self.members
            if other.adapter is member.adapter and self.read[other] > known < len(opening)
        }
        if lengths and lengths[source := max(lengths, key=lengths.__getitem__)] >= min(known + BLOCK, len(opening)):
            self._copy(source, member, lengths[source])
            self.read[member] = lengths[source]
        member.cached += self.read[member] - before

    def _remember(self, member: Generation) -> None:
        if self._prefixes and (weights := _weights_of(member)):
            tokens = member.tokens[: self.read[member]]
            if (adapter := member.adapter) and adapter.fleeting and adapter not in self._watched:
                self._watched.add(adapter)
                weakref.finalize(adapter, self._prefixes.forget, weights)
            try:
                self._prefixes.keep(weights, tokens, BLOCK * self._token_bytes, partial(self._block, member))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._prefixes.clear()
