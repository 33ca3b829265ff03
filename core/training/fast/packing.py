"""A padded batch as one sequence, in which what rows open with alike appears once.

The rows form a tree, laid out depth first. So a token sees an earlier one exactly if it lies inside that one's branch.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...data.rendering import IGNORED, shared_length


class Branch(NamedTuple):
    """The tokens that one row adds."""

    start: int
    end: int
    trunk: list[int]
    """The places of the tokens before them."""


@dataclass
class Packing:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    reach: list[int] = field(default_factory=list)
    """For each token, the place after the last one that sees it."""
    branches: list[Branch] = field(default_factory=list)
    predictions: dict[tuple[int, int], int] = field(default_factory=dict)
    """Each distinct place and label to be scored there, numbered."""
    answers: list[int] = field(default_factory=list)
    """For each label of the batch, in reading order, the number of its prediction."""

    def add(self, tokens: list[int], trunk: list[int]) -> list[int]:
        """Returns the places of the whole row."""
        start, own = len(self.tokens), tokens[len(trunk) :]
        if own:
            self.tokens += own
            self.positions += range(len(trunk), len(tokens))
            self.reach += [len(self.tokens)] * len(own)
            for place in trunk:
                self.reach[place] = len(self.tokens)
            self.branches.append(Branch(start, len(self.tokens), trunk))
        return [*trunk, *range(start, len(self.tokens))]


def pack(input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> Packing:
    """Padding may be on either side. Nothing predicts a row's first token, so its label must be ignored."""
    rows, wanted = [], []
    for ids, present, marks in zip(input_ids.tolist(), attention_mask.tolist(), labels.tolist(), strict=True):
        real = [(token, mark) for token, kept, mark in zip(ids, present, marks, strict=True) if kept]
        wanted.append([(place, mark) for place, (_, mark) in enumerate(real[1:]) if mark != IGNORED])
        # Nothing depends on the tokens from the last label on.
        rows.append([token for token, _ in real[: wanted[-1][-1][0] + 1]] if wanted[-1] else [])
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
