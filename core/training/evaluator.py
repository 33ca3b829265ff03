"""Evaluates a stage as it trains, here or at Tinker: validation, sample completions and the choice of best step."""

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

    def samples(self, prompts: Sequence[Prompt], step: int, max_tokens: int) -> list[Rollout]:
        """Generate greedy completions of up to `max_tokens`. Call on the trainer's thread, with `TORCH_STATE_LOCK`."""
        with runtime.TORCH_STATE_LOCK.released():
            asked = [(prompt, "") for prompt in prompts]
            answers = answer(self.sampler, self.snapshots.take()[1], asked, max_tokens, 0, self.control.check)
        return [record(played, "sample", step, number) for number, played in enumerate(answers)]


@dataclass(frozen=True)
class Evaluator:
    """Validates and samples when it is time, and keeps track of the best step."""

    data: StageData
    logger: MetricsLogger
    best: BestStep
    validate: Callable[[int], Evaluation]
    """Returns a step's held-out loss, or GRPO's rewards."""
    answer: Callable[[int, Sequence[Prompt], int], list[Rollout]]
    """Returns greedy completions, given the step, the prompts and the token limit."""
    save: Callable[[Path], None]
    """Writes the present weights to a file."""

    def begin(self, step: int, is_validated: bool) -> None:
        """Evaluate the starting weights; or, on resuming, a step whose evaluation was cut short."""
        if not step:
            if self.data.validation:
                self._evaluate(0)
        elif not is_validated or (step == self.data.steps and not self.best.has_ended):
            self.after(step)

    def after(self, step: int) -> None:
        data, recipe = self.data, self.data.recipe
        if data.samples and self._is_due(step, recipe.sample_steps):
            self.logger.rollouts(self.answer(step, data.samples, _SAMPLE_TOKENS))
        if self._is_due(step, recipe.eval_steps):
            self._evaluate(step)

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.data.steps or not step % (every or self.data.steps)

    def _evaluate(self, step: int) -> None:
        evaluation = self.validate(step) if self.data.validation else Evaluation()
        for value in evaluation.figures.values():
            require_finite("validation loss", value, self.logger.in_run(step))
        if questions := self.data.questions:
            replies = self.answer(step, questions, self.data.longest_answer + _SPARE_TOKENS)
            answers = [reply.completion.rpartition("</think>")[2] for reply in replies]
            pairs = zip(answers, questions, strict=True)
            scores = [score_reply(self.data.answers, text, question.reference or "") for text, question in pairs]
            evaluation = Evaluation(evaluation.figures | {"eval_score": fmean(scores)}, list(scores))
        self.best.add(step, evaluation, self.save)
        self.logger.validated(step, evaluation)

    def finish(self) -> Path | None:
        """Record the stage's result. Returns the file of its weights, unless they are the last step's."""
        choice = self.best.choose()
        self.logger.finish(choice)
        return self.best.weights if choice.step < self.data.steps else None
