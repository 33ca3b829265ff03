"""Detects divergence, overfitting, flat rewards and cut-off completions in a stage's metrics."""

from collections import deque
from collections.abc import Iterator
from statistics import fmean

from ..schema.recipe import Method
from ..schema.training import Finding, Metric
from .findings import warning

_SPAN = 10
"""Steps averaged for each test, as single steps are noisy."""
_LEAST_RISE = 0.01


class AnomalyDetector:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._recent: deque[Metric] = deque(maxlen=_SPAN)
        self._first_loss: float | None = None
        self._best: tuple[float, float, int] | None = None
        """The lowest validation loss, the training loss then, and the step."""

    def _mean(self, figure: str) -> float:
        return fmean(getattr(metric, figure) or 0 for metric in self._recent)

    @property
    def has_diverged(self) -> bool:
        """Tell whether the recent loss is far above the first step's. GRPO's loss says nothing."""
        first = self._first_loss
        return self._method != "grpo" and first is not None and self._mean("loss") > 1.5 * first + 0.3

    def step(self, metric: Metric) -> Iterator[Finding]:
        self._recent.append(metric)
        if self._first_loss is None:
            self._first_loss = metric.loss
        if len(self._recent) < _SPAN:
            return
        if self._method == "grpo":
            yield from self._rollouts(metric.step)
        elif self.has_diverged:
            loss = self._mean("loss")
            message = (
                f"The run is diverging: by step {metric.step} the loss rose from {self._first_loss:.3g} to {loss:.3g}."
            )
            yield warning("diverging", message, "Cancel it, and train again with a lower learning rate.")

    def _rollouts(self, step: int) -> Iterator[Finding]:
        if (kl := self._mean("kl")) > 2:
            message = f"The run may be diverging: by step {step} the model is far from its start (KL {kl:.3g})."
            yield warning("diverging", message, "Read some rollouts. If they are poor, lower the rate or raise beta.")
        if self._mean("flat_share") >= 0.9:
            message = (
                f"The rewards are flat: by step {step} nearly every group's answers score the same "
                f"({self._mean('reward'):.3g} on average), which teaches nothing."
            )
            fix = "If that is the best score, the task is learned. If not, warm up with SFT or give partial credit."
            yield warning("flat_rewards", message, fix)
        if self._mean("cut_off_share") >= 0.9:
            message = f"By step {step} nearly every completion is cut off before it ends."
            yield warning("cut_off", message, "Raise max_completion_length, or ask for shorter answers.")

    def is_best(self, metric: Metric) -> bool:
        """Tell whether this is the lowest validation loss so far, which shows an earlier rise to have been noise."""
        return self._best is not None and self._best[2] == metric.step

    def validated(self, metric: Metric) -> Iterator[Finding]:
        if metric.eval_loss is None:
            return
        if self._best is None or metric.eval_loss < self._best[0]:
            self._best = (metric.eval_loss, self._mean("loss"), metric.step)
        lowest, training, step = self._best
        # A training loss that is next to nothing already can only wander.
        has_fallen = self._mean("loss") < max(training, lowest / 2)
        if metric.eval_loss > max(1.1 * lowest, lowest + _LEAST_RISE) and has_fallen:
            message = (
                f"The run is overfitting: the training loss is low, but since step {step} "
                f"the validation loss has risen from {lowest:.3g} to {metric.eval_loss:.3g}."
            )
            yield warning(
                "overfitting", message, f"The later steps may be wasted: train for about {step}, or on more data."
            )
