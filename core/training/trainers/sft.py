"""Supervised fine-tuning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from trl import SFTConfig, SFTTrainer

from ...data.rendering import Example
from ...schema.recipe import Recipe
from ..ops import losses
from ..ops.scorer import LogProbScorer
from .batches import labelled, padded
from .mixin import Part, TrainerMixin


class Sft(TrainerMixin, SFTTrainer):  # type: ignore[misc]
    config = SFTConfig

    @staticmethod
    def options(_: Recipe) -> dict[str, Any]:
        return {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}

    def parts(self, rows: Sequence[Example]) -> Iterator[Part]:
        total = sum(map(labelled, rows))
        self.tokens += sum(len(row.input_ids) for row in rows)
        # Sorted, rows that open alike fall in the same micro-batch.
        for piece in self.pieces(sorted(rows, key=lambda row: row.input_ids)):
            yield piece, sum(map(labelled, piece)) / total

    def examples(self, row: Example) -> Sequence[Example]:
        return [row]

    def trl_inputs(self, piece: Sequence[Example]) -> dict[str, Any]:
        return padded(piece, self.args.device)

    def packed_loss(
        self, _piece: Sequence[Example], _scorer: LogProbScorer
    ) -> Callable[[torch.Tensor], losses.Figures]:
        return losses.sft
