"""Varies the texts of a few labelled rows at every step, so that a model cannot just learn them by heart."""

import random
from collections import defaultdict
from collections.abc import Sequence

from ..data.lengths import measure
from ..data.rendering import IGNORED, Example, shared_prefix

_UNCHANGED, _JOINED, _DROPPED = 0.2, 0.5, 0.25
"""The share of rows that are left alone; of the others, that end in another text of their label; of tokens dropped."""


class Augmenter:
    """Changes only what lies between the tokens that all prompts begin with and those that they all end with."""

    def __init__(self, rows: Sequence[Example]) -> None:
        prompts = [row.input_ids[: measure(row)[1]] for row in rows]
        self._start = len(shared_prefix(prompts))
        self._end = len(shared_prefix([prompt[self._start :][::-1] for prompt in prompts]))
        self._by_reply = defaultdict(list)
        for row in rows:
            first = measure(row)[1]
            self._by_reply[tuple(row.input_ids[first:])].append(row.input_ids[self._start : first - self._end])

    def vary(self, row: Example, dice: random.Random) -> Example:
        if dice.random() < _UNCHANGED:
            return row
        first = measure(row)[1]
        text = own = row.input_ids[self._start : first - self._end]
        if dice.random() < _JOINED:
            other = dice.choice(self._by_reply[tuple(row.input_ids[first:])])
            text = own[: dice.randint(len(own) // 3, len(own))] + other[dice.randint(0, 2 * len(other) // 3) :]
        # No longer than it was, as the memory is planned for that.
        text = [token for token in text if dice.random() >= _DROPPED][: len(own)] or own
        prompt = row.input_ids[: self._start] + text + row.input_ids[first - self._end : first]
        return Example(prompt + row.input_ids[first:], [IGNORED] * len(prompt) + row.labels[first:])
