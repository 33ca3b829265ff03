"""A run worked out stage by stage, loading no weights. The check before a run and the job itself share this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol

from ..data.rendering import Renderer, shared_length
from ..models import advice
from ..models.bases import Base
from ..models.pool import Working
from ..rollouts.rewards import Rewards
from ..schema.errors import InvalidInputError
from ..schema.models import Fit
from ..schema.recipe import Method, Recipe, Stage
from ..schema.task import Task
from ..schema.training import Finding, RunStage
from . import checks
from .checks import Tally
from .choices import Choices
from .footprint import Footprint
from .items import Reader, ids_of
from .origin import Origin
from .selection import Selection, Side, select
from .workshop import Workshop

_ROWS_COMPARED = 32


class Measure(Protocol):
    def __call__(self, method: Method, reader: Reader | None, limit: int, chosen: Selection) -> tuple[Tally, ...]:
        """The training side, the validation side, and both. There is no reader until the base is downloaded."""


@dataclass(frozen=True)
class Layout:
    recipe: Recipe
    """With nothing left automatic."""
    summary: RunStage
    chosen: Selection
    training: Tally
    validation: Tally
    footprint: Footprint
    micro_batch: int
    rewards: Rewards | None
    findings: list[Finding]
    notes: list[str]

    @property
    def working(self) -> Working:
        checkpointing = bool(self.recipe.gradient_checkpointing)
        return self.footprint.job(self.micro_batch, checkpointing=checkpointing, fast=self.recipe.fast_path)


class Surveyor:
    def __init__(self, shop: Workshop, name: str, origin: Origin, base: Base | None, task: Task) -> None:
        self._shop, self._name, self._origin, self._base, self._task = shop, name, origin, base, task
        self.shape = base.folder.shape if base else shop.bases.shape(origin.spec)
        self._context = base.context if base else origin.spec.context_length or self.shape.context
        self.renderer: Renderer | None = shop.bases.renderer(base, origin.template) if base else None

    def in_all(self, working: Working) -> Working:
        return advice.with_unpacking(self._shop.pool, self.shape, self._origin.spec.quantization, working)

    def fit(self, working: Working) -> Fit:
        shop = self._shop
        what = f"Training {self._name}"
        return advice.fit(shop.bases, shop.pool, what, self._origin.spec, self.in_all(working), whole=True)

    def reader(self, recipe: Recipe) -> Reader | None:
        limit = min(recipe.max_length, self._context)
        return Reader(self.renderer, self._origin.system_prompt, limit, self._task) if self.renderer else None

    def lay_out(self, dataset: str, columns: Mapping[str, str], held_out: str | None, measure: Measure) -> list[Layout]:
        layouts: list[Layout] = []
        stages = self._origin.recipe.in_stages()
        for number, stage in enumerate(stages, start=1):
            if stage.data is None:
                shared = {"data": dataset, "validation_data": stage.validation_data or held_out}
                stage = stage.model_copy(update={**shared, "map": stage.map or dict(columns)})
            label = f"Stage {number}: " if len(stages) > 1 else ""
            try:
                layout = self._stage(stage, 1 + sum(layout.summary.steps for layout in layouts), measure)
            except InvalidInputError as error:
                raise InvalidInputError(f"{label}{error}") from None
            findings = [found.model_copy(update={"message": label + found.message}) for found in layout.findings]
            layouts.append(replace(layout, findings=findings, notes=[label + note for note in layout.notes]))
        return layouts

    def findings(self, layouts: list[Layout]) -> list[Finding]:
        unused = checks.unused_keys(self._origin.recipe)
        return [*self._origin.findings, *unused, *(finding for layout in layouts for finding in layout.findings)]

    def _stage(self, stage: Stage, first_step: int, measure: Measure) -> Layout:
        assert stage.data, "the run's data stands in"
        choices, method, reader = Choices(stage.recipe, []), stage.recipe.method, self.reader(stage.recipe)
        rewards = Rewards(stage.recipe, self._shop.store.home.plugins) if method == "grpo" else None
        chosen = select(self._shop.library, stage.data, stage.map or {}, stage.validation_data, choices, self._task)
        limit = min(stage.recipe.max_length, self._context)
        training, validation, both = measure(method, reader, limit, chosen)
        examples = max(1, round(len(training.kept() or [limit]) * training.scale))
        steps = choices.schedule(self.shape, examples)
        footprint = Footprint(self.shape, choices.recipe, both.longest, _shared(method, reader, chosen.training))
        micro_batch = choices.memory(footprint, examples, self.fit)
        table = chosen.training.table
        summary = RunStage(
            method=method,
            dataset=table.dataset.id,
            dataset_name=table.dataset.name,
            first_step=first_step,
            steps=steps,
            train_rows=training.usable_rows(),
            validation_rows=validation.usable_rows(),
        )
        findings = [*chosen.findings, *self._check(choices.recipe, chosen, training, both, rewards)]
        return Layout(
            choices.recipe,
            summary,
            chosen,
            training,
            validation,
            footprint,
            micro_batch,
            rewards,
            findings,
            choices.notes,
        )

    def _check(
        self, recipe: Recipe, chosen: Selection, training: Tally, both: Tally, rewards: Rewards | None
    ) -> Iterator[Finding]:
        if self._base and self.renderer:
            yield from checks.token_findings(both, self._context, training)
            yield from checks.model_findings(self._base, self.renderer, recipe, chosen.training.table.kind == "text")
            yield from checks.layer_findings(self._base, recipe)
        else:
            message = f"{self._origin.spec.model} is not downloaded, so lengths are guessed from the text."
            yield Finding(code="not_measured", severity="info", message=message, fix="The run checks them.")
        yield from checks.recipe_findings(recipe)
        if rewards:
            yield from checks.reward_findings(rewards, chosen.training)


def _shared(method: Method, reader: Reader | None, side: Side) -> int:
    if reader is None:
        return 0
    rows = [ids_of(item) for _, items in reader.items(method, side.some(_ROWS_COMPARED)) for item in items]
    return len(reduce(lambda opening, ids: opening[: shared_length(opening, ids)], rows)) if len(rows) > 1 else 0
