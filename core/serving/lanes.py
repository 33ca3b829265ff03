"""The two ways to step requests: all at once, or each alone on transformers' own cache."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from ..data.rendering import shared_length
from .attention import Pass, RowCache
from .generation import Generation
from .stack import AdapterStack, stack_bytes

PROMPT_CHUNK = 512
"""A long prompt is read this many tokens at a time, which bounds the activations."""
_BLOCK = 64
_WORTH_COPYING = 16


class Lane(ABC):
    def __init__(self, tree: Any, stack: AdapterStack, device: torch.device, token_bytes: int) -> None:
        self._tree = tree
        self.stack = stack
        self._device = device
        self._token_bytes = token_bytes
        self.members: list[Generation] = []
        self.clear()

    @abstractmethod
    def footprint(self, members: Sequence[Generation]) -> int:
        """The most bytes that these members could come to take."""

    @abstractmethod
    def join(self, generation: Generation) -> torch.Tensor | None:
        """Read its tokens. Returns the next one's logits, [1, vocabulary], or None if it was stopped meanwhile."""

    @abstractmethod
    def step(self) -> torch.Tensor:
        """Read each member's newest token. Returns [members, vocabulary]."""

    @abstractmethod
    def leave(self, generation: Generation) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Drop every member and all their state."""


def _blocks(tokens: int) -> int:
    return -(-tokens // _BLOCK) * _BLOCK


class BatchedLane(Lane):
    """Member `i` is row `i` of the cache."""

    cache: RowCache
    _last_prompt: tuple[Generation, int, torch.Tensor] | None
    """Who joined last, with how many tokens, and the logits after them."""

    def footprint(self, members: Sequence[Generation]) -> int:
        if not members:
            return 0
        places = max(len(members), self.cache.rows) * _blocks(max(member.limit for member in members))
        return places * self._token_bytes + max(self.stack.bytes, stack_bytes(m.adapter for m in members))

    def _make_room(self) -> None:
        """The cache grows with the replies, which mostly end well short of their limit."""
        length = max(len(member.tokens) for member in self.members)
        if len(self.members) > self.cache.rows or length > self.cache.length:
            roomy = min(_blocks(length + length // 4 + 1), _blocks(max(member.limit for member in self.members)))
            self.cache.reshape(max(len(self.members), self.cache.rows), max(roomy, self.cache.length))

    def _forward(self, first_row: int, tokens: list[list[int]], positions: Sequence[Sequence[int]]) -> torch.Tensor:
        current = Pass(self.cache, first_row, positions, self._device)
        logits: torch.Tensor = self._tree(
            input_ids=torch.tensor(tokens, device=self._device),
            position_ids=current.positions,
            use_cache=False,
            logits_to_keep=1,
            greenroom_pass=current,
        ).logits
        return logits[:, -1]

    def join(self, generation: Generation) -> torch.Tensor | None:
        self.members.append(generation)
        self._make_room()
        known, logits = self._copy_opening(generation)
        self.stack.select_one(generation.adapter)
        for start in range(known, len(generation.tokens), PROMPT_CHUNK):
            if generation.stop.is_set():
                return None
            chunk = generation.tokens[start : start + PROMPT_CHUNK]
            logits = self._forward(len(self.members) - 1, [chunk], [range(start, start + len(chunk))])
        self._last_prompt = None if logits is None else (generation, len(generation.tokens), logits)
        return logits

    def _copy_opening(self, newcomer: Generation) -> tuple[int, torch.Tensor | None]:
        """Take what another row has read already. Returns how many tokens, and the logits if that was all of them."""
        tokens, row = newcomer.tokens, len(self.members) - 1
        alike = [member for member in self.members[:row] if member.adapter is newcomer.adapter]
        if self._last_prompt:
            twin, length, logits = self._last_prompt
            if twin in alike and twin.tokens[:length] == tokens:
                self.cache.copy(self.members.index(twin), row, length)
                return length, logits
        # A row's newest token has not been read yet.
        lengths = {member: shared_length(member.tokens[:-1], tokens[:-1]) for member in alike}
        if not lengths or lengths[source := max(lengths, key=lengths.__getitem__)] < _WORTH_COPYING:
            return 0, None
        self.cache.copy(self.members.index(source), row, lengths[source])
        return lengths[source], None

    def step(self) -> torch.Tensor:
        self._make_room()
        self.stack.select_rows([member.adapter for member in self.members])
        newest = [member.tokens[-1:] for member in self.members]
        return self._forward(0, newest, [[len(member.tokens) - 1] for member in self.members])

    def leave(self, generation: Generation) -> None:
        row, last = self.members.index(generation), len(self.members) - 1
        self.members[row] = self.members[last]
        self.members.pop()
        if not self.members:
            self.clear()
            return
        self.cache.move(last, row)
        longest = _blocks(max(member.limit for member in self.members))
        if longest < self.cache.length or 4 * len(self.members) <= self.cache.rows:
            self.cache.reshape(len(self.members), min(longest, self.cache.length))

    def clear(self) -> None:
        self.members, self.cache, self._last_prompt = [], RowCache(), None


class PlainLane(Lane):
    """Slower, and takes any model or adapter that transformers and PEFT can run."""

    _caches: dict[Generation, Any]

    def __init__(self, tree: Any, stack: AdapterStack, device: torch.device, token_bytes: int) -> None:
        super().__init__(tree, stack, device, token_bytes)
        arguments = inspect.signature(tree.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    def footprint(self, members: Sequence[Generation]) -> int:
        return self._token_bytes * sum(member.limit for member in members)

    def _forward(self, generation: Generation) -> torch.Tensor:
        tree = generation.adapter.tree if generation.adapter else None
        if tree is None:
            tree = self._tree
            self.stack.select_one(generation.adapter)
        # No cache: this is the prompt, or the model keeps none and must read everything again.
        cache = self._caches.get(generation)
        tokens = generation.tokens if cache is None else generation.tokens[-1:]
        inputs = {"input_ids": torch.tensor([tokens], device=self._device), self._cache_name: cache}
        output = tree(**inputs, use_cache=True, **self._options)
        self._caches[generation] = output.get(self._cache_name)
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def join(self, generation: Generation) -> torch.Tensor | None:
        self.members.append(generation)
        return self._forward(generation)

    def step(self) -> torch.Tensor:
        return torch.cat([self._forward(member) for member in self.members])

    def leave(self, generation: Generation) -> None:
        self.members.remove(generation)
        self._caches.pop(generation, None)

    def clear(self) -> None:
        self.members, self._caches = [], {}
