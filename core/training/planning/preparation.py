"""Prepares a run: plans it again on every row, and keeps their tokens."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ...common.operation import OperationContext
from ...common.text import column_key
from ...data.index import conversation_of
from ...data.lengths import measure
from ...data.manager import DatasetManager
from ...data.rendering import Example, Renderer
from ...models import runtime
from ...models.bases import BaseSpec
from ...models.memory import estimate
from ...rollouts.types import Prompt
from ...schema.archetypes import ClosedOutput, DefaultSampling, Version
from ...schema.data import MODEL_WRITTEN
from ...schema.evaluation import AGREEMENT, ANSWER_CHECKS, EXACT, JSON_FIELDS, LOSS
from ...schema.names import BASE
from ...schema.recipe import Method
from ...schema.training import REWARD, Run, RunStage
from ...serving.output.structured_output import closed_constraint
from ...serving.resolve import find_version
from ...store.store import Store
from ...store.tables.runs import RunSetup, StageSplit
from ..findings import raise_first_error
from ..protocols import Implementations
from ..services import TrainingServices
from ..stage_data import StageData
from .answers import closed_output
from .base import Prepared
from .checks import LengthStats, Limit
from .initial_model import find_initial_model
from .planner import RunPlanner
from .selection import DataSelection, DataSplit
from .stage_plan import REFIT_REPEATS, StagePlan, scored
from .teacher import spec_of
from .tokenizing import ExampleTokenizer, Item, Pair
from .unrecorded_split import UNRECORDED

_LONGEST_SCORED = 256
"""Longer answers would take too long to write at every evaluation."""
_REPLIES_CHECKED = 64


def _default_sampling(
    plans: list[StagePlan], data: list[StageData], inherited: DefaultSampling, closed: ClosedOutput | None
) -> DefaultSampling:
    """Return the new version's defaults: greedy if a task has one right answer, with room for the longest reply."""
    stages = zip(plans, data, strict=True)
    is_greedy = any(plan.answers != "open" or ANSWER_CHECKS & set(plan.recipe.rewards) for plan in plans)
    lengths = [_reply_length(item) for plan, its in stages if plan.has_replies for item in its.training]
    lengths += [plan.recipe.max_completion_length for plan in plans if plan.recipe.plays]
    longest = max([inherited.longest_reply, *lengths])
    temperature = plans[-1].teacher.route.temperature if plans[-1].teacher else inherited.temperature
    return DefaultSampling(temperature=0 if is_greedy else temperature, longest_reply=longest, closed=closed)


def _reply_length(item: Item) -> int:
    """Count from the first trained token, which for several turns is more than any one reply."""
    example = item.chosen if isinstance(item, Pair) else item
    if not isinstance(example, Example):
        return 0
    length, first_label = measure(example)
    return length - first_label


@dataclass
class _KeepTokens:
    library: DatasetManager
    splits: dict[int, list[list[Item]]] = field(default_factory=dict)
    """The training and the validation items, by the id of each stage's selection, which may be measured twice."""

    def __call__(
        self, method: Method, tokenizer: ExampleTokenizer | None, limit: Limit, chosen: DataSelection
    ) -> tuple[LengthStats, ...]:
        assert tokenizer, "a job has its base"
        self.splits[id(chosen)] = splits = []
        measured = []
        for split in (chosen.training, chosen.validation):
            rows = list(tokenizer.items(method, split))
            items = [found for _, found in rows]
            if method == "grpo" and split.table.kind == "chat":
                items = self._with_columns(split, items, tokenizer.task)
            splits.append([item for found in items for item in found])
            measured.append(LengthStats([length for length, _ in rows], len(rows), limit))
        lengths = [length for stats in measured for length in stats.lengths]
        return *measured, LengthStats(lengths, len(lengths), limit)

    def _with_columns(self, split: DataSplit, items: list[list[Item]], task: OperationContext) -> list[list[Item]]:
        """Give prompts their rows' other columns, which a chat row drops and a reward plug-in may want."""
        table = self.library.as_prompts(split.table, task)
        places = sorted(set(table.positions()).intersection(row.position for row in split.rows))
        rest = dict(zip(places, table.contents(places), strict=True))
        return [
            [
                replace(item, columns=rest.get(row.position, {}) | item.columns)
                for item in found
                if isinstance(item, Prompt)
            ]
            for row, found in zip(split.rows, items, strict=True)
        ]


def prepare(services: TrainingServices, implementations: Implementations, run: Run, task: OperationContext) -> Prepared:
    # As they were when the run was queued, whatever has been edited since.
    spec = BaseSpec(run.base, run.quantization, run.revision, run.context_length)
    initial = find_initial_model(services.store, run.archetype, run.recipe)
    initial = replace(initial, spec=spec, system_prompt=run.system_prompt, thinking=run.thinking, teachers=run.teachers)
    here = run.recipe.trains_here
    base = estimate.obtain(services.bases, services.pool, spec, task) if here else services.bases.fetch(spec, task)
    for teacher in run.teachers.values():
        estimate.obtain(services.bases, services.pool, spec_of(teacher), task)
    task.report("Reading the data")
    planner, tokens = (
        RunPlanner(services, implementations, run.archetype, initial, base, task),
        _KeepTokens(services.library),
    )
    begun = _splits_made(services.store, run)
    plans = planner.plan_stages(run.dataset, run.map, run.validation_dataset, tokens, begun)
    findings, data = planner.findings(plans), list[StageData]()
    if run.step:
        # Its layers are its checkpoint's.
        findings = [found for found in findings if found.code != "unknown_layer"]
    raise_first_error(findings)
    if run.step and run.stages:
        plans = list(map(_as_begun, plans, run.stages))
    archetype = services.store.archetypes.get(run.archetype)
    renderer = services.bases.renderer(base, initial.template, initial.thinking)
    parent = find_version(archetype, run.recipe.start_from or BASE)
    closed = _closed_output(planner, scored(plans), parent, renderer)
    for plan in plans:
        if plan.summary.refit:
            data.append(_refit_data(plan, data[-1]))
        else:
            data.append(_stage_data(planner, plan, tokens, is_continued=bool(data or initial.adapter)))
        # A stage's last step needs no pause: the job makes that one, with the stage's result in hand.
        if run.pause_at and 0 < (step := run.pause_at - plan.summary.first_step + 1) < plan.summary.steps:
            data[-1] = replace(data[-1], pause_at=step)
        if closed and archetype.constrained:
            questions = data[-1].questions
            grammar = closed_constraint(closed, renderer, questions[0].ids).lark if questions else None
            data[-1] = replace(data[-1], closed=closed, grammar=grammar)
    last = plans[-1].chosen
    is_unknown = any(split is UNRECORDED for split in begun)
    setup = RunSetup(
        splits=[] if is_unknown else [plan.chosen and plan.chosen.split for plan in scored(plans)],
        template=renderer.template,
        system_prompt=_chat_prompt(last.training, run.system_prompt) if last else run.system_prompt,
        sampling=_default_sampling(plans, data, parent.sampling if parent else DefaultSampling(), closed),
        model_written=_model_written(plans, parent),
    )
    setup.sampling.thinking = run.thinking
    return Prepared(base, planner, renderer, plans, data, findings, setup)


def _model_written(plans: list[StagePlan], parent: Version | None) -> dict[str, int]:
    """Count the generated rows that are trained on, by their teacher, with those of the version that is continued."""
    counts = Counter(parent.provenance.model_written if parent and parent.provenance else {})
    for split in (plan.chosen.training for plan in scored(plans) if plan.chosen):
        if column_key(MODEL_WRITTEN) in map(column_key, split.table.columns):
            marks = (content.get(MODEL_WRITTEN) for content in split.contents())
            counts.update(str(mark.get("teacher")) for mark in marks if isinstance(mark, dict))
    return dict(counts)


def _splits_made(store: Store, run: Run) -> list[StageSplit | None]:
    """Return the splits that a run has made. The runs of a sweep share them, so that their scores can be compared."""
    numbers = [run.run, *(one.run for one in (store.sweeps.get(run.sweep).runs if run.sweep else ()))]
    splits = next((setup.splits for number in numbers if (setup := store.runs.setup(number))), [])
    return [UNRECORDED for _ in run.recipe.in_stages()] if run.step and not splits else splits


def _closed_output(
    planner: RunPlanner, plans: list[StagePlan], parent: Version | None, renderer: Renderer
) -> ClosedOutput | None:
    """Return the set of replies of a version that has learned one closed task, and nothing else."""
    closed = parent.sampling.closed if parent else None
    if teacher := plans[-1].teacher:
        # It ends as a copy of its teacher, unless it brings another task from the version that it continues.
        return teacher.route.closed if parent is None or closed == teacher.route.closed else None
    for plan in plans:
        is_open = closed is None and (parent is not None or plan is not plans[0])
        # Any other reward may teach it to write more than the answer.
        if (
            is_open
            or not (chosen := plan.chosen)
            or plan.environment
            or plan.teacher
            or set(plan.recipe.rewards) - {EXACT, JSON_FIELDS}
        ):
            return None
        rows = chosen.training.rows + (chosen.validation.rows if chosen.split.validation else [])
        closed = closed_output(chosen.training.with_rows(rows), plan.answers, closed)
    tokenizer = planner.tokenizer(plans[-1].training.limit)
    if not (closed and chosen and tokenizer):
        return None
    with runtime.importing():
        from ...serving.output.grammar import accepts
    # A grammar that shut out the data's own replies would make the version wrong.
    prompts = tokenizer.samples(chosen.training, _REPLIES_CHECKED)
    replies = [renderer.encode_text((prompt.reference or "").strip()) for prompt in prompts]
    return closed if accepts(closed_constraint(closed, renderer, []).lark, renderer.tokenizer, replies) else None


def _stage_data(planner: RunPlanner, plan: StagePlan, tokens: _KeepTokens, *, is_continued: bool) -> StageData:
    recipe, steps, tokenizer = plan.recipe, plan.summary.steps, planner.tokenizer(plan.training.limit)
    if (chosen := plan.chosen) is None:
        return StageData(recipe, steps, [], [], [], is_continued)
    assert tokenizer, "a job has its base"
    training, validation = tokens.splits[id(chosen)]
    # GRPO has its rollouts to read.
    count = 0 if recipe.method == "grpo" else recipe.num_samples
    samples = tokenizer.samples(chosen.validation if chosen.validation.rows else chosen.training, count)
    questions, longest = _questions(plan, chosen, tokenizer)
    by_answers = JSON_FIELDS if plan.answers == "json" else EXACT
    by_method = {"grpo": REWARD, "distill": AGREEMENT}.get(recipe.method, by_answers if questions else LOSS)
    metric = by_method if validation else None
    return StageData(recipe, steps, training, validation, samples, is_continued, metric, questions, longest)


def _refit_data(plan: StagePlan, before: StageData) -> StageData:
    training = [*before.training, *list(before.validation) * REFIT_REPEATS]
    return StageData(plan.recipe, plan.summary.steps, training, [], [], is_continued=True)


def _as_begun(plan: StagePlan, begun: RunStage) -> StagePlan:
    """Keep the steps that a resumed stage began with, even if a later release chooses its rows otherwise."""
    steps = begun.model_dump(include={"first_step", "steps"})
    return replace(plan, summary=plan.summary.model_copy(update=steps))


def _questions(plan: StagePlan, chosen: DataSelection, tokenizer: ExampleTokenizer) -> tuple[list[Prompt], int]:
    """Return the held-out prompts that have a score, and the most tokens that a right reply takes."""
    if plan.recipe.method != "sft" or plan.answers not in ("label", "json"):
        return [], 0
    sized = [
        (one, len(tokenizer.renderer.encode_text(one.reference or "")))
        for one in tokenizer.questions(chosen.validation)
    ]
    short = [(prompt, tokens) for prompt, tokens in sized if tokens <= _LONGEST_SCORED]
    if len(short) <= len(sized) / 2:
        return [], 0
    return [prompt for prompt, _ in short], max(tokens for _, tokens in short) + tokenizer.renderer.room_to_think


def _chat_prompt(split: DataSplit, default: str) -> str:
    """Return the finished version's system prompt: the data's own, if every row has the same."""
    if split.table.kind == "text":
        return default
    firsts = (conversation_of(content)[0] for content in split.contents())
    prompts: set[str] = {first["content"] if first["role"] == "system" else default for first in firsts}
    return prompts.pop() if len(prompts) == 1 else default
