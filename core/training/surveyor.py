"""A run worked out stage by stage, loading no weights. The check before a run and the job itself share this."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from statistics import fmean
from typing import Protocol

from ..data.rendering import Renderer, shared_length
from ..models import advice
from ..models.bases import Base
from ..models.pool import Working
from ..rollouts import judge
from ..rollouts.environments.protocol import Environment, TaskRow
from ..rollouts.environments.registry import make_environment
from ..rollouts.episodes import task_of
from ..rollouts.rewards import Rewards
from ..schema.data import Content
from ..schema.errors import InvalidInputError
from ..schema.models import Fit
from ..schema.recipe import Method, Recipe, Stage
from ..schema.task import Task
from ..schema.training import Finding, RunStage
from . import checks
from .atropos.layout import pulled_layout
from .checks import Tally
from .choices import Choices
from .findings import info, warning
from .footprint import Footprint
from .guests import guest_bytes
from .items import Reader, ids_of, unrendered
from .launchers.needs import fit_apart, launch_findings
from .layout import Layout
from .origin import Origin
from .selection import Selection, Side, select
from .tinker.needs import tinker_findings
from .vllm.needs import vllm_findings
from .workshop import Workshop

_ROWS_COMPARED = 32
_TASKS_SAMPLED = 256
_OBSERVATION_TOKENS = 128


class Measure(Protocol):
    def __call__(self, method: Method, reader: Reader | None, limit: int, chosen: Selection) -> tuple[Tally, ...]:
        """The training side, the validation side, and both. There is no reader until the base is downloaded."""


class Surveyor:
    def __init__(self, shop: Workshop, name: str, origin: Origin, base: Base | None, task: Task) -> None:
        self._shop, self._name, self._origin, self._base, self._task = shop, name, origin, base, task
        self.shape = base.folder.shape if base else shop.bases.shape(origin.spec)
        self._context = base.context if base else origin.spec.context_length or self.shape.context
        self.renderer: Renderer | None = shop.bases.renderer(base, origin.template) if base else None
        self.consulted: set[str] = set()
        """The judges and characters of the stages laid out so far."""

    def in_all(self, working: Working) -> Working:
        settings, quantization = self._shop.store.settings.current, self._origin.spec.quantization
        return advice.with_unpacking(self._shop.pool, settings, self._base, self.shape, quantization, working)

    def with_own_base(self, working: Working) -> Working:
        """For a process that shares nothing with the engine."""
        return lambda width: working(width) + self.shape.weight_bytes(self._origin.spec.quantization, width)

    def fit(self, working: Working) -> Fit:
        shop, what, own = self._shop, f"Training {self._name}", self.in_all(working)
        if self._origin.recipe.launcher != "thread":
            return fit_apart(
                shop, what, self._origin.recipe, self.with_own_base(own), guest_bytes(shop, self.consulted, None)
            )
        guests = guest_bytes(shop, self.consulted, self._origin.spec)
        return advice.fit(shop.bases, shop.pool, what, self._origin.spec, lambda w: own(w) + guests(w), whole=True)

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
                first_step = 1 + sum(layout.summary.steps for layout in layouts)
                layout = (
                    self._pulled(stage.recipe, first_step)
                    if stage.recipe.pulls
                    else self._stage(stage, first_step, measure)
                )
            except InvalidInputError as error:
                raise InvalidInputError(f"{label}{error}") from None
            findings = [found.model_copy(update={"message": label + found.message}) for found in layout.findings]
            layouts.append(replace(layout, findings=findings, notes=[label + note for note in layout.notes]))
        return layouts

    def findings(self, layouts: list[Layout]) -> list[Finding]:
        of_run = list(checks.unused_keys(self._origin.recipe))
        if self._origin.recipe.launcher == "tinker":
            longest = max(layout.footprint.longest for layout in layouts)
            of_run += tinker_findings(self._shop, self._origin.spec, [layout.recipe for layout in layouts], longest)
        return [*self._origin.findings, *of_run, *(finding for layout in layouts for finding in layout.findings)]

    def _pulled(self, recipe: Recipe, first_step: int) -> Layout:
        settings, limit = self._shop.store.settings.current, min(recipe.max_length, self._context)
        layout = pulled_layout(recipe, first_step, settings, self.shape, limit, self.fit)
        layout.findings.extend(checks.layer_findings(self._base, recipe) if self._base else ())
        return layout

    def _stage(self, stage: Stage, first_step: int, measure: Measure) -> Layout:
        assert stage.data, "the run's data stands in"
        choices, method, reader = Choices(stage.recipe, []), stage.recipe.method, self.reader(stage.recipe)
        chosen = select(self._shop.library, stage.data, stage.map or {}, stage.validation_data, choices, self._task)
        plugins, rewards, environment = self._shop.store.plugins, None, None
        if method == "grpo" and not chosen.training.made:
            rewards = Rewards(stage.recipe, plugins)
            if name := stage.recipe.environment:
                environment = make_environment(name, stage.recipe.environment_options, plugins)
        tasks = _checked_tasks(environment, chosen) if environment else []
        demands = [environment.demands(task) for task in tasks] if environment else []
        self.consulted |= {demand.model for of_task in demands for demand in of_task}
        if rewards and stage.recipe.judge:
            self.consulted.add(stage.recipe.judge)
        limit = min(stage.recipe.max_length, self._context)
        training, validation, both = measure(method, reader, limit, chosen)
        kept = training.kept() or [limit]
        examples = max(1, round(len(kept) * training.scale))
        steps = choices.schedule(self.shape, examples)
        shared, completion = _shared(method, reader, chosen.training), stage.recipe.max_completion_length
        if environment:
            turns = max(environment.turns(task) or stage.recipe.max_turns for task in tasks)
            completion = min(limit, turns * (completion + _OBSERVATION_TOKENS))
        elif method == "grpo" and not rewards:
            completion = both.longest
        completion = max(1, min(completion, self._context - both.longest))
        footprint = Footprint(self.shape, choices.recipe, both.longest, shared, completion, fmean(kept))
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
        if rewards and stage.recipe.sync_method == "nccl":
            findings += vllm_findings(self._shop, stage.recipe, self._origin.spec.model, both.longest + completion)
        return Layout(
            recipe=choices.recipe,
            summary=summary,
            training=training,
            validation=validation,
            footprint=replace(footprint, recipe=choices.recipe),
            micro_batch=micro_batch,
            findings=findings,
            notes=choices.notes,
            chosen=chosen,
            rewards=rewards,
            environment=environment,
            episode_demands=demands,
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
            yield info("not_measured", message, "The run checks them.")
        yield from checks.recipe_findings(recipe)
        if rewards:
            yield from checks.reward_findings(rewards, chosen.training)
        yield from launch_findings(self._shop, recipe)
        if rewards and recipe.judge and (doubt := judge.warning_about(self._shop.store, recipe.judge)):
            yield warning("weak_judge", doubt, "")


def _checked_tasks(environment: Environment, chosen: Selection) -> list[TaskRow]:
    """Every task must be playable. Returns a few, to estimate by."""
    for side in (chosen.training, chosen.validation):
        for row, content in zip(side.rows, side.contents(), strict=True):
            try:
                environment.check(_task(content))
            except InvalidInputError as error:
                raise InvalidInputError(f"Row {row.row} of {side.table.dataset.name}: {error}") from None
    return list(map(_task, chosen.training.some(_TASKS_SAMPLED).contents()))


def _task(content: Content) -> TaskRow:
    return task_of(unrendered(content))


def _shared(method: Method, reader: Reader | None, side: Side) -> int:
    if reader is None:
        return 0
    rows = [ids_of(item) for _, items in reader.items(method, side.some(_ROWS_COMPARED)) for item in items]
    return len(reduce(lambda opening, ids: opening[: shared_length(opening, ids)], rows)) if len(rows) > 1 else 0
