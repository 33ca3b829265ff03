"""What happens before and after a step's learning, whether that is done here or at Tinker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from ..integrations.atropos.source import AtroposSource
from ..rollouts.types import Prompt
from ..schema.training import Rollout, Spread
from .best_step import BestStep, Evaluation
from .explorer_source import ExplorerSource, Groups
from .metrics import MetricsLogger, require_finite
from .planning.answers import score_reply
from .planning.tokenizing import StoredGroup
from .stage_data import StageData


def _known(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def describe_groups(groups: list[list[Rollout]]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group if not rollout.error]
    if not rollouts:
        return {}
    totals = _known([rollout.reward for rollout in rollouts])
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
    each = {name: _known([rollout.rewards.get(name) for rollout in rollouts]) for name in names}
    turns = [sum(turn["role"] == "assistant" for turn in rollout.transcript) for rollout in rollouts]
    return {
        "reward": fmean(totals) if totals else None,
        "reward_std": pstdev(totals) if totals else None,
        "rewards": {name: Spread(mean=fmean(scores), std=pstdev(scores)) for name, scores in each.items() if scores},
        "completion_length": fmean(rollout.tokens for rollout in rollouts),
        "cut_off_share": fmean(rollout.cut_off for rollout in rollouts),
        "flat_share": fmean(len(set(_known([one.reward for one in group]))) < 2 for group in groups),
        "turns": fmean(turns) or None,
    }


_SAMPLE_TOKENS = 64
_SPARE_TOKENS = 16


def fetch_groups(
    step: int,
    rollout_source: ExplorerSource | AtroposSource | None,
    stored: Sequence[StoredGroup],
    logger: MetricsLogger,
) -> tuple[Groups, dict[str, Any]]:
    """A GRPO step's groups, recorded, and their figures. With an explorer, call with `GLOBALS` held."""
    if rollout_source:
        groups, figures = rollout_source.take(step)
        failed = [bool(one.rollout.error) for group in groups for one in group]
        figures |= {"episodes": len(failed), "failed_episodes": sum(failed)}
    else:
        groups, figures = [row.at(logger.in_run(step), number) for number, row in enumerate(stored)], {}
    rollouts = [[one.rollout for one in group] for group in groups]
    logger.rollouts([rollout for group in rollouts for rollout in group])
    return groups, figures | describe_groups(rollouts)


@dataclass(frozen=True)
class Evaluator:
    """Validates and samples when it is time, and keeps track of the best step."""

    stage_data: StageData
    logger: MetricsLogger
    best: BestStep
    validate: Callable[[int], Evaluation]
    """Given the step: the held-out loss, or GRPO's rewards."""
    answer: Callable[[int, Sequence[Prompt], int], list[Rollout]]
    """Given the step, prompts and the most tokens: greedy replies."""
    save: Callable[[Path], None]
    """Writes the present weights to a file."""

    def begin(self, step: int, is_validated: bool) -> None:
        """Evaluate the starting weights; or, on resuming, a step whose evaluation was cut short."""
        if not step:
            if self.stage_data.validation:
                self._evaluate(0)
        elif not is_validated or (step == self.stage_data.steps and not self.best.has_ended):
            self.after(step)

    def after(self, step: int) -> None:
        stage_data, recipe = self.stage_data, self.stage_data.recipe
        if stage_data.samples and self._is_due(step, recipe.sample_steps):
            self.logger.rollouts(self.answer(step, stage_data.samples, _SAMPLE_TOKENS))
        if self._is_due(step, recipe.eval_steps):
            self._evaluate(step)

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.stage_data.steps or not step % (every or self.stage_data.steps)

    def _evaluate(self, step: int) -> None:
        evaluation = self.validate(step) if self.stage_data.validation else Evaluation()
        for value in evaluation.figures.values():
            require_finite("validation loss", value, self.logger.in_run(step))
        if questions := self.stage_data.questions:
            replies = self.answer(step, questions, self.stage_data.longest_answer + _SPARE_TOKENS)
            scores = [
                score_reply(
                    self.stage_data.answers, reply.completion.rpartition("</think>")[2], question.reference or ""
                )
                for reply, question in zip(replies, questions, strict=True)
            ]
            evaluation = Evaluation(evaluation.figures | {"eval_score": fmean(scores)}, list(scores))
        self.best.add(step, evaluation, self.save)
        self.logger.validated(step, evaluation)

    def finish(self) -> Path | None:
        """Record the stage's result. Returns the file of its weights, unless they are the last step's."""
        choice = self.best.choose()
        self.logger.finish(choice)
        return self.best.weights if choice.step < self.stage_data.steps else None
