"""Compares texts by their character trigrams, which works in any language and survives a typing mistake."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schema.data import Content
from .index import asked_in, folded

NEAR = 0.75
"""The Jaccard similarity from which two texts are near-duplicates."""
BITS = 24
_CHARACTERS = 1000
"""So many are compared from each end of a long text."""
_TEXTS_AT_ONCE = 5000
_FEWEST_FOR_BOILERPLATE = 20
_BANDS, _BAND = 16, 4
"""MinHash: a pair at `NEAR` shares one of the bands 99.8% of the time."""


def text_of(content: Content) -> str:
    """Return the text by which a row is compared: what its user asks, folded."""
    text = folded(asked_in(content))
    return text if len(text) <= 2 * _CHARACTERS else text[:_CHARACTERS] + text[-_CHARACTERS:]


class Trigrams(NamedTuple):
    """Each text's distinct trigrams, hashed to `BITS` bits, as a sparse matrix."""

    rows: NDArray[np.int32]
    grams: NDArray[np.uint32]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Trigrams":
        rows, grams = [np.zeros(0, np.int32)], [np.zeros(0, np.uint32)]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            padded = [f" {text} " for text in texts[start : start + _TEXTS_AT_ONCE]]
            codes = np.frombuffer("".join(padded).encode("utf-32-le"), np.uint32).astype(np.uint64)
            owner = np.arange(start, start + len(padded), dtype=np.uint64).repeat(list(map(len, padded)))
            hashed = ((codes[:-2] << 42 | codes[1:-1] << 21 | codes[2:]) * np.uint64(0x9E3779B97F4A7C15)) >> 64 - BITS
            pairs = np.sort((owner[2:] << BITS | hashed)[owner[:-2] == owner[2:]])
            pairs = pairs[np.diff(pairs, append=np.uint64(2**63)) != 0]
            rows.append((pairs >> BITS).astype(np.int32))
            grams.append((pairs & (1 << BITS) - 1).astype(np.uint32))
        return cls(np.concatenate(rows), np.concatenate(grams))

    def frequencies(self) -> NDArray[np.int64]:
        """Return, for each entry, the number of texts that have its trigram."""
        _, inverse, counts = np.unique(self.grams, return_inverse=True, return_counts=True)
        return counts[inverse]


def near_duplicates(texts: Sequence[str], check: Callable[[], None] = lambda: None) -> list[tuple[int, int]]:
    """Return pairs of near-duplicates' indexes, the earlier first. A text may be linked to another through a third.

    What over half of the texts have in common, such as an instruction, is not counted.
    """
    rows, grams = found = Trigrams.of(texts)
    if len(texts) >= _FEWEST_FOR_BOILERPLATE:
        telling = found.frequencies() <= len(texts) / 2
        rows, grams = rows[telling], grams[telling]
    owners, starts = np.unique(rows, return_index=True)
    if len(owners) < 2:
        return []
    signatures = np.empty((len(owners), _BANDS * _BAND), np.uint32)
    for column, factor in enumerate(np.random.default_rng(0).integers(2**32, size=_BANDS * _BAND, dtype=np.uint32)):
        check()
        signatures[:, column] = np.minimum.reduceat((grams ^ factor) * (factor | 1), starts)
    candidates: set[tuple[int, int]] = set()
    for band in np.split(signatures, _BANDS, axis=1):
        order = np.lexsort(band.T)
        together = (band[order[1:]] == band[order[:-1]]).all(axis=1)
        first, second = order[:-1][together], order[1:][together]
        likely = (signatures[first] == signatures[second]).mean(axis=1) > NEAR - 0.2
        candidates.update(zip(first[likely].tolist(), second[likely].tolist(), strict=True))
    ends, pairs = [*starts[1:], len(grams)], []
    for pair in sorted(candidates):
        check()
        one, other = (set(grams[starts[place] : ends[place]].tolist()) for place in pair)
        if len(one & other) >= NEAR * len(one | other):
            pairs.append((int(owners[pair[0]]), int(owners[pair[1]])))
    return pairs


def most_similar(query: str, texts: Callable[[], Iterable[str]], count: int) -> list[tuple[int, float]]:
    """Return the indexes of the texts most like a query, each with its similarity from 0 to 1.

    A rare trigram counts for more. `texts` is called twice, so that they need not be held.
    """

    def trigrams(text: str) -> set[str]:
        return {f" {text} "[start : start + 3] for start in range(len(text))}

    wanted, frequency, total = trigrams(query), Counter[str](), 0
    for text in texts():
        frequency.update(trigrams(text))
        total += 1
    weight = {gram: math.log((total + 2) / (frequency[gram] + 1)) ** 2 for gram in frequency.keys() | wanted}
    own = sum(map(weight.__getitem__, wanted))

    def cosine(text: str) -> float:
        shared = sum(map(weight.__getitem__, (grams := trigrams(text)) & wanted))
        return shared and shared / math.sqrt(own * sum(map(weight.__getitem__, grams)))

    best = heapq.nlargest(count, enumerate(map(cosine, texts())), key=lambda scored: scored[1])
    return [scored for scored in best if scored[1]]
