"""A run worked out stage by stage, loading no weights. The check before a run and the job itself share this."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from statistics import fmean
from typing import NamedTuple, Protocol

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.lengths import TEXT_PIECE_TOKENS
from ...data.rendering import Renderer, shared_length
from ...integrations.atropos.stage_plan import atropos_stage_plan
from ...integrations.tinker.preflight import tinker_findings
from ...integrations.vllm.preflight import vllm_findings
from ...models.bases import Base
from ...models.memory import estimate
from ...models.pool import MemoryEstimate
from ...rollouts import judge
from ...rollouts.environments.base import Environment, TaskRow
from ...rollouts.environments.registry import make_environment
from ...rollouts.episode import task_of
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.data import Content
from ...schema.models import Fit
from ...schema.recipe import Method, Recipe, RecipeStage
from ...schema.training import Finding, RunStage
from ..findings import info, warning
from ..launchers.preflight import fit_apart, launch_findings
from ..services import TrainingServices
from . import checks
from .answers import answer_kind
from .auto_config import AutoConfig
from .aux_models import aux_model_bytes
from .checks import LengthStats, Limit
from .initial_model import InitialModel
from .memory_estimate import StageMemory
from .selection import DataSelection, DataSplit, select
from .stage_plan import StagePlan
from .tokenizing import ExampleTokenizer, ids_of, unrendered

_ROWS_COMPARED = 32
_TASKS_SAMPLED = 256
_OBSERVATION_TOKENS = 128
_FEWEST_TOKENS = 256
"""With less memory than this takes, a run is refused."""
_ATROPOS_TOKENS = 2048
"""Its environments' own default."""


class Measure(Protocol):
    def __call__(
        self, method: Method, reader: ExampleTokenizer | None, limit: Limit, chosen: DataSelection
    ) -> tuple[LengthStats, ...]:
        """The training side, the validation side, and both. There is no reader until the base is downloaded."""


class _Sized(NamedTuple):
    training: LengthStats
    validation: LengthStats
    both: LengthStats
    footprint: StageMemory


class RunPlanner:
    def __init__(
        self, services: TrainingServices, name: str, initial: InitialModel, base: Base | None, task: OperationContext
    ) -> None:
        self._services, self._name, self._initial, self._base, self._task = services, name, initial, base, task
        self.shape = base.folder.shape if base else services.bases.shape(initial.spec)
        self._context = base.context if base else initial.spec.context_length or self.shape.context
        self.renderer: Renderer | None = services.bases.renderer(base, initial.template) if base else None
        self.consulted: set[str] = set()
        """The judges and characters of the stages laid out so far."""

    def in_all(self, working: MemoryEstimate) -> MemoryEstimate:
        settings, quantization = self._services.store.settings.current, self._initial.spec.quantization
        return estimate.with_unpacking(self._services.pool, settings, self._base, self.shape, quantization, working)

    def with_own_base(self, working: MemoryEstimate) -> MemoryEstimate:
        """For a process that shares nothing with the engine."""
        return lambda width: working(width) + self.shape.weight_bytes(self._initial.spec.quantization, width)

    def fit(self, working: MemoryEstimate) -> Fit:
        services, what, own = self._services, f"Training {self._name}", self.in_all(working)
        if self._initial.recipe.launcher != "thread":
            return fit_apart(
                services,
                what,
                self._initial.recipe,
                self.with_own_base(own),
                aux_model_bytes(services, self.consulted, None),
            )
        guests = aux_model_bytes(services, self.consulted, self._initial.spec)
        return estimate.fit(
            services.bases, services.pool, what, self._initial.spec, lambda w: own(w) + guests(w), whole=True
        )

    def reader(self, limit: Limit) -> ExampleTokenizer | None:
        return (
            ExampleTokenizer(self.renderer, self._initial.system_prompt, *limit, self._task) if self.renderer else None
        )

    def lay_out(
        self, dataset: str, columns: Mapping[str, str], held_out: str | None, measure: Measure
    ) -> list[StagePlan]:
        stage_plans: list[StagePlan] = []
        stages = self._initial.recipe.in_stages()
        for number, stage in enumerate(stages, start=1):
            if stage.data is None:
                shared = {"data": dataset, "validation_data": stage.validation_data or held_out}
                stage = stage.model_copy(update={**shared, "map": stage.map or dict(columns)})
            label = f"Stage {number}: " if len(stages) > 1 else ""
            try:
                first_step = 1 + sum(stage_plan.summary.steps for stage_plan in stage_plans)
                stage_plan = (
                    self._pulled(stage.recipe, first_step)
                    if stage.recipe.pulls
                    else self._stage(stage, first_step, measure)
                )
            except InvalidInputError as error:
                raise InvalidInputError(f"{label}{error}") from None
            findings = [found.model_copy(update={"message": label + found.message}) for found in stage_plan.findings]
            stage_plans.append(
                replace(stage_plan, findings=findings, notes=[label + note for note in stage_plan.notes])
            )
        return stage_plans

    def findings(self, stage_plans: list[StagePlan]) -> list[Finding]:
        of_run = list(checks.unused_keys(self._initial.recipe))
        if self._initial.recipe.launcher == "tinker":
            longest = max(stage_plan.footprint.longest for stage_plan in stage_plans)
            of_run += tinker_findings(
                self._services, self._initial.spec, [stage_plan.recipe for stage_plan in stage_plans], longest
            )
        return [
            *self._initial.findings,
            *of_run,
            *(finding for stage_plan in stage_plans for finding in stage_plan.findings),
        ]

    def _pulled(self, recipe: Recipe, first_step: int) -> StagePlan:
        settings, limit = (
            self._services.store.settings.current,
            min(recipe.max_length or _ATROPOS_TOKENS, self._context),
        )
        stage_plan = atropos_stage_plan(recipe, first_step, settings, self.shape, limit, self.fit)
        stage_plan.findings.extend(checks.layer_findings(self._base, recipe) if self._base else ())
        return stage_plan

    def _stage(self, stage: RecipeStage, first_step: int, measure: Measure) -> StagePlan:
        assert stage.data, "the run's data stands in"
        auto, method = AutoConfig(stage.recipe, []), stage.recipe.method
        chosen = select(self._services.library, stage.data, stage.map or {}, stage.validation_data, auto, self._task)
        plugins, rewards, environment = self._services.store.plugins, None, None
        if method == "grpo" and not chosen.training.made:
            rewards = Rewards(stage.recipe, plugins)
            if name := stage.recipe.environment:
                environment = make_environment(name, stage.recipe.environment_options, plugins)
        tasks = _checked_tasks(environment, chosen) if environment else []
        demands = [environment.demands(task) for task in tasks] if environment else []
        self.consulted |= {demand.model for of_task in demands for demand in of_task}
        if rewards and stage.recipe.judge:
            self.consulted.add(stage.recipe.judge)
        auto.decide("truncation", stage.recipe.max_length is not None)
        turns = max(environment.turns(task) or stage.recipe.max_turns for task in tasks) if environment else 0
        size = partial(self._size, auto.recipe, chosen, turns, measure)
        is_text = chosen.training.table.kind == "text"
        sized = size(min(stage.recipe.max_length or (TEXT_PIECE_TOKENS if is_text else self._context), self._context))
        reason = "Text is divided into pieces of" if is_text else "Rows are kept whole, up to the context of"
        if stage.recipe.max_length is None and (most := self._most_that_fits(sized)):
            sized, reason = size(most), "As memory allows, a row has up to"
        training, validation, both, footprint = sized
        auto.decide("max_length", both.limit.tokens, f"{reason} {both.limit.tokens:,} tokens.")
        examples = max(1, round(len(training.kept()) * training.scale))
        steps = auto.schedule(self.shape, examples, validation.usable_rows())
        micro_batch = auto.memory(replace(footprint, recipe=auto.recipe), examples, self.fit)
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
        findings = [*chosen.findings, *self._check(auto.recipe, chosen, training, both, rewards)]
        if rewards and stage.recipe.sync_method == "nccl":
            findings += vllm_findings(
                self._services, stage.recipe, self._initial.spec.model, both.longest + footprint.completion
            )
        return StagePlan(
            recipe=auto.recipe,
            summary=summary,
            training=training,
            validation=validation,
            footprint=replace(footprint, recipe=auto.recipe),
            micro_batch=micro_batch,
            findings=findings,
            notes=auto.notes,
            chosen=chosen,
            rewards=rewards,
            environment=environment,
            episode_demands=demands,
            answers="open" if method == "grpo" else answer_kind(chosen.training),
        )

    def _size(self, recipe: Recipe, chosen: DataSelection, turns: int, measure: Measure, tokens: int) -> _Sized:
        """Measure a stage's rows under a limit. `turns` is the most in an episode, or 0 with no environment."""
        limit = Limit(tokens, bool(recipe.truncation))
        reader = self.reader(limit)
        training, validation, both = measure(recipe.method, reader, limit, chosen)
        shared, completion = _shared(recipe.method, reader, chosen.training), recipe.max_completion_length
        if turns:
            completion = min(tokens, turns * (completion + _OBSERVATION_TOKENS))
        elif recipe.method == "grpo" and chosen.training.made:
            completion = both.longest
        completion = max(1, min(completion, self._context - both.longest))
        mean = fmean(training.kept() or [tokens])
        return _Sized(
            training, validation, both, StageMemory(self.shape, recipe, both.longest, shared, completion, mean)
        )

    def _most_that_fits(self, sized: _Sized) -> int | None:
        """Return the longest limit that memory allows, if the rows need a lower one and most of them are within it."""
        whole, limit = sized.footprint, sized.both.limit
        is_episode = bool(whole.recipe.environment and whole.recipe.plays)

        def is_too_long(tokens: int) -> bool:
            completion = whole.completion if whole.recipe.plays and not is_episode else min(whole.completion, tokens)
            footprint = replace(whole, longest=min(whole.longest, tokens), completion=completion)
            auto = AutoConfig(whole.recipe.model_copy(update={"optim": None}), [])
            micro_batch = auto.memory(footprint, 1, self.fit)
            return not self.fit(micro_batch.job_with_rollouts(replace(footprint, recipe=auto.recipe))).fits

        if not is_too_long(limit.tokens):
            return None
        most = bisect.bisect_left(range(limit.tokens), True, lo=_FEWEST_TOKENS, key=is_too_long) - 1
        is_useful = most >= _FEWEST_TOKENS and not replace(sized.both, limit=limit._replace(tokens=most)).loses_most
        return most if is_useful else None

    def _check(
        self, recipe: Recipe, chosen: DataSelection, training: LengthStats, both: LengthStats, rewards: Rewards | None
    ) -> Iterator[Finding]:
        if self._base and self.renderer:
            yield from checks.token_findings(both, self._context, training)
            yield from checks.model_findings(self._base, self.renderer, recipe, chosen.training.table.kind == "text")
            yield from checks.layer_findings(self._base, recipe)
        else:
            message = f"{self._initial.spec.model} is not downloaded, so lengths are guessed from the text."
            yield info("not_measured", message, "The run checks them.")
        yield from checks.recipe_findings(recipe)
        if rewards:
            yield from checks.reward_findings(rewards, chosen.training)
        yield from launch_findings(self._services, recipe)
        if rewards and recipe.judge and (doubt := judge.warning_about(self._services.store, recipe.judge)):
            yield warning("weak_judge", doubt, "")


def _checked_tasks(environment: Environment, chosen: DataSelection) -> list[TaskRow]:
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


def _shared(method: Method, reader: ExampleTokenizer | None, side: DataSplit) -> int:
    if reader is None:
        return 0
    rows = [ids_of(item) for _, items in reader.items(method, side.some(_ROWS_COMPARED)) for item in items]
    return len(reduce(lambda opening, ids: opening[: shared_length(opening, ids)], rows)) if len(rows) > 1 else 0
