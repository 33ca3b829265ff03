"""The keys and values of openings that were read before: system prompts and earlier turns."""

import array
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..models.kernels.records import BLOCK

Name = tuple[str, bytes]


def _names(weights: str, tokens: Sequence[int]) -> Iterator[Name]:
    """A block is named by the weights that read it and by every token up to its end, so it cannot go stale."""
    chain = hashlib.sha256()
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        chain.update(array.array("q", tokens[start : start + BLOCK]))
        yield weights, chain.digest()


class PrefixCache:
    def __init__(self, ask: Callable[[int], int]) -> None:
        """`ask` is given the bytes wanted in all, and returns those granted. It may call `clear`, as may any thread."""
        self._ask = ask
        self._blocks: OrderedDict[Name, torch.Tensor] = OrderedDict()
        self._lock = threading.Lock()
        self._clearings = 0
        self._gone: set[str] = set()

    def forget(self, weights: str) -> None:
        """At the next `keep`. It takes no lock, so a finalizer may call it."""
        self._gone.add(weights)

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._clearings += 1

    def find(self, weights: str, tokens: Sequence[int]) -> list[torch.Tensor]:
        """The blocks of the longest known opening. They must not be changed."""
        found = []
        with self._lock:
            for name in _names(weights, tokens):
                if name not in self._blocks:
                    break
                found.append(self._blocks[name])
        return found

    def keep(self, weights: str, tokens: Sequence[int], size: int, block: Callable[[int], torch.Tensor]) -> None:
        """`block` gives a block by its number, and each takes `size` bytes."""
        names = list(_names(weights, tokens))
        with self._lock:
            if gone := self._gone.copy():
                self._gone -= gone
                self._blocks = OrderedDict(item for item in self._blocks.items() if item[0][0] not in gone)
            wanted, clearings = len(self._blocks) + sum(name not in self._blocks for name in names), self._clearings
        room = self._ask(wanted * size) // size if names else wanted
        with self._lock:
            if clearings != self._clearings:
                return
            names = names[:room]
            new = [number for number, name in enumerate(names) if name not in self._blocks]
            for name in filter(self._blocks.__contains__, names):
                self._blocks.move_to_end(name)
            while len(self._blocks) + len(new) > room:
                self._blocks.popitem(last=False)
            self._blocks.update((names[number], block(number)) for number in new)
            # A text's end goes before its start, without which it could not be found.
            for name in reversed(names):
                self._blocks.move_to_end(name)
