"""What happens before and after a step's learning, whether that is done here or at Tinker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ..models import runtime
from ..rollouts.group import answer
from ..rollouts.sampler import Sampler
from ..rollouts.scoring import record
from ..rollouts.types import Prompt
from ..schema.training import Rollout
from .best_step import BestStep, Evaluation
from .control import Control
from .metrics import MetricsLogger, require_finite
from .planning.answers import score_reply
from .stage_data import StageData

if TYPE_CHECKING:
    from .trainers.snapshots import Snapshots

_SAMPLE_TOKENS = 64
_SPARE_TOKENS = 16


@dataclass(frozen=True)
class EvalSampler:
    sampler: Sampler
    snapshots: "Snapshots"
    control: Control

    def samples(self, prompts: Sequence[Prompt], step: int, most: int) -> list[Rollout]:
        """Answer greedily, in up to `most` tokens. For the trainer's thread, which holds `TORCH_STATE_LOCK`."""
        with runtime.TORCH_STATE_LOCK.released():
            asked = [(prompt, "") for prompt in prompts]
            answers = answer(self.sampler, self.snapshots.take()[1], asked, most, 0, self.control.check)
        return [record(played, "sample", step, number) for number, played in enumerate(answers)]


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
