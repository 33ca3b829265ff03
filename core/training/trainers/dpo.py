"""Direct preference optimization. A pair's reference log-probabilities are worked out once, when first needed."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from trl import DPOConfig, DPOTrainer

from ...data.rendering import IGNORED, Example
from ...schema.recipe import Recipe
from ..ops import losses
from ..ops.scorer import LogProbScorer
from ..planning.tokenizing import Pair
from ..protocols import StageContext
from .batches import labelled, padded
from .log_probs import LogProbMixin
from .mixin import MicroBatch

_REFERENCE = "reference.safetensors"


class Dpo(LogProbMixin, DPOTrainer):  # type: ignore[misc]
    config = DPOConfig
    logged = (("margin", "rewards/margins"), ("accuracy", "rewards/accuracies"))

    @staticmethod
    def options(recipe: Recipe) -> dict[str, Any]:
        return {"beta": recipe.beta, "max_length": None, "disable_dropout": not recipe.lora_dropout}

    def __init__(self, context: StageContext, **arguments: Any) -> None:
        super().__init__(context, **arguments)
        # Only now: TRL would go through all the data before the first step, and again on every resume.
        self.precompute_ref_logps = True
        pairs = [*self.stage_data.training, *self.stage_data.validation]
        self._places = {id(pair): place for place, pair in enumerate(pairs)}
        self._reference = torch.full((len(self._places), 2), torch.nan, device=self.args.device)
        self._known: set[int] = set()
        """The filled rows of `_reference`, kept here so that the device need not be read."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _batch(self, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
        batch = padded([*(pair.chosen for pair in pairs), *(pair.rejected for pair in pairs)], self.args.device)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch

    def _sums(self, pairs: Sequence[Pair], log_probs: torch.Tensor) -> torch.Tensor:
        """Add the fast path's log-probabilities up into [pairs, 2]."""
        counts = [labelled(row) for pair in pairs for row in self.examples(pair)]
        owners = self.device.upload(np.arange(len(counts)).repeat(counts))
        return log_probs.new_zeros(len(counts)).index_add(0, owners, log_probs).view(-1, 2)

    def _score_reference(self, pairs: Sequence[Pair]) -> torch.Tensor:
        if self.scorer:
            return self._sums(
                pairs, self.scorer.score_reference([row for pair in pairs for row in self.examples(pair)])
            )
        return torch.stack(self.compute_ref_log_probs(self.model, self._batch(pairs)), dim=1).float()

    def _reference_of(self, pairs: Sequence[Pair]) -> torch.Tensor:
        places = [self._places[id(pair)] for pair in pairs]
        if new := {place: pair for place, pair in zip(places, pairs, strict=True) if place not in self._known}:
            scored = self._score_reference(list(new.values()))
            self._reference.index_copy_(0, self.device.upload(np.array(list(new))), scored)
            self._known.update(new)
        return self._reference.index_select(0, self.device.upload(np.array(places)))

    def micro_batches(self, rows: Sequence[Pair]) -> Iterator[MicroBatch]:
        self.tokens += sum(len(pair.chosen.input_ids) + len(pair.rejected.input_ids) for pair in rows)
        for items in self.split_shard(sorted(rows, key=lambda pair: pair.chosen.input_ids)):
            yield items, len(items) / len(rows)

    def examples(self, pair: Pair) -> Sequence[Example]:
        return pair.chosen, pair.rejected

    def trl_inputs(self, items: Sequence[Pair]) -> dict[str, Any]:
        chosen, rejected = self._reference_of(items).T
        return self._batch(items) | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def packed_loss(self, items: Sequence[Pair], _scorer: LogProbScorer) -> Callable[[torch.Tensor], losses.Figures]:
        reference = self._reference_of(items)
        return lambda log_probs: losses.dpo(self._sums(items, log_probs), reference, self.beta)

    def _merge_references(self, table: torch.Tensor) -> None:
        """Fill the places that this worker has not scored from another table."""
        self._reference = table.to(self._reference).where(self._reference.isnan(), self._reference)
        self._known = set((~self._reference[:, 0].isnan()).nonzero()[:, 0].tolist())

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        super().save_model(output_dir)
        for theirs in self.context.process_group.all_gather(self._reference.cpu):
            self._merge_references(theirs)
        # Worked out again beside other pairs, they would be rounded otherwise.
        save_file({"log_probs": self._reference.cpu()}, Path(output_dir, _REFERENCE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, _model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint)
        table = load_file(Path(resume_from_checkpoint, _REFERENCE))["log_probs"]
        # An earlier release may have chosen other pairs, and these are then worked out again.
        if table.shape == self._reference.shape:
            self._merge_references(table)
