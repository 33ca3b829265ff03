"""The interface between a trainer and the fast path."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from ...data.rendering import Example


class Scores(NamedTuple):
    log_probs: torch.Tensor
    """[labels] in float32, in reading order."""
    finish_backward: Callable[[], None] = lambda: None
    """Call after a backward pass through `log_probs`, and before the next forward, to get the gradient."""


class LogProbScorer(Protocol):
    @property
    def graph_bytes(self) -> int:
        """The memory that its CUDA graphs hold, which torch does not count as allocated."""

    def score(self, rows: Sequence[Example]) -> Scores:
        """Run the adapter that is in training, for a backward pass if torch's gradients are enabled."""

    def score_reference(self, rows: Sequence[Example]) -> torch.Tensor:
        """Return the log-probabilities under the weights that the stage began with."""
