"""Plans a run stage by stage, loading no weights. The check before a run and the job itself share this."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple, Protocol

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.lengths import TEXT_PIECE_TOKENS
from ...data.rendering import shared_prefix
from ...models.bases import Base
from ...models.pool import MemoryEstimate
from ...rollouts.environments.base import Environment, TaskRow
from ...rollouts.environments.registry import make_environment
from ...rollouts.episode import task_of
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.data import Content
from ...schema.models import Fit
from ...schema.recipe import Method, Recipe, RecipeStage
from ...schema.training import Finding, RunStage
from ...store.tables.runs import StageSplit
from ..findings import info, warning
from ..protocols import Implementations
from ..services import TrainingServices
from . import checks
from .answers import answer_kind
from .auto_config import AutoConfig
from .base import Planner
from .checks import LengthStats, Limit
from .held_out import SuiteRows
from .initial_model import InitialModel
from .memory_estimate import StageMemory, TeacherSize
from .selection import DataSelection, DataSplit, select
from .stage_plan import StagePlan
from .teacher import TeacherPlan
from .tokenizing import ExampleTokenizer, ids_of, unrendered

_ROWS_COMPARED = 32
_TASKS_SAMPLED = 256
_OBSERVATION_TOKENS = 128
_FEWEST_TOKENS = 256
"""With less memory than this takes, a run is refused."""
_NO_REFIT = warning("unused_key", "refit is set, but needs rows held out of the data, and a run on this machine.", "")


class Measure(Protocol):
    def __call__(
        self, method: Method, tokenizer: ExampleTokenizer | None, limit: Limit, chosen: DataSelection
    ) -> tuple[LengthStats, ...]:
        """Measure the training split, the validation split, and both. The tokenizer needs a downloaded base."""


class _Sized(NamedTuple):
    training: LengthStats
    validation: LengthStats
    both: LengthStats
    memory: StageMemory


class RunPlanner(Planner):
    def __init__(
        self,
        services: TrainingServices,
        implementations: Implementations,
        name: str,
        initial: InitialModel,
        base: Base | None,
        task: OperationContext,
    ) -> None:
        super().__init__(services, name, initial, base, task)
        self._implementations, self._launcher = implementations, implementations.launchers[initial.recipe.launcher]
        self._suite = SuiteRows.of(services.store, services.library, name, task)
        self.in_engine, self.manages_memory = self._launcher.in_engine, self._launcher.manages_memory

    def fit(self, working: MemoryEstimate) -> Fit:
        return self._launcher.fit(self, self.with_copies(working))

    def plan_stages(
        self,
        dataset: str,
        columns: Mapping[str, str],
        held_out: str | None,
        measure: Measure,
        begun: Sequence[StageSplit | None] = (),
    ) -> list[StagePlan]:
        """Plan each stage, and a refit if one is due. `begun` has the splits of a run that has already made them."""
        plans: list[StagePlan] = []
        stages = self.initial.recipe.in_stages()
        for number, stage in enumerate(stages, start=1):
            if stage.data is None:
                shared = {"data": dataset, "validation_data": stage.validation_data or held_out}
                stage = stage.model_copy(update={**shared, "map": stage.map or dict(columns)})
            label = f"Stage {number}: " if len(stages) > 1 else ""
            split = begun[number - 1] if number <= len(begun) else None
            try:
                first_step = 1 + sum(plan.summary.steps for plan in plans)
                plan = self._external_stage(stage.recipe, first_step) or self._stage(stage, first_step, measure, split)
            except InvalidInputError as error:
                raise InvalidInputError(f"{label}{error}") from None
            findings = [found.model_copy(update={"message": label + found.message}) for found in plan.findings]
            plans.append(replace(plan, findings=findings, notes=[label + note for note in plan.notes]))
        return (
            [*plans, plans[-1].refit()]
            if plans[-1].recipe.refit and self._may_refit(plans[-1].recipe, plans[-1].chosen)
            else plans
        )

    def _may_refit(self, recipe: Recipe, chosen: DataSelection | None) -> bool:
        """Tell whether a run could learn its held-out rows. Those that the user set apart never are."""
        has_rows = chosen is not None and bool(chosen.split.validation)
        return has_rows and recipe.method == "sft" and not self.initial.recipe.stages and self._launcher.has_adapters

    def findings(self, plans: list[StagePlan]) -> list[Finding]:
        of_run = [*self.initial.findings, *checks.unused_keys(self.initial.recipe)]
        return [*of_run, *self._launcher.preflight(self, plans), *(found for plan in plans for found in plan.findings)]

    def _external_stage(self, recipe: Recipe, first_step: int) -> StagePlan | None:
        if not (source := self._implementations.external_source(recipe)):
            return None
        plan = source.plan_stage(self, recipe, first_step)
        plan.findings.extend([*checks.recipe_findings(recipe), *source.preflight(self, plan)])
        plan.findings.extend(checks.layer_findings(self._base, recipe) if self._base else ())
        return plan

    def _stage(self, stage: RecipeStage, first_step: int, measure: Measure, begun: StageSplit | None) -> StagePlan:
        assert stage.data, "the run's data stands in"
        auto, method = AutoConfig(stage.recipe, []), stage.recipe.method
        chosen = select(
            self.services.library,
            stage.data,
            stage.map or {},
            stage.validation_data,
            auto,
            self._task,
            self._suite,
            begun,
        )
        plugins, rewards, environment = self.services.store.plugins, None, None
        if method == "grpo" and not chosen.training.made:
            rewards = Rewards(stage.recipe, plugins)
            if name := stage.recipe.environment:
                environment = make_environment(name, stage.recipe.environment_options, plugins)
        tasks = _checked_tasks(environment, chosen) if environment else []
        calls = [environment.demands(task) for task in tasks] if environment else []
        self.consulted |= {call.model for of_task in calls for call in of_task}
        if rewards and stage.recipe.judge:
            self.consulted.add(stage.recipe.judge)
        teacher, teacher_size, context = None, None, self.context
        if method == "distill":
            teacher, teacher_size = self._teacher(stage.recipe, chosen.training, is_first=first_step == 1)
            context = min(context, teacher.context - teacher_size.extra)
        auto.decide("truncation", stage.recipe.max_length is not None)
        turns = max(environment.turns(task) or stage.recipe.max_turns for task in tasks) if environment else 0
        size = partial(self._size, auto.recipe, chosen, turns, teacher_size, measure)
        is_text = chosen.training.table.kind == "text"
        sized = size(min(stage.recipe.max_length or (TEXT_PIECE_TOKENS if is_text else context), context))
        reason = "Text is divided into pieces of" if is_text else "Rows are kept whole, up to the context of"
        if stage.recipe.max_length is None and (most := self._most_that_fits(sized)):
            sized, reason = size(most), "As memory allows, a row has up to"
        training, validation, both, memory = sized
        auto.decide("max_length", both.limit.tokens, f"{reason} {both.limit.tokens:,} tokens.")
        examples = max(1, round(len(training.kept()) * training.scale))
        answers = "open" if stage.recipe.reads_prompts else answer_kind(chosen.training)
        may_refit = self._may_refit(stage.recipe, chosen)
        chosen.findings.extend([_NO_REFIT] if stage.recipe.refit and method == "sft" and not may_refit else ())
        if answers == "label" and method == "sft":
            labels = len({row.label for row in chosen.training.rows})
            auto.for_labels(examples, labels, may_refit=may_refit and stage.recipe.validation_split is None)
        steps = auto.schedule(self.shape, examples, validation.usable_rows(), is_scored=answers in ("label", "json"))
        micro_batch = self.size_micro_batch(auto, replace(memory, recipe=auto.recipe), examples)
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
        plan = StagePlan(
            recipe=auto.recipe,
            summary=summary,
            training=training,
            validation=validation,
            memory=replace(memory, recipe=auto.recipe),
            micro_batch=micro_batch,
            findings=[*chosen.findings, *self._check(auto.recipe, chosen, training, both, context)],
            notes=auto.notes,
            chosen=chosen,
            rewards=rewards,
            environment=environment,
            episode_calls=calls,
            answers=answers,
            teacher=teacher,
        )
        source, backend = self._implementations.rollouts_for(plan)
        plan.findings.extend(source.preflight(self, plan) if source else ())
        plan.findings.extend(self._launcher.preflight_stage(self, plan.recipe))
        plan.findings.extend(backend.preflight(self, plan, both.longest + memory.completion) if backend else ())
        return plan

    def _teacher(self, recipe: Recipe, rows: DataSplit, *, is_first: bool) -> tuple[TeacherPlan, TeacherSize]:
        """Plan a stage's teacher, or raise if the student cannot learn from it."""
        if not self.in_engine:
            raise InvalidInputError(
                f"The teacher is in this engine, where the launcher {recipe.launcher} does not train. "
                "Set launcher to thread."
            )
        teacher, tokenizer = (
            TeacherPlan.of(self.services, self.initial, str(recipe.teacher)),
            self.tokenizer(Limit(self.context, False)),
        )
        teacher.require_same_vocabulary(self.services, self.initial.spec, self.renderer)
        prompts = tokenizer.samples(rows, _ROWS_COMPARED) if tokenizer else []
        if is_first:
            teacher.require_other_than(self.initial, prompts)
        extra = teacher.extra_tokens(prompts)
        if prompts and extra + min(len(prompt.ids) for prompt in prompts) >= teacher.context:
            raise InvalidInputError(
                f"The system prompt of {recipe.teacher} leaves no room for a reply in its context of "
                f"{teacher.context:,} tokens. Shorten it."
            )
        return teacher, TeacherSize(teacher.shape, extra)

    def _size(
        self,
        recipe: Recipe,
        chosen: DataSelection,
        turns: int,
        teacher: TeacherSize | None,
        measure: Measure,
        tokens: int,
    ) -> _Sized:
        """Measure a stage's rows under a limit. `turns` is the most in an episode, or 0 with no environment."""
        limit = Limit(tokens, bool(recipe.truncation))
        tokenizer = self.tokenizer(limit)
        training, validation, both = measure(recipe.method, tokenizer, limit, chosen)
        shared, completion = _shared(recipe.method, tokenizer, chosen.training), recipe.max_completion_length
        if turns:
            completion = min(tokens, turns * (completion + _OBSERVATION_TOKENS))
        elif recipe.method == "grpo" and chosen.training.made:
            completion = both.longest
        completion = max(1, min(completion, self.context - both.longest))
        mean = fmean(training.kept() or [tokens])
        memory = StageMemory(self.shape, recipe, both.longest, shared, completion, mean, teacher)
        return _Sized(training, validation, both, memory)

    def _most_that_fits(self, sized: _Sized) -> int | None:
        """Return the longest limit that memory allows, if the rows need a lower one and most of them are within it."""
        whole, limit = sized.memory, sized.both.limit
        is_episode = bool(whole.recipe.environment and whole.recipe.method == "grpo")

        def is_too_long(tokens: int) -> bool:
            completion = whole.completion if whole.recipe.plays and not is_episode else min(whole.completion, tokens)
            memory = replace(whole, longest=min(whole.longest, tokens), completion=completion)
            auto = AutoConfig(whole.recipe.model_copy(update={"optim": None}), [])
            micro_batch = self.size_micro_batch(auto, memory, 1)
            return not self.fit(micro_batch.job_with_rollouts(replace(memory, recipe=auto.recipe))).fits

        if not is_too_long(limit.tokens):
            return None
        most = bisect.bisect_left(range(limit.tokens), True, lo=_FEWEST_TOKENS, key=is_too_long) - 1
        is_useful = most >= _FEWEST_TOKENS and not replace(sized.both, limit=limit._replace(tokens=most)).loses_most
        return most if is_useful else None

    def _check(
        self, recipe: Recipe, chosen: DataSelection, training: LengthStats, both: LengthStats, context: int
    ) -> Iterator[Finding]:
        if self._base and self.renderer:
            yield from checks.token_findings(both, context, training)
            yield from checks.model_findings(self._base, self.renderer, recipe, chosen.training.table.kind == "text")
            yield from checks.layer_findings(self._base, recipe)
        else:
            message = f"{self.initial.spec.model} is not downloaded, so lengths are guessed from the text."
            yield info("not_measured", message, "The run checks them.")
        yield from checks.recipe_findings(recipe)


def _checked_tasks(environment: Environment, chosen: DataSelection) -> list[TaskRow]:
    """Check every task against the environment. Returns a few, to estimate by."""
    for split in (chosen.training, chosen.validation):
        for row, content in zip(split.rows, split.contents(), strict=True):
            try:
                environment.check(_task(content))
            except InvalidInputError as error:
                raise InvalidInputError(f"Row {row.row} of {split.table.dataset.name}: {error}") from None
    return list(map(_task, chosen.training.some(_TASKS_SAMPLED).contents()))


def _task(content: Content) -> TaskRow:
    return task_of(unrendered(content))


def _shared(method: Method, tokenizer: ExampleTokenizer | None, split: DataSplit) -> int:
    if tokenizer is None:
        return 0
    rows = [ids_of(item) for _, items in tokenizer.items(method, split.some(_ROWS_COMPARED)) for item in items]
    return len(shared_prefix(rows)) if len(rows) > 1 else 0
