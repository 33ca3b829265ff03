"""The forward pass of the methods whose loss needs only the labels' log-probabilities: SFT, DPO and GRPO."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..ops.losses import Figures
from ..ops.scorer import LogProbScorer
from .mixin import TrainerMixin


class LogProbMixin(TrainerMixin):
    """Takes the loss from the fast path's scorer if the stage has one, and else from TRL."""

    _metrics: Any
    logged: tuple[tuple[str, str], ...] = ()
    """A `Metric`'s fields that TRL works out for each micro-batch, and TRL's names for them."""

    @abstractmethod
    def trl_inputs(self, items: Sequence[Any], /) -> dict[str, Any]:
        """Return a micro-batch as TRL's `compute_loss` takes it."""

    @abstractmethod
    def packed_loss(self, items: Sequence[Any], scorer: LogProbScorer, /) -> Callable[[torch.Tensor], Figures]:
        """Do what a micro-batch's loss needs before the forward pass. Returns the loss, given the log-probabilities."""

    def forward(self, items: Sequence[Any]) -> tuple[Mapping[str, Any], Callable[[], None]]:
        if self.scorer:
            loss_of = self.packed_loss(items, self.scorer)
            log_probs, finish_backward = self.scorer.score([row for item in items for row in self.examples(item)])
            return loss_of(log_probs), finish_backward
        logged = self._metrics["train" if self.model.training else "eval"]
        loss = self.compute_loss(self.model, self.trl_inputs(items))  # type: ignore[attr-defined]
        figures = {"loss": loss, **{name: logged[key][-1] for name, key in self.logged if logged[key]}}
        logged.clear()
        return figures, lambda: None
