"""Evaluates a stage as it trains, here or at Tinker: validation, sample completions and the choice of best step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ..common.json_replies import NOT_JSON, field_accuracy, read_json_reply
from ..models import runtime
from ..rollouts.group import answer
from ..rollouts.sampler import Sampler
from ..rollouts.scoring import record
from ..rollouts.types import Prompt
from ..schema.evaluation import JSON_FIELDS
from ..schema.training import Rollout
from .best_step import BestStep, Evaluation
from .control import Control
from .metrics import MetricsLogger, require_finite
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

    def samples(self, prompts: Sequence[Prompt], step: int, max_tokens: int, grammar: str | None) -> list[Rollout]:
        """Generate greedy completions of up to `max_tokens`. Call on the trainer's thread, with `TORCH_STATE_LOCK`."""
        with runtime.TORCH_STATE_LOCK.released():
            asked = [(prompt, "") for prompt in prompts]
            answers = answer(self.sampler, self.snapshots.take()[1], asked, max_tokens, 0, self.control.check, grammar)
        return [record(played, "sample", step, number) for number, played in enumerate(answers)]


@dataclass(frozen=True)
class Evaluator:
    """Validates and samples when it is time, and keeps track of the best step."""

    data: StageData
    logger: MetricsLogger
    control: Control
    best: BestStep
    validate: Callable[[int], Evaluation]
    """Returns a step's held-out loss, or GRPO's rewards."""
    answer: Callable[[int, Sequence[Prompt], int, str | None], list[Rollout]]
    """Returns greedy completions, given the step, the prompts, the token limit and a grammar."""
    save: Callable[[Path], None]
    """Writes the present weights to a file."""
    keep: Callable[[int, Evaluation], None] = lambda *_: None
    """Offers the present weights as a checkpoint to chat with or to keep."""

    def begin(self, step: int, is_validated: bool) -> None:
        """Evaluate the starting weights; or, on resuming, a step whose evaluation was cut short."""
        if not step:
            if self.data.validation:
                self._evaluate(0)
        elif not is_validated or (step == self.data.steps and not self.best.has_ended):
            self.after(step)
        else:
            self._pause_if_due(step)

    def after(self, step: int) -> None:
        data, recipe = self.data, self.data.recipe
        if data.samples and self._is_due(step, recipe.sample_steps):
            self.logger.rollouts(self.answer(step, data.samples, _SAMPLE_TOKENS, None))
        if self._is_due(step, recipe.eval_steps) or step == data.pause_at:
            self._evaluate(step)
        self._pause_if_due(step)

    def _pause_if_due(self, step: int) -> None:
        if self.best.has_ended:
            self.control.finishing = True
        elif step == self.data.pause_at:
            self.logger.update(awaits_sweep=True)
            self.control.halt_as = self.control.halt_as or "paused"
            self.control.check()

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self.data.steps or not step % (every or self.data.steps)

    def _evaluate(self, step: int) -> None:
        evaluation = self.validate(step) if self.data.validation else Evaluation()
        for value in evaluation.figures.values():
            require_finite("validation loss", value, self.logger.in_run(step))
        if self.data.questions:
            evaluation = self._with_score(step, evaluation)
        self.best.add(step, evaluation, self.save)
        if step:
            self.keep(step, evaluation)
        self.logger.validated(step, evaluation)

    def _with_score(self, step: int, evaluation: Evaluation) -> Evaluation:
        data = self.data
        # The base is scored as it is served, which is unconstrained.
        grammar = data.grammar if step or data.is_continued else None
        replies = self.answer(step, data.questions, data.longest_answer + _SPARE_TOKENS, grammar)
        answers = [reply.completion.rpartition("</think>")[2].strip() for reply in replies]
        pairs = list(zip(answers, [(question.reference or "").strip() for question in data.questions], strict=True))
        figures = dict(evaluation.figures)
        if data.metric == JSON_FIELDS:
            scores = [field_accuracy(*pair) for pair in pairs]
            figures["eval_valid"] = fmean(read_json_reply(text) is not NOT_JSON for text in answers)
        else:
            scores = [float(text == reference) for text, reference in pairs]
        return Evaluation(figures | {"eval_score": fmean(scores)}, list(scores))

    def finish(self) -> Path | None:
        """Record the stage's result. Returns the file of its weights, unless they are the last step's."""
        choice = self.best.choose()
        self.logger.finish(choice)
        return None if choice.is_last else self.best.weights
