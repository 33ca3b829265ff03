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

# GRPO's validation writes an answer to each.
MOST_VALIDATION_ROWS = {"sft": 200, "dpo": 200, "grpo": 32}
FEWEST_EVALUATIONS, MOST_EVALUATIONS = 4, 20
_TRAINED_PER_VALIDATED = 4
"""Rows trained on between two evaluations, for each row that one reads."""
_RATES = {"sft": (5e-4, 2e-4), "dpo": (1e-4, 2e-5), "grpo": (2e-4, 2e-5)}
"""Under and over a billion parameters."""
_BETAS = {"dpo": 0.1, "grpo": 0.01}


def rows_in_a_step(recipe: Recipe) -> int:
    """Count the rows, pairs or prompts in a step."""
    return recipe.step_batch // recipe.num_generations if recipe.method == "grpo" else recipe.step_batch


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

    def schedule(self, shape: ModelDims, examples: int, validated: int) -> int:
        """Settle the rate, the batch and the evaluations. Returns the number of steps."""
        method, large = self.recipe.method, shape.parameters >= 1e9
        rate, model = _RATES[method][large], f"a model {'over' if large else 'under'} a billion parameters"
        self.decide("learning_rate", rate, f"The learning rate is {rate:g}, for {method.upper()} on {model}.")
        if beta := _BETAS.get(method):
            self.decide("beta", beta, f"beta is {beta:g}, which is usual for {method.upper()}.")
        unit = {"sft": "rows", "dpo": "pairs", "grpo": "completions"}[method]
        self.decide("per_device_train_batch_size", self.recipe.batch, f"A micro-batch is {self.recipe.batch} {unit}.")
        recipe = self.recipe
        steps = recipe.max_steps or math.ceil(recipe.num_train_epochs * math.ceil(examples / rows_in_a_step(recipe)))
        quarter = math.ceil(steps / FEWEST_EVALUATIONS)
        self.decide("sample_steps", recipe.eval_steps or max(10, quarter))
        affordable = math.ceil(_TRAINED_PER_VALIDATED * validated / recipe.step_batch)
        every = max(math.ceil(steps / MOST_EVALUATIONS), min(affordable, max(5, quarter)))
        reason = f"Validation runs every {plural(every, 'step')}, and at the end."
        self.decide("eval_steps", every, reason if validated else "")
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
        if suits_cuda and recipe.trains_here and fit(memory.at_rest).device != CPU:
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
