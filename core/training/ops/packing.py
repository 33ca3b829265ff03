"""Packs a batch into one sequence, in which a prefix that rows share appears once.

The rows form a tree, laid out depth first. So a token sees an earlier one exactly if it lies inside that one's branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...data.rendering import IGNORED, Example, shared_length


class Branch(NamedTuple):
    """The tokens that one row adds."""

    start: int
    end: int
    prefix: list[int]
    """The indices of the tokens before them."""


@dataclass
class Packing:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    subtree_end: list[int] = field(default_factory=list)
    """Each token's index after the last token that attends to it."""
    branches: list[Branch] = field(default_factory=list)
    predictions: dict[tuple[int, int], int] = field(default_factory=dict)
    """Each distinct place and label to be scored there, numbered."""
    answers: list[int] = field(default_factory=list)
    """The number of each label's prediction, in reading order."""

    def add(self, tokens: list[int], prefix: list[int]) -> list[int]:
        """Add the tokens that follow a row's prefix. Returns the indices of the whole row."""
        start, own = len(self.tokens), tokens[len(prefix) :]
        if own:
            self.tokens += own
            self.positions += range(len(prefix), len(tokens))
            self.subtree_end += [len(self.tokens)] * len(own)
            for place in prefix:
                self.subtree_end[place] = len(self.tokens)
            self.branches.append(Branch(start, len(self.tokens), prefix))
        return [*prefix, *range(start, len(self.tokens))]


def pack(examples: Sequence[Example]) -> Packing:
    """Lay rows out as a tree. Nothing predicts a row's first token, so its label is ignored."""
    wanted = [[(place, label) for place, label in enumerate(each.labels[1:]) if label != IGNORED] for each in examples]
    # Nothing depends on the tokens from the last label on.
    rows = [each.input_ids[: own[-1][0] + 1] if own else [] for each, own in zip(examples, wanted, strict=True)]
    packing, paths = Packing(), {}
    before: list[int] = []
    path: list[int] = []
    # Sorted, a row shares the most with the one before it.
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        path = paths[number] = packing.add(rows[number], path[: shared_length(before, rows[number])])
        before = rows[number]
    known = packing.predictions
    packing.answers = [
        known.setdefault((paths[number][place], label), len(known))
        for number, row in enumerate(wanted)
        for place, label in row
    ]
    return packing
