"""Measures rows in tokens, and fits them to a maximum length."""

import heapq
import itertools
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..common.errors import InvalidInputError
from ..common.operation import OperationContext
from .index import RowMeta
from .rendering import IGNORED, Example, Renderer
from .table import DatasetTable

TEXT_PIECE_TOKENS = 1024
"""The length into which raw text is divided, unless one is given."""
SAMPLE_ROWS = 3000
SAMPLE_BYTES = 8_000_000
LARGEST_ROWS = 20
_REMEMBERED = 8


class RowLength(NamedTuple):
    """Enough of a rendered row to tell what any `max_length` would do to it."""

    row: int
    sequences: tuple[tuple[int, int], ...] = ()
    """Each sequence's length, and the index of its first label."""
    is_text: bool = False
    refusal: str | None = None
    first_ends: tuple[int, ...] = ()
    """Where each sequence's first reply ends. If empty, where the sequence does."""

    @property
    def longest(self) -> int:
        return max((length for length, _ in self.sequences), default=0)

    def kept(self, max_length: int, *, truncation: bool = True) -> list[int]:
        """Return the lengths of the sequences that `fit` gives; at most, for one that loses its later turns."""
        if self.is_text:
            return [min(max_length, self.longest - start) for start in _piece_starts(self.longest, max_length)]
        if truncation:
            return [min(length, max_length) for length, first_label in self.sequences if first_label < max_length]
        lengths = [length for length, _ in self.sequences]
        ends = self.first_ends or lengths
        return [min(length, max_length) for length, end in zip(lengths, ends, strict=True) if end <= max_length]

    def is_cut(self, max_length: int) -> bool:
        return self.longest > max_length and not self.is_text


def _piece_starts(length: int, max_length: int) -> range:
    # Pieces overlap by a token, since the first of each is never predicted.
    return range(0, length - 1, max_length - 1)


def fit(examples: list[Example], max_length: int, is_text: bool, *, truncation: bool = True) -> list[Example]:
    """Fit a row's sequences to a length, and drop those that are left with nothing to learn.

    Raw text is divided, so none is lost. A conversation is cut; without `truncation`, only after a whole reply.
    """
    if not is_text or not examples:
        cut = (example.part(0, max_length if truncation else last_end(example, max_length)) for example in examples)
        return [example for example in cut if any(label != IGNORED for label in example.labels)]
    (whole,) = examples
    pieces = (whole.part(start, max_length) for start in _piece_starts(len(whole.input_ids), max_length))
    return [Example(piece.input_ids, [IGNORED, *piece.labels[1:]]) for piece in pieces]


def last_end(example: Example, max_length: int) -> int:
    """Return where the last reply that is whole within `max_length` ends, or 0."""
    labels = example.labels
    if len(labels) <= max_length:
        return len(labels)
    return next((end for end in range(max_length, 0, -1) if labels[end] == IGNORED != labels[end - 1]), 0)


def _first_end(example: Example, first_label: int) -> int:
    rest = example.labels[first_label:]
    return first_label + (rest.index(IGNORED) if IGNORED in rest else len(rest))


def render(
    table: DatasetTable, rows: Sequence[RowMeta], renderer: Renderer, system_prompt: str, task: OperationContext
) -> Iterator[tuple[RowLength, list[Example]]]:
    is_text = table.kind == "text"
    for row, content in zip(rows, table.contents([row.position for row in rows]), strict=True):
        task.check()
        try:
            examples = renderer.row(content, system_prompt)
        except InvalidInputError as error:
            yield RowLength(row.row, refusal=str(error)), []
            continue
        sizes = tuple(map(measure, examples))
        ends = tuple(_first_end(example, first) for example, (_, first) in zip(examples, sizes, strict=True))
        yield RowLength(row.row, sizes, is_text, first_ends=ends), examples


def measure(example: Example) -> tuple[int, int]:
    """Return an example's length, and the index of its first label."""
    labelled = (place for place, label in enumerate(example.labels) if label != IGNORED)
    return len(example.input_ids), next(labelled, len(example.input_ids))


@dataclass(frozen=True)
class Measured:
    """The lengths of some of a table's rows, by position."""

    sample: dict[int, RowLength]
    largest: dict[int, RowLength]
    """Rows outside the sample with the most text, which set a batch's memory."""


class LengthEstimator:
    """Measures a table, or a seeded sample of a large one. Results are cached, as a form asks at every change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[tuple[DatasetTable, Renderer, str], Measured] = {}

    def measure(self, table: DatasetTable, renderer: Renderer, system_prompt: str, task: OperationContext) -> Measured:
        key = (table, renderer, system_prompt)

        def lengths(rows: list[RowMeta]) -> dict[int, RowLength]:
            rendered = render(table, rows, renderer, system_prompt, task)
            return {row.position: length for row, (length, _) in zip(rows, rendered, strict=True)}

        with self._lock:
            if key not in self._known:
                sample, largest = map(lengths, _choose(table.row_metas()))
                self._known = dict([*self._known.items(), (key, Measured(sample, largest))][-_REMEMBERED:])
            return self._known[key]


def _choose(rows: list[RowMeta]) -> tuple[list[RowMeta], list[RowMeta]]:
    def within_budget(candidates: list[RowMeta]) -> list[RowMeta]:
        sizes_before = itertools.accumulate((row.size for row in candidates), initial=0)
        return sorted(row for row, before in zip(candidates, sizes_before, strict=False) if before <= SAMPLE_BYTES)

    sample = within_budget(random.Random(0).sample(rows, min(len(rows), SAMPLE_ROWS)))
    largest = heapq.nlargest(LARGEST_ROWS, rows, key=lambda row: row.size)
    return sample, within_budget([row for row in largest if row not in sample])
