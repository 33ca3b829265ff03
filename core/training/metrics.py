"""Writes a running stage's metrics, rollouts and warnings to its run. Steps here are the stage's own, from 1."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from ..common.errors import GreenroomError
from ..rollouts.types import why_unscored
from ..schema.names import BASE
from ..schema.training import REGRESSED, Finding, Metric, Rollout, Run
from ..store.tables.runs import RunStore
from .anomalies import AnomalyDetector
from .best_step import ChosenStep, Evaluation
from .findings import warning, warnings_in

_MOST_AVERAGED = 100
_VALIDATED = ("eval_loss", "eval_reward")


class MetricsLogger:
    def __init__(self, runs: RunStore, run: Run, stage: int) -> None:
        self._runs = runs
        self._run = run.run
        self._stage = stage
        self._total_steps = run.total_steps
        summary = run.stages[stage - 1]
        self._before = summary.first_step - 1
        self._method, self._detector = summary.method, AnomalyDetector(summary.method)
        self._episodes = self._failed = 0
        self._before_any_step = 0, 0
        self._is_continued = stage > 1 or run.recipe.start_from is not None
        self._last_step, self._is_refit = summary.steps, summary.refit
        self._start = (run.recipe.start_from or BASE) if len(run.recipe.in_stages()) == 1 else None
        self._durations: deque[float] = deque(maxlen=20)
        self._recent: deque[Metric] = deque(maxlen=min(_MOST_AVERAGED, math.ceil(summary.steps / 10)))

    def in_run(self, step: int) -> int:
        return self._before + step

    def log(self, text: str) -> None:
        self._runs.log(self._run, text)

    def update(self, **changes: Any) -> None:
        self._runs.update(self._run, **changes)

    def warn(self, findings: Iterable[Finding]) -> None:
        """Add findings, each code once in a run."""
        for finding in findings:
            if all(known.code != finding.code for known in self._runs.get(self._run).findings):
                self.restate(finding)

    def restate(self, finding: Finding) -> None:
        """Add a finding, in place of any other with its code."""
        self.log(str(finding))
        self._set_findings(finding.code, finding)

    def _set_findings(self, code: str, *new: Finding) -> None:
        before = self._runs.get(self._run).findings
        if (findings := [*(known for known in before if known.code != code), *new]) != before:
            self._runs.update(self._run, findings=findings, warnings=warnings_in(findings))

    def damaged(self, step: int, moved: str) -> None:
        message = f"The checkpoint of step {self.in_run(step)} is damaged, so its steps are done again."
        self.restate(warning("damaged_checkpoint", message, f"It has been moved to {moved}."))

    def start_after(self, step: int) -> None:
        """Drop the metrics after `step`, and rebuild the state from the rest. Called again whenever workers restart."""
        self._runs.rewind(self._run, self.in_run(step))
        self._detector, self._episodes, self._failed = AnomalyDetector(self._method), 0, 0
        self._recent.clear()
        self._before_any_step = 0, 0
        for metric in self._runs.detail(self._run).metrics if self.in_run(step) else ():
            self._episodes += metric.episodes or 0
            self._failed += metric.failed_episodes or 0
            if metric.stage == self._stage:
                self._recent.append(metric)
                self.warn(self._detector.step(metric))
                self._watch_validation(metric)

    def is_validated(self) -> bool:
        """Tell whether the newest step has been validated."""
        return bool(self._recent) and any(getattr(self._recent[-1], name) is not None for name in _VALIDATED)

    def step(self, step: int, figures: dict[str, Any], seconds: float) -> None:
        self._durations.append(seconds)
        metric = Metric(step=self.in_run(step), stage=self._stage, time=time.time(), **figures)
        if step == 1 and any(self._before_any_step):
            _add_episodes(metric, *self._before_any_step)
        self._recent.append(metric)
        changes: dict[str, Any] = {"eta_seconds": fmean(self._durations) * (self._total_steps - metric.step)}
        changes |= self._count(metric.episodes or 0, metric.failed_episodes or 0)
        if metric.rewards:
            changes["reward_averages"] = self._averages()
        self._runs.add_metric(self._run, metric, **changes)
        self.warn(self._detector.step(metric))

    def _count(self, episodes: int, failed: int) -> dict[str, int]:
        self._episodes, self._failed = self._episodes + episodes, self._failed + failed
        return {"episodes": self._episodes, "failed_episodes": self._failed}

    def count_validation(self, episodes: int, failed: int) -> None:
        """Add a validation's episodes to the newest step's; those of the starting weights, to the first step's."""
        if not self._recent:
            self._before_any_step = episodes, failed
            return
        _add_episodes(metric := self._recent[-1], episodes, failed)
        self._runs.add_metric(self._run, metric, **self._count(episodes, failed))

    def _averages(self) -> dict[str, float]:
        names = dict.fromkeys(name for metric in self._recent for name in metric.rewards)
        return {name: fmean(m.rewards[name].mean for m in self._recent if name in m.rewards) for name in names}

    def validated(self, step: int, evaluation: Evaluation) -> None:
        if not evaluation.figures:
            return
        self.log(f"{f'Step {self.in_run(step)}' if step else 'Before training'}: validation {evaluation.describe()}.")
        if not step and self._start:
            self.update(baselines={self._start: evaluation.reported} | self._runs.get(self._run).baselines)
        if not step or not self._recent:
            return
        metric = self._recent[-1] = self._recent[-1].model_copy(update=evaluation.figures)
        self._runs.add_metric(self._run, metric, eval_loss=evaluation.loss, score=evaluation.reported)
        self._watch_validation(metric)

    def _watch_validation(self, metric: Metric) -> None:
        self.warn(self._detector.validated(metric))
        if self._detector.is_best(metric):
            self._set_findings("overfitting")

    def rollouts(self, rollouts: Sequence[Rollout]) -> None:
        self._runs.add_rollouts(self._run, rollouts)
        if errors := list(filter(None, map(why_unscored, rollouts))):
            self.log(f"Step {rollouts[0].step}: {len(errors)} of {len(rollouts)} episodes have no score. {errors[0]}")
            message = (
                f"Some episodes failed or went unjudged, and were left out. At step {rollouts[0].step}: {errors[0]}"
            )
            self.warn([warning("failed_episodes", message, "")])

    def rewards_by_step(self) -> dict[int, list[list[float | None]]]:
        """Return the rewards of the stage's recorded steps, group by group."""
        found = self._runs.rewards(self._run, after=self._before)
        return {step - self._before: groups for step, groups in found.items()}

    def finish(self, choice: ChosenStep) -> None:
        kept, step = choice.evaluation, self.in_run(choice.step)
        if not self._is_refit:
            self.update(best_step=step, eval_loss=kept.loss, score=kept.reported)
        if self._recent and (last := self._recent[-1].step) < self.in_run(self._last_step):
            self.log(f"It stopped early at step {last}, as its evaluations had stopped improving.")
        if not choice.is_last:
            self.log(f"Step {step} validated best ({kept.describe()}), so its weights are kept, and not the last ones.")
        if choice.start and choice.is_worse_than_start:
            start = "the weights that it started from" if self._is_continued else "the base"
            message = (
                f"On its held-out rows it is worse than {start}: {kept.describe()}, against {choice.start.describe()}."
            )
            self.restate(warning(REGRESSED, message, "Check the data, or train with a lower learning rate."))
        elif not kept.figures and self._detector.has_diverged:
            message = "Its training loss ended far above where it began, and no rows were held out to check it on."
            self.restate(warning(REGRESSED, message, "Train again with a lower learning rate."))
        if averages := self._averages():
            shown = ", ".join(f"{name} {value:.3f}" for name, value in averages.items())
            self.log(f"Average rewards from step {self._recent[0].step} on: {shown}.")


def _add_episodes(metric: Metric, episodes: int, failed: int) -> None:
    metric.episodes, metric.failed_episodes = (metric.episodes or 0) + episodes, (metric.failed_episodes or 0) + failed


def require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise GreenroomError(f"The {what} became {value} at step {step}. Lower the learning rate and train again.")
