"""What happens before and after a step's learning, whether that is done here or at Tinker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..rollouts.experience import Prompt
from ..schema.training import Rollout
from .answers import score_reply
from .atropos.pulling import Pulling
from .best_step import BestStep
from .course import Course
from .evaluation import Evaluation
from .exploring import Exploring, Groups
from .group_figures import describe_groups
from .items import StoredGroup
from .progress import Recorder, require_finite

_SAMPLE_TOKENS = 64
_SPARE_TOKENS = 16


def fetch_groups(
    step: int, exploring: Exploring | Pulling | None, stored: Sequence[StoredGroup], recorder: Recorder
) -> tuple[Groups, dict[str, Any]]:
    """A GRPO step's groups, recorded, and their figures. With an explorer, call with `GLOBALS` held."""
    if exploring:
        groups, figures = exploring.take(step)
        failed = [bool(one.rollout.error) for group in groups for one in group]
        figures |= {"episodes": len(failed), "failed_episodes": sum(failed)}
    else:
        groups, figures = [row.at(recorder.in_run(step), number) for number, row in enumerate(stored)], {}
    rollouts = [[one.rollout for one in group] for group in groups]
    recorder.rollouts([rollout for group in rollouts for rollout in group])
    return groups, figures | describe_groups(rollouts)


@dataclass(frozen=True)
class Evaluator:
    """Validates and samples when it is time, and keeps track of the best step."""

    course: Course
    recorder: Recorder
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
            if self.course.validation:
                self._evaluate(0)
        elif not is_validated or (step == self.course.steps and not self.best.has_ended):
            self.after(step)

    def after(self, step: int) -> None:
        course, recipe = self.course, self.course.recipe
        if course.samples and self._is_due(step, recipe.sample_steps):
            self.recorder.rollouts(self.answer(step, course.samples, _SAMPLE_TOKENS))
        if self._is_due(step, recipe.eval_steps):
            self._evaluate(step)

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.course.steps or not step % (every or self.course.steps)

    def _evaluate(self, step: int) -> None:
        evaluation = self.validate(step) if self.course.validation else Evaluation()
        for value in evaluation.figures.values():
            require_finite("validation loss", value, self.recorder.in_run(step))
        if questions := self.course.questions:
            replies = self.answer(step, questions, self.course.longest_answer + _SPARE_TOKENS)
            scores = [
                score_reply(self.course.answers, reply.completion.rpartition("</think>")[2], question.reference or "")
                for reply, question in zip(replies, questions, strict=True)
            ]
            evaluation = Evaluation(evaluation.figures | {"eval_score": fmean(scores)}, list(scores))
        self.best.add(step, evaluation, self.save)
        self.recorder.validated(step, evaluation)

    def finish(self) -> Path | None:
        """Record the stage's result. Returns the file of its weights, unless they are the last step's."""
        choice = self.best.choose()
        self.recorder.finish(choice)
        return self.best.weights if choice.step < self.course.steps else None
