"""A running stage's figures, written to its run as they come. Steps here are the stage's own, from 1."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from ..rollouts.experience import why_unscored
from ..schema.errors import GreenroomError
from ..schema.training import Finding, Metric, Rollout, Run
from ..store.runs import RunStore
from .findings import warning, warnings_in
from .watch import Watch

_MOST_AVERAGED = 100
_VALIDATED = {"eval_loss": "loss", "eval_accuracy": "accuracy", "eval_reward": "reward"}


class Recorder:
    def __init__(self, runs: RunStore, run: Run, stage: int) -> None:
        self._runs = runs
        self._run = run.run
        self._stage = stage
        self._total_steps = run.total_steps
        summary = run.stages[stage - 1]
        self._before = summary.first_step - 1
        self._method, self._watch = summary.method, Watch(summary.method)
        self._episodes = self._failed = 0
        self._durations: deque[float] = deque(maxlen=20)
        self._recent: deque[Metric] = deque(maxlen=min(_MOST_AVERAGED, math.ceil(summary.steps / 10)))

    def in_run(self, step: int) -> int:
        return self._before + step

    def log(self, text: str) -> None:
        self._runs.log(self._run, text)

    def update(self, **changes: Any) -> None:
        self._runs.update(self._run, **changes)

    def warn(self, findings: Iterable[Finding]) -> None:
        """Each kind once in a run."""
        for finding in findings:
            if all(known.code != finding.code for known in self._runs.get(self._run).findings):
                self.restate(finding)

    def restate(self, finding: Finding) -> None:
        """In place of any other of its kind."""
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
        """Again whenever workers start again."""
        self._runs.rewind(self._run, self.in_run(step))
        self._watch, self._episodes, self._failed = Watch(self._method), 0, 0
        self._recent.clear()
        for metric in self._runs.detail(self._run).metrics if self.in_run(step) else ():
            self._episodes += metric.episodes or 0
            self._failed += metric.failed_episodes or 0
            if metric.stage == self._stage:
                self._recent.append(metric)
                self.warn(self._watch.step(metric))
                self._watch_validation(metric)

    def is_validated(self) -> bool:
        """Whether the newest step has been."""
        return bool(self._recent) and any(getattr(self._recent[-1], name) is not None for name in _VALIDATED)

    def step(self, step: int, figures: dict[str, Any], seconds: float) -> None:
        self._durations.append(seconds)
        metric = Metric(step=self.in_run(step), stage=self._stage, time=time.time(), **figures)
        self._recent.append(metric)
        changes: dict[str, Any] = {"eta_seconds": fmean(self._durations) * (self._total_steps - metric.step)}
        changes |= self._count(metric.episodes or 0, metric.failed_episodes or 0)
        if metric.rewards:
            changes["reward_averages"] = self._averages()
        self._runs.add_metric(self._run, metric, **changes)
        self.warn(self._watch.step(metric))

    def _count(self, episodes: int, failed: int) -> dict[str, int]:
        self._episodes, self._failed = self._episodes + episodes, self._failed + failed
        return {"episodes": self._episodes, "failed_episodes": self._failed}

    def count_validation(self, episodes: int, failed: int) -> None:
        """They go with the newest step."""
        metric = self._recent[-1]
        metric.episodes, metric.failed_episodes = (
            (metric.episodes or 0) + episodes,
            (metric.failed_episodes or 0) + failed,
        )
        self._runs.add_metric(self._run, metric, **self._count(episodes, failed))

    def _averages(self) -> dict[str, float]:
        names = dict.fromkeys(name for metric in self._recent for name in metric.rewards)
        return {name: fmean(m.rewards[name].mean for m in self._recent if name in m.rewards) for name in names}

    def validated(self, step: int, figures: dict[str, float]) -> None:
        if not figures or not self._recent:
            return
        shown = ", ".join(f"{word} {figures[name]:.4f}" for name, word in _VALIDATED.items() if name in figures)
        self.log(f"Step {self.in_run(step)}: validation {shown}.")
        metric = self._recent[-1] = self._recent[-1].model_copy(update=figures)
        self._runs.add_metric(self._run, metric, eval_loss=metric.eval_loss)
        self._watch_validation(metric)

    def _watch_validation(self, metric: Metric) -> None:
        self.warn(self._watch.validated(metric))
        if self._watch.is_best(metric):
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
        """Of the stage's recorded steps, group by group."""
        found = self._runs.rewards(self._run, after=self._before)
        return {step - self._before: groups for step, groups in found.items()}

    def finish(self) -> None:
        if averages := self._averages():
            shown = ", ".join(f"{name} {value:.3f}" for name, value in averages.items())
            self.log(f"Average rewards from step {self._recent[0].step} on: {shown}.")


def require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise GreenroomError(f"The {what} became {value} at step {step}. Lower the learning rate and train again.")
