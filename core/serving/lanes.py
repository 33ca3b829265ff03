"""A lane steps its requests. The plain one steps each alone, on transformers' own cache."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from .generation import Generation
from .stack import AdapterStack

Stepped = tuple[list[Generation], torch.Tensor]
"""Requests whose tokens have all been read, and the logits of each one's next."""


class Lane(ABC):
    members: list[Generation]
    read: dict[Generation, int]
    """How many of each member's tokens are in the cache."""
    suspects: list[Generation]
    """Who is in the pass that is under way, should it fail."""

    def __init__(self, token_bytes: int) -> None:
        self._token_bytes = token_bytes
        self.clear()

    @abstractmethod
    def footprint(self, members: Sequence[Generation]) -> int:
        """The most bytes that these members could come to take."""

    @abstractmethod
    def step(self) -> Stepped:
        """Read the newest token of each reply, and a part of the prompts that are waiting."""

    def unread(self, member: Generation) -> int:
        return len(member.tokens) - self.read[member]

    def join(self, generation: Generation) -> None:
        self.members.append(generation)
        self.read[generation] = 0

    def leave(self, generation: Generation) -> None:
        self.members.remove(generation)
        del self.read[generation]
        if not self.members:
            self.clear()

    def clear(self) -> None:
        """Drop every member and all their state."""
        self.members, self.read, self.suspects = [], {}, []


def gather(found: Sequence[Stepped]) -> Stepped:
    if len(found) < 2:
        return found[0] if found else ([], torch.empty(0, 0))
    return [member for members, _ in found for member in members], torch.cat([logits for _, logits in found])


class PlainLane(Lane):
    """Slower, and takes any model or adapter that transformers and PEFT can run."""

    _caches: dict[Generation, Any]

    def __init__(self, tree: Any, device: torch.device, token_bytes: int, chunk: int | None) -> None:
        """`chunk` is None for a model whose cache may not take a prompt in parts."""
        self._tree, self._device, self._chunk = tree, device, chunk
        self._stack = AdapterStack(tree, device)
        arguments = inspect.signature(tree.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        super().__init__(token_bytes)

    def footprint(self, members: Sequence[Generation]) -> int:
        return self._token_bytes * sum(member.limit for member in members)

    def _forward(self, member: Generation) -> torch.Tensor:
        self.suspects = [member]
        tree = member.adapter.tree if member.adapter else None
        if tree is None:
            tree = self._tree
            self._stack.select_one(member.adapter)
        # No cache: this is the prompt's start, or the model keeps none and must read everything again.
        cache = self._caches.get(member)
        start = 0 if cache is None else self.read[member]
        end = min(len(member.tokens), self.read[member] + (self._chunk or len(member.tokens)))
        inputs = {"input_ids": torch.tensor([member.tokens[start:end]], device=self._device), self._cache_name: cache}
        output = tree(**inputs, use_cache=True, **self._options)
        self._caches[member], self.read[member] = output.get(self._cache_name), end
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def step(self) -> Stepped:
        found = [([member], self._forward(member)) for member in self.members]
        return gather([([member], logits) for (member,), logits in found if not self.unread(member)])

    def leave(self, generation: Generation) -> None:
        self._caches.pop(generation, None)
        super().leave(generation)

    def clear(self) -> None:
        super().clear()
        self._caches = {}
        self._stack.clear()
