"""The lane of torch's own operations. Member `i` is row `i` of one cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..models.kernels.records import BLOCK
from .attention import Pass, RowCache
from .batched import BatchedLane
from .generation import Generation
from .graphs import Replayer
from .lanes import Stepped, gather
from .prefixes import PrefixCache
from .stack import AdapterStack, stack_bytes

Forward = Callable[[torch.Tensor, Pass], torch.Tensor]
"""[rows, tokens] to the logits after each row's last token."""
_GROWTH = 64


def _rounded(tokens: int) -> int:
    return tokens + -tokens % _GROWTH


def through_transformers(tree: Any) -> Forward:
    """For a tree that has been given our attention."""

    def forward(tokens: torch.Tensor, current: Pass) -> torch.Tensor:
        options = {"use_cache": False, "logits_to_keep": 1, "greenroom_pass": current}
        logits: torch.Tensor = tree(input_ids=tokens, position_ids=current.positions, **options).logits
        return logits[:, -1]

    return forward


class RowLane(BatchedLane):
    chunk_alone = 512
    chunk_beside_replies = 256

    cache: RowCache

    def __init__(
        self,
        forward: Forward,
        stack: AdapterStack,
        device: torch.device,
        token_bytes: int,
        prefixes: PrefixCache | None,
        replayer: Replayer | None = None,
    ) -> None:
        self._forward, self._stack, self._device, self._replayer = forward, stack, device, replayer
        self.cache = RowCache()
        super().__init__(token_bytes, prefixes)

    def footprint(self, members: Sequence[Generation]) -> int:
        if not members:
            return 0
        places = max(len(members), self.cache.rows) * _rounded(max(member.limit for member in members))
        return places * self._token_bytes + max(self._stack.bytes, stack_bytes(m.adapter for m in members))

    def step(self) -> Stepped:
        """The cache grows with the replies, which mostly end well short of their limit."""
        self.suspects = list(self.members)
        length = max(len(member.tokens) for member in self.members)
        if len(self.members) > self.cache.rows or length > self.cache.length:
            roomy = min(_rounded(length + length // 4 + 1), _rounded(max(member.limit for member in self.members)))
            self.cache.reshape(max(len(self.members), self.cache.rows), max(roomy, self.cache.length))
        return super().step()

    def _advance(self, chunks: dict[Generation, int]) -> Stepped:
        found = [self._decode()] if any(self.unread(member) == 1 for member in self.members) else []
        for member, count in chunks.items():
            self.suspects, start = [member], self.read[member]
            tokens = member.tokens[start : start + count]
            self._stack.select_one(member.adapter)
            logits = self._pass(self.members.index(member), [tokens], [range(start, start + len(tokens))])
            self.read[member] += len(tokens)
            if not self.unread(member):
                found.append(([member], logits))
        return gather(found)

    def _decode(self) -> Stepped:
        """Every row is in the pass, so one that is still at its prompt reads a token of that."""
        self.suspects, places = list(self.members), [self.read[member] for member in self.members]
        self._stack.select_rows([member.adapter for member in self.members])
        tokens = [member.tokens[place] for member, place in zip(self.members, places, strict=True)]
        if self._replayer:
            logits = self._replayer.run(self._whole_cache, tokens, places, (self.cache.layout, self._stack.active))
        else:
            logits = self._pass(0, [[token] for token in tokens], [[place] for place in places])
        for member in self.members:
            self.read[member] += 1
        done = [row for row, member in enumerate(self.members) if not self.unread(member)]
        return [self.members[row] for row in done], logits if len(done) == len(logits) else logits[done]

    def _pass(self, first_row: int, tokens: list[list[int]], positions: Sequence[Sequence[int]]) -> torch.Tensor:
        span = range(min(row[0] for row in positions), max(row[-1] for row in positions) + 1)
        current = Pass(self.cache, first_row, torch.tensor(positions, device=self._device), span)
        return self._forward(torch.tensor(tokens, device=self._device), current)

    def _whole_cache(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """No size in this pass depends on the positions, so it can be replayed at others."""
        return self._forward(tokens, Pass(self.cache, 0, positions, range(self.cache.length)))

    def _copy(self, source: Generation, target: Generation, length: int) -> None:
        self.cache.copy(self.members.index(source), self.members.index(target), length)

    def _block(self, member: Generation, number: int) -> torch.Tensor:
        return self.cache.extract(self.members.index(member), slice(BLOCK * number, BLOCK * (number + 1)))

    def _adopt(self, member: Generation, blocks: Sequence[torch.Tensor]) -> None:
        self.cache.insert(self.members.index(member), torch.cat(list(blocks)))

    def leave(self, generation: Generation) -> None:
        self._remember(generation)
        row, last = self.members.index(generation), len(self.members) - 1
        self.members[row], self.members[last] = self.members[last], generation
        super().leave(generation)
        if self._replayer:
            self._replayer.forget()
        # One that never had a step has no row yet.
        if row < self.cache.rows:
            self.cache.move(last if last < self.cache.rows else row, row)
            longest = _rounded(max(member.limit for member in self.members))
            if longest < self.cache.length or 4 * len(self.members) <= self.cache.rows:
                self.cache.reshape(len(self.members), min(longest, self.cache.length))

    def clear(self) -> None:
        super().clear()
        self.cache.reshape(0, 0)
        self._stack.clear()
        if self._replayer:
            self._replayer.forget()
