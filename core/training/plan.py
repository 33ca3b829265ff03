"""What a run will do: its automatic choices, its size and whether it fits. Needs neither torch nor the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..data.library import Library, Row
from ..data.splits import split
from ..models import advice
from ..models.bases import Bases, BaseSpec
from ..models.pool import Pool, Working
from ..models.sizing import Shape
from ..schema.data import DataReport
from ..schema.models import Fit
from ..schema.training import Recipe, TrainingPlan, TrainRequest
from ..schema.units import plural
from ..store.store import Store

MOST_VALIDATION_ROWS = 200
EVALUATIONS = 4
_CHARACTERS_IN_A_TOKEN = 3
_TEMPLATE_TOKENS = 8


@dataclass
class Choices:
    """A recipe with nothing left automatic, and why."""

    recipe: Recipe
    notes: list[str]

    def decide(self, key: str, value: object, reason: str) -> None:
        if getattr(self.recipe, key) is None:
            self.recipe = self.recipe.model_copy(update={key: value})
            self.notes.append(reason)

    def hold_out(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        automatic = min(0.1, MOST_VALIDATION_ROWS / len(rows))
        self.decide("validation_split", automatic, f"A tenth of the rows, at most {MOST_VALIDATION_ROWS}, is held out.")
        share = self.recipe.validation_split or 0
        return split(rows, min(max(1, round(share * len(rows))), len(rows) - 1) if share else 0, self.recipe.seed)

    def schedule(self, shape: Shape, examples: int) -> int:
        """Returns the number of steps."""
        small = shape.parameters < 1e9
        rate, size = (5e-4, "under") if small else (2e-4, "over")
        self.decide("learning_rate", rate, f"The learning rate is {rate:g}, for a model {size} a billion parameters.")
        recipe = self.recipe
        batches = math.ceil(examples / recipe.per_device_train_batch_size)
        steps = recipe.max_steps or math.ceil(
            recipe.num_train_epochs * math.ceil(batches / recipe.gradient_accumulation_steps)
        )
        every = max(10, math.ceil(steps / EVALUATIONS))
        self.decide("eval_steps", every, f"Validation runs every {every} steps, and at the end.")
        return steps

    def memory(self, shape: Shape, longest: int, examples: int, fit: Callable[[Working], Fit]) -> Working:
        """Gradient checkpointing costs about a third more time, so it is on only if the job would not fit without."""
        tokens = min(self.recipe.per_device_train_batch_size, examples) * longest

        def job(checkpointing: bool) -> Working:
            rank = self.recipe.lora_r
            return lambda width: shape.job_bytes(rank=rank, tokens=tokens, width=width, checkpointing=checkpointing)

        needed = self.recipe.gradient_checkpointing is None and not fit(job(False)).fits
        reason = "on, as the job would not fit without it" if needed else "off, as there is memory enough"
        self.decide("gradient_checkpointing", needed, f"Gradient checkpointing is {reason}.")
        return job(bool(self.recipe.gradient_checkpointing))


def warnings_for(recipe: Recipe, report: DataReport, validation_rows: int) -> list[str]:
    warnings = list(report.warnings)
    if report.skipped:
        first = report.skipped[0]
        warnings.append(f"{plural(len(report.skipped), 'row')} skipped; row {first.row} because {first.reason}.")
    if recipe.validation_split and not validation_rows:
        warnings.append("There are too few different prompts to hold any out, so nothing is validated.")
    if recipe.per_device_train_batch_size > 64:
        warnings.append("A batch of over 64 rows is unusual; gradient_accumulation_steps does that in less memory.")
    if not 1e-8 <= (recipe.learning_rate or 1e-4) <= 1e-3:
        warnings.append(f"A learning rate of {recipe.learning_rate:g} is outside the usual 1e-8 to 1e-3.")
    return warnings


def plan_run(store: Store, library: Library, bases: Bases, pool: Pool, request: TrainRequest) -> TrainingPlan:
    archetype = store.archetypes.get(request.archetype)
    spec = BaseSpec.of(archetype)
    rows, report = library.read(request.dataset, request.map)
    shape, choices = bases.shape(spec), Choices(request.recipe, [])
    training, validation = choices.hold_out(rows)
    steps = choices.schedule(shape, len(training))

    def fit(working: Working) -> Fit:
        return advice.fit(bases, pool, f"Training {archetype.name}", spec, working)

    # The tokenizer may not be downloaded yet. The job itself counts real tokens.
    longest = len(archetype.system_prompt) // _CHARACTERS_IN_A_TOKEN + max(
        sum(len(message["content"]) // _CHARACTERS_IN_A_TOKEN + _TEMPLATE_TOKENS for message in row.messages)
        for row in rows
    )
    working = choices.memory(shape, min(longest, request.recipe.max_length, shape.context), len(training), fit)
    if ahead := store.runs.active():
        choices.notes.append(f"It waits for {plural(len(ahead), 'run')}, whose memory is then free too.")
    return TrainingPlan(
        data=report,
        train_rows=len(training),
        validation_rows=len(validation),
        total_steps=steps,
        fit=fit(working),
        notes=choices.notes,
        warnings=warnings_for(choices.recipe, report, len(validation)),
    )
