"""Chooses a stage's path: the fastest that passes the parity check, with the reason for each that did not."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...data.rendering import Example
from ...inference import failed_trials
from ...inference.device import CUDADevice
from ...inference.parity import is_8bit
from ...kernels import flash_attention
from ...models import architectures, runtime
from ...models.loading import Weights
from ..control import HaltedError
from ..planning.step_plan import HEAD_ROWS, StepPlan
from ..trainers.mixin import TrainerMixin
from .cuda.lora import why_not_adapter
from .cuda.scorer import CUDAScorer
from .parity import GradientParityCheck, trial_rows
from .scorer import LogProbScorer
from .tree import TreeScorer

Patch = Callable[[Any, Callable[[], GradientParityCheck]], Sequence[str]]
"""Puts another library's kernels into a model, and says what came of it."""


class PathChoice:
    """Tries paths on a trainer's model. Call with `TORCH_STATE_LOCK` held."""

    def __init__(self, trainer: TrainerMixin, weights: Weights) -> None:
        self._model, self._weights, self._trainer = trainer.model, weights, trainer
        self._recipe, self._control = trainer.stage_data.recipe, trainer.context.control
        self._temperature = self._recipe.temperature if self._recipe.method == "grpo" else 1.0
        self._parity = functools.cache(
            functools.partial(GradientParityCheck, trainer.model, trainer.accelerator.autocast)
        )

    def choose(self, plan: StepPlan, patch: Patch) -> tuple[LogProbScorer | None, str]:
        """Return the scorer, which is None for TRL's own path, and sentences that say what was chosen."""
        reason = _why_not_fast(self._model.get_base_model()) if self._recipe.fast_path else "the recipe says so"
        notes = []
        if not reason and isinstance(device := self._trainer.device, CUDADevice):
            if isinstance(scorer := self._try_cuda(device, plan), CUDAScorer):
                return scorer, "The fast path is on, with its CUDA kernels. A check showed that it trains as TRL does."
            notes.append(f"It does not use its CUDA kernels, as {scorer}.")
        patched = patch(self._model, lambda: self._parity(False))
        result: TreeScorer | str = reason if reason else failed_trials.attempt(self._try_tree, HaltedError)
        if isinstance(result, str):
            return None, " ".join([f"The fast path is off, as {result}.", *patched])
        return result, " ".join(["The fast path is on. A check showed that it trains as TRL does.", *notes, *patched])

    def _why_not_cuda(self) -> str | None:
        weights, base = self._weights, self._weights.model
        if reason := architectures.why_not_known(base) if weights.tuned else "the tuned_path setting is off":
            return reason
        if self._recipe.method == "distill":
            return "they score only the sampled tokens, and distillation compares all"
        if self._recipe.lora_dropout or base.config.attention_dropout:
            return "it trains with dropout"
        no_flash = flash_attention.why_not(weights.device, weights.dtype, base.model.layers[0].self_attn.head_dim)
        return why_not_adapter(self._model) or no_flash or runtime.why_no_triton()

    def _try_cuda(self, device: CUDADevice, plan: StepPlan) -> CUDAScorer | str:
        if reason := self._why_not_cuda():
            return reason

        def trial() -> CUDAScorer | str:
            parity = self._parity(is_8bit(self._weights.model))
            self._control.task.report("Compiling GPU kernels")
            scorer = CUDAScorer(self._model, self._weights, device, self._temperature, self._control)
            layers = self._weights.model.config.num_hidden_layers
            scorer.set_plan(plan._replace(checkpointed=layers - 1, offload=True, graphs=False))
            # Kernels are tuned for the first size that they see.
            _forward_backward(scorer, [Example(row := [0] * (1 + min(plan.tokens, HEAD_ROWS)), row)])
            reason = parity.why_not(scorer.score)
            scorer.set_plan(plan)
            if plan.graphs and not reason:
                # Recorded on other tokens, so that a replay which ignored its inputs would show.
                _forward_backward(scorer, trial_rows(parity.vocabulary, seed=1))
                reason = parity.why_not(scorer.score)
                scorer.set_plan(plan)
            return reason or scorer

        name = failed_trials.fingerprint(Path(__file__).parent, device.name, self._weights)
        try:
            return failed_trials.unless_failed(name, trial, self._control.task, HaltedError)
        finally:
            self._model.zero_grad()

    def _try_tree(self) -> TreeScorer | str:
        # Before the scorer changes the model's layers.
        parity = self._parity(False)
        with contextlib.ExitStack() as undo:
            scorer = TreeScorer(self._model, self._temperature, self._trainer.between_layers)
            undo.callback(scorer.close)
            wrong = parity.why_not(scorer.score)
            if reason := architectures.why_not_by_layers(self._model.get_base_model(), scorer.windows) or wrong:
                return reason
            undo.pop_all()
        return scorer


def _forward_backward(scorer: LogProbScorer, rows: Sequence[Example]) -> None:
    log_probs, finish_backward = scorer.score(rows)
    log_probs.sum().backward()
    finish_backward()


def _why_not_fast(base_model: Any) -> str | None:
    head = base_model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.weight.requires_grad:
        return "the model's output layer is quantized or trained"
    return architectures.why_not_by_design(base_model)
