"""One step's work, flat: the tokens of all its sequences, one after another."""

from array import array
from typing import TYPE_CHECKING

from .sequence import Sequence

if TYPE_CHECKING:
    from ..models.adapters import Adapter


class ForwardBatch:
    """Sequences with one token come first, and each of those is sampled. Prompt chunks follow."""

    def __init__(self, decodes: list[Sequence], chunks: dict[Sequence, int]) -> None:
        self.sequences = [*decodes, *chunks]
        self.num_decodes = len(decodes)
        self.adapters: list[Adapter | None] = [sequence.adapter for sequence in self.sequences]
        self.block_tables: list[array[int]] = [sequence.block_table for sequence in self.sequences]
        self.input_ids = [each.tokens[-1] if each.in_flight is None else -1 - each.in_flight for each in decodes]
        """-1 - i stands for the token in row i of the previous step's samples, which are still on the device."""
        self.positions = [sequence.num_computed_tokens for sequence in decodes]
        self.cu_seqlens = list(range(len(decodes) + 1))
        """Sequence i has the tokens from entry i up to entry i + 1."""
        self.sampled = list(decodes)
        """The sequences that get a token from this step."""
        self.logit_rows = list(range(len(decodes)))
        """The place of each sampled sequence's last token."""
        for sequence, count in chunks.items():
            start = sequence.num_computed_tokens
            self.input_ids += sequence.tokens[start : start + count]
            self.positions += range(start, start + count)
            self.cu_seqlens.append(len(self.input_ids))
            if count == sequence.num_pending_tokens:
                self.sampled.append(sequence)
                self.logit_rows.append(len(self.input_ids) - 1)

    @property
    def num_tokens(self) -> int:
        return len(self.input_ids)

    def rows(self, number: int) -> range:
        """Return the places of one sequence's tokens."""
        return range(self.cu_seqlens[number], self.cu_seqlens[number + 1])
