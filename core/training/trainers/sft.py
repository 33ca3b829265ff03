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
from .log_probs import LogProbMixin
from .mixin import MicroBatch


class Sft(LogProbMixin, SFTTrainer):  # type: ignore[misc]
    config = SFTConfig

    @staticmethod
    def options(_: Recipe) -> dict[str, Any]:
        return {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}

    def micro_batches(self, rows: Sequence[Example]) -> Iterator[MicroBatch]:
        total = sum(map(labelled, rows))
        self.tokens += sum(len(row.input_ids) for row in rows)
        # Sorted, rows that share a prefix fall in the same micro-batch.
        for items in self.split_shard(sorted(rows, key=lambda row: row.input_ids)):
            yield items, sum(map(labelled, items)) / total

    def examples(self, row: Example) -> Sequence[Example]:
        return [row]

    def trl_inputs(self, items: Sequence[Example]) -> dict[str, Any]:
        return padded(items, self.args.device)

    def packed_loss(
        self, _items: Sequence[Example], _scorer: LogProbScorer
    ) -> Callable[[torch.Tensor], losses.Figures]:
        return losses.sft
