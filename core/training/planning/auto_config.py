"""Chooses a value, with its reason, for each recipe key that was left automatic."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...common.errors import InvalidInputError
from ...common.units import plural
from ...hardware.system import CPU
from ...models.memory.dims import ModelDims
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.recipe import Recipe
from .memory_estimate import StageMemory
from .step_plan import StepPlan

# In GRPO and distillation, an answer is written to each.
MOST_VALIDATION_ROWS = {"sft": 200, "dpo": 200, "grpo": 32, "distill": 32}
FEWEST_EVALUATIONS, MOST_EVALUATIONS = 4, 20
_TRAINED_PER_VALIDATED = 4
"""Rows trained on between two evaluations, for each row that one reads."""
_RATES = {"dpo": (1e-4, 2e-5), "grpo": (2e-4, 2e-5)}
"""Under and over a billion parameters."""
_SFT_RATE, _AT_WIDTH, _MOST_SFT_RATE = 5e-4, 2048, 1e-3
"""The rate of SFT and distillation falls with the square root of the model's width."""
_USUAL_EPOCHS = 3
_AUGMENTED_EPOCHS, _SCORED_EPOCHS, _OPEN_EPOCHS = (6500, 3, 12), (4000, 2, 8), (3000, 1, 3)
"""The rows for SFT to see in all, and the fewest and the most epochs."""
_SCARCE = 20
"""With fewer rows than this for each label, they are soon learned by heart, and the held-out ones are missed."""
_BETAS = {"dpo": 0.1, "grpo": 0.01, "distill": 1}


def rows_in_a_step(recipe: Recipe) -> int:
    """Count the rows, pairs or prompts in a step."""
    return recipe.step_batch // recipe.group_size


class MicroBatchSize(NamedTuple):
    """A micro-batch, for each path that the stage may take."""

    rows: int
    plan: StepPlan | None = None
    """Set if the stage is expected to take the CUDA path."""

    def job(self, memory: StageMemory) -> MemoryEstimate:
        recipe = memory.recipe
        if self.plan:
            return memory.planned_job(self.plan)
        return memory.job(self.rows, checkpointing=bool(recipe.gradient_checkpointing), fast=recipe.fast_path)

    def job_with_rollouts(self, memory: StageMemory) -> MemoryEstimate:
        return memory.with_rollouts(self.job(memory), on_cuda_path=self.plan is not None)


@dataclass
class AutoConfig:
    """Fills in a recipe's automatic keys, and collects the reasons in `notes`."""

    recipe: Recipe
    notes: list[str]

    def decide(self, key: str, value: object, reason: str = "") -> None:
        if getattr(self.recipe, key) is None:
            self.recipe = self.recipe.model_copy(update={key: value})
            self.notes += filter(None, [reason])

    def hold_out(self, rows: int) -> int:
        """Settle the validation split. Returns the number of rows held out."""
        most = MOST_VALIDATION_ROWS[self.recipe.method]
        self.decide("validation_split", min(0.1, most / rows), f"A tenth of the rows, at most {most}, is held out.")
        share = self.recipe.validation_split or 0
        return min(max(1, round(share * rows)), rows - 1) if share else 0

    def for_labels(self, rows: int, labels: int, *, may_refit: bool) -> None:
        """Settle how to make the most of few labelled rows. Call before `schedule`."""
        if self.is_length_automatic and rows < _SCARCE * labels:
            self.decide("augment", True, f"A label has under {_SCARCE} rows, so their texts are varied at every step.")
            if may_refit:
                self.decide("refit", True, "The held-out rows are learned too, once they have been scored.")

    @property
    def is_length_automatic(self) -> bool:
        return self.recipe.max_steps is None and self.recipe.num_train_epochs is None

    def _rate(self, shape: ModelDims) -> None:
        method, large = self.recipe.method, shape.parameters >= 1e9
        if method not in _RATES:
            rate = float(f"{min(_MOST_SFT_RATE, _SFT_RATE * math.sqrt(_AT_WIDTH / shape.hidden)):.2g}")
            model = f"a model of width {shape.hidden:,}"
        else:
            rate, model = _RATES[method][large], f"a model {'over' if large else 'under'} a billion parameters"
        self.decide("learning_rate", rate, f"The learning rate is {rate:g}, for {method.upper()} on {model}.")

    def _epochs(self, examples: int, is_scored: bool) -> None:
        epochs = _USUAL_EPOCHS
        if self.recipe.method == "sft":
            wanted, fewest, most = (
                _AUGMENTED_EPOCHS if self.recipe.augment else _SCORED_EPOCHS if is_scored else _OPEN_EPOCHS
            )
            epochs = min(most, max(fewest, math.ceil(wanted / examples)))
        if self.recipe.max_steps is None:
            self.decide("num_train_epochs", epochs, f"It trains for {plural(epochs, 'epoch')}, for data of this size.")

    def schedule(self, shape: ModelDims, examples: int, validated: int, *, is_scored: bool = False) -> int:
        """Settle the rate, the length, the batch and the evaluations. Returns the number of steps.

        `is_scored` says that the replies are labels or JSON, which each evaluation writes.
        """
        method, may_stop = self.recipe.method, self.is_length_automatic and self.recipe.method == "sft" and validated
        self._rate(shape)
        self._epochs(examples, is_scored)
        if beta := _BETAS.get(method):
            self.decide("beta", beta, f"beta is {beta:g}, which is usual for {method.upper()}.")
        unit = {"sft": "rows", "dpo": "pairs", "grpo": "completions", "distill": "completions"}[method]
        self.decide("per_device_train_batch_size", self.recipe.batch, f"A micro-batch is {self.recipe.batch} {unit}.")
        recipe = self.recipe
        steps = recipe.max_steps or math.ceil(
            (recipe.num_train_epochs or 0) * math.ceil(examples / rows_in_a_step(recipe))
        )
        if recipe.warmup_steps is None and (warmup := recipe.warmup(steps)):
            self.notes.append(f"The rate warms up over {plural(warmup, 'step')}.")
        quarter = math.ceil(steps / FEWEST_EVALUATIONS)
        self.decide("sample_steps", recipe.eval_steps or max(10, quarter))
        affordable = math.ceil(_TRAINED_PER_VALIDATED * validated * (2 if is_scored else 1) / recipe.step_batch)
        every = max(math.ceil(steps / MOST_EVALUATIONS), min(affordable, max(5, quarter)))
        reason = f"Validation runs every {plural(every, 'step')}, and at the end."
        self.decide("eval_steps", every, reason if validated else "")
        if may_stop:
            # A score can stand still for long, and then rise as the rate decays.
            patience = max(
                FEWEST_EVALUATIONS, math.ceil(steps / (self.recipe.eval_steps or every) / (2 if is_scored else 4))
            )
            self.decide("early_stopping_patience", patience, f"It stops after {patience} evaluations with no gain.")
        return steps

    def size_micro_batch(
        self, memory: StageMemory, examples: int, fit: Callable[[MemoryEstimate], Fit] | None
    ) -> MicroBatchSize:
        """Size the micro-batch, giving up speed only as far as memory needs. With no `fit`, memory is no limit."""
        recipe = self.recipe
        per_worker = math.ceil(examples / recipe.team)
        rows = wanted = recipe.batch if recipe.method == "grpo" else min(recipe.batch, per_worker)
        if fit is None:
            return MicroBatchSize(rows)
        suits_cuda = recipe.fast_path and not recipe.lora_dropout and memory.shape.is_known_family
        if suits_cuda and recipe.method != "distill" and recipe.trains_here and fit(memory.at_rest).device != CPU:
            return MicroBatchSize(rows, self._plan(memory, fit))

        def trial(rows: int, checkpointing: bool) -> Fit:
            return fit(memory.with_rollouts(memory.job(rows, checkpointing=checkpointing, fast=recipe.fast_path)))

        needed = not trial(rows, checkpointing=False).fits
        enough = "as there is memory enough" if recipe.trains_here else "unless memory is short where it is trained"
        reason = "on, as the job would not fit without it" if needed else f"off, {enough}"
        self.decide("gradient_checkpointing", needed, f"Gradient checkpointing is {reason}.")
        while not (verdict := trial(rows, bool(self.recipe.gradient_checkpointing))).fits and rows > 1:
            rows = math.ceil(rows / 2)
        if rows < wanted:
            self.notes.append(f"To fit, the micro-batch is {rows} and not {wanted}. A step learns from as many rows.")
        self._optimizer(on_gpu=verdict.device != CPU, tight=rows < wanted)
        return MicroBatchSize(rows)

    def _plan(self, memory: StageMemory, fit: Callable[[MemoryEstimate], Fit]) -> StepPlan:
        """Choose the CUDA path's fastest plan that leaves room for a chat, or else its smallest."""

        def fits(plan: StepPlan) -> bool:
            job = memory.with_rollouts(memory.planned_job(plan), on_cuda_path=True)
            return fit(lambda width: job(width) + memory.chat_bytes(width)).fits

        plans = memory.plans()
        plan = plans[bisect.bisect_left(plans, True, hi=len(plans) - 1, key=fits)]
        self.notes.append(f"On the GPU, a micro-batch is sized by its tokens: {plan.describe()}.")
        self._optimizer(on_gpu=True, tight=False)
        return plan

    def _optimizer(self, on_gpu: bool, tight: bool) -> None:
        if on_gpu and tight:
            self.decide("optim", "paged_adamw_32bit", "The optimizer is paged AdamW, as the GPU's memory is short.")
        self.decide("optim", "adamw_torch_fused", "The optimizer is fused AdamW.")
        if not on_gpu and self.recipe.optim != "adamw_torch_fused":
            raise InvalidInputError(f"{self.recipe.optim} needs a GPU, and this run is on the processor. Unset optim.")
