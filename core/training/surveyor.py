"""A run worked out stage by stage, loading no weights. The check before a run and the job itself share this."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from statistics import fmean
from typing import NamedTuple, Protocol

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
from .answers import answer_kind
from .atropos.layout import pulled_layout
from .checks import Limit, Tally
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
_TEXT_PIECE_TOKENS = 1024
_FEWEST_TOKENS = 256
"""With less memory than this takes, a run is refused."""
_ATROPOS_TOKENS = 2048
"""Its environments' own default."""


class Measure(Protocol):
    def __call__(self, method: Method, reader: Reader | None, limit: Limit, chosen: Selection) -> tuple[Tally, ...]:
        """The training side, the validation side, and both. There is no reader until the base is downloaded."""


class _Sized(NamedTuple):
    training: Tally
    validation: Tally
    both: Tally
    footprint: Footprint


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

    def reader(self, limit: Limit) -> Reader | None:
        return Reader(self.renderer, self._origin.system_prompt, *limit, self._task) if self.renderer else None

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
        settings, limit = self._shop.store.settings.current, min(recipe.max_length or _ATROPOS_TOKENS, self._context)
        layout = pulled_layout(recipe, first_step, settings, self.shape, limit, self.fit)
        layout.findings.extend(checks.layer_findings(self._base, recipe) if self._base else ())
        return layout

    def _stage(self, stage: Stage, first_step: int, measure: Measure) -> Layout:
        assert stage.data, "the run's data stands in"
        choices, method = Choices(stage.recipe, []), stage.recipe.method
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
        choices.decide("truncation", stage.recipe.max_length is not None)
        turns = max(environment.turns(task) or stage.recipe.max_turns for task in tasks) if environment else 0
        size = partial(self._size, choices.recipe, chosen, turns, measure)
        is_text = chosen.training.table.kind == "text"
        sized = size(min(stage.recipe.max_length or (_TEXT_PIECE_TOKENS if is_text else self._context), self._context))
        reason = "Text is divided into pieces of" if is_text else "Rows are kept whole, up to the context of"
        if stage.recipe.max_length is None and (most := self._most_that_fits(sized)):
            sized, reason = size(most), "As memory allows, a row has up to"
        training, validation, both, footprint = sized
        choices.decide("max_length", both.limit.tokens, f"{reason} {both.limit.tokens:,} tokens.")
        examples = max(1, round(len(training.kept()) * training.scale))
        steps = choices.schedule(self.shape, examples, validation.usable_rows())
        micro_batch = choices.memory(replace(footprint, recipe=choices.recipe), examples, self.fit)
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
            findings += vllm_findings(
                self._shop, stage.recipe, self._origin.spec.model, both.longest + footprint.completion
            )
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
            answers="open" if method == "grpo" else answer_kind(chosen.training),
        )

    def _size(self, recipe: Recipe, chosen: Selection, turns: int, measure: Measure, tokens: int) -> _Sized:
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
        return _Sized(training, validation, both, Footprint(self.shape, recipe, both.longest, shared, completion, mean))

    def _most_that_fits(self, sized: _Sized) -> int | None:
        """Return the longest limit that memory allows, if the rows need a lower one and most of them are within it."""
        whole, limit = sized.footprint, sized.both.limit
        is_episode = bool(whole.recipe.environment and whole.recipe.plays)

        def is_too_long(tokens: int) -> bool:
            completion = whole.completion if whole.recipe.plays and not is_episode else min(whole.completion, tokens)
            footprint = replace(whole, longest=min(whole.longest, tokens), completion=completion)
            choices = Choices(whole.recipe.model_copy(update={"optim": None}), [])
            micro_batch = choices.memory(footprint, 1, self.fit)
            return not self.fit(micro_batch.job_with_rollouts(replace(footprint, recipe=choices.recipe))).fits

        if not is_too_long(limit.tokens):
            return None
        most = bisect.bisect_left(range(limit.tokens), True, lo=_FEWEST_TOKENS, key=is_too_long) - 1
        is_useful = most >= _FEWEST_TOKENS and not replace(sized.both, limit=limit._replace(tokens=most)).loses_most
        return most if is_useful else None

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
