"""The check before a run again, now on every row, keeping their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.index import conversation_of
from ...data.manager import DatasetManager
from ...data.rendering import Renderer
from ...models.bases import Base, BaseSpec
from ...models.memory import estimate
from ...rollouts.types import Prompt
from ...schema.recipe import Method
from ...schema.training import Finding, Run, RunStage
from ..services import TrainingServices
from .checks import LengthStats, Limit
from .initial_model import InitialModel, find_initial_model
from .planner import RunPlanner
from .selection import DataSelection, DataSplit
from .stage_plan import StagePlan
from .tokenizing import ExampleTokenizer, Item

_LONGEST_SCORED = 256
"""Longer answers would take too long to write at every evaluation."""


@dataclass(frozen=True)
class ReadyStage:
    stage_plan: StagePlan
    training: list[Item]
    validation: list[Item]
    samples: list[Prompt]
    questions: Sequence[Prompt] = ()
    """The held-out prompts whose replies are scored."""
    longest_answer: int = 0


@dataclass(frozen=True)
class Prepared:
    base: Base
    initial: InitialModel
    planner: RunPlanner
    renderer: Renderer
    stages: list[ReadyStage]
    findings: list[Finding]
    chat_prompt: str


@dataclass
class _Tokenizer:
    library: DatasetManager
    sides: dict[int, list[list[Item]]] = field(default_factory=dict)
    """The training and the validation items, by the id of each stage's selection, which may be measured twice."""

    def __call__(
        self, method: Method, reader: ExampleTokenizer | None, limit: Limit, chosen: DataSelection
    ) -> tuple[LengthStats, ...]:
        assert reader, "a job has its base"
        self.sides[id(chosen)] = sides = []
        tallies = []
        for side in (chosen.training, chosen.validation):
            rows = list(reader.items(method, side))
            items = [found for _, found in rows]
            if method == "grpo" and side.table.kind == "chat":
                items = self._with_columns(side, items, reader.task)
            sides.append([item for found in items for item in found])
            tallies.append(LengthStats([length for length, _ in rows], len(rows), limit))
        lengths = [length for stats in tallies for length in stats.lengths]
        return *tallies, LengthStats(lengths, len(lengths), limit)

    def _with_columns(self, side: DataSplit, items: list[list[Item]], task: OperationContext) -> list[list[Item]]:
        """A row with a reply keeps only its conversation, and a reward plug-in may want the rest."""
        table = self.library.as_prompts(side.table, task)
        places = sorted(set(table.positions()).intersection(row.position for row in side.rows))
        rest = dict(zip(places, table.contents(places), strict=True))
        return [
            [
                replace(item, columns=rest.get(row.position, {}) | item.columns)
                for item in found
                if isinstance(item, Prompt)
            ]
            for row, found in zip(side.rows, items, strict=True)
        ]


def prepare(services: TrainingServices, run: Run, task: OperationContext) -> Prepared:
    # As they were when the run was queued, whatever has been edited since.
    spec = BaseSpec(run.base, run.quantization, run.revision, run.context_length)
    initial = replace(
        find_initial_model(services.store, run.archetype, run.recipe), spec=spec, system_prompt=run.system_prompt
    )
    here = run.recipe.trains_here
    base = estimate.obtain(services.bases, services.pool, spec, task) if here else services.bases.fetch(spec, task)
    task.report("Reading the data")
    planner, tokenizer = RunPlanner(services, run.archetype, initial, base, task), _Tokenizer(services.library)
    stage_plans = planner.lay_out(run.dataset, run.map, run.validation_dataset, tokenizer)
    findings, stages = planner.findings(stage_plans), []
    for finding in findings:
        if finding.severity == "error":
            raise InvalidInputError(str(finding))
    if run.step and run.stages:
        stage_plans = list(map(_as_begun, stage_plans, run.stages))
    chat_prompt = run.system_prompt
    for stage_plan in stage_plans:
        if stage_plan.chosen is None:
            stages.append(ReadyStage(stage_plan, [], [], []))
            continue
        training, validation = tokenizer.sides[id(stage_plan.chosen)]
        reader, chosen = planner.reader(stage_plan.training.limit), stage_plan.chosen
        assert reader, "a job has its base"
        # GRPO has its rollouts to read.
        count = 0 if stage_plan.recipe.method == "grpo" else stage_plan.recipe.num_samples
        samples = reader.samples(chosen.validation if chosen.validation.rows else chosen.training, count)
        stages.append(ReadyStage(stage_plan, training, validation, samples, *_questions(stage_plan, chosen, reader)))
    if last := stage_plans[-1].chosen:
        chat_prompt = _chat_prompt(last.training, run.system_prompt)
    return Prepared(
        base, initial, planner, services.bases.renderer(base, initial.template), stages, findings, chat_prompt
    )


def _as_begun(stage_plan: StagePlan, begun: RunStage) -> StagePlan:
    """Keep the steps that a resumed stage began with, even if a later release chooses its rows otherwise."""
    steps = begun.model_dump(include={"first_step", "steps"})
    return replace(stage_plan, summary=stage_plan.summary.model_copy(update=steps))


def _questions(stage_plan: StagePlan, chosen: DataSelection, reader: ExampleTokenizer) -> tuple[list[Prompt], int]:
    """Return the held-out prompts that have a score, and their longest reference in tokens."""
    if stage_plan.recipe.method != "sft" or stage_plan.answers not in ("label", "json"):
        return [], 0
    sized = [
        (one, len(reader.renderer.encode_text(one.reference or ""))) for one in reader.questions(chosen.validation)
    ]
    short = [(prompt, tokens) for prompt, tokens in sized if tokens <= _LONGEST_SCORED]
    if len(short) <= len(sized) / 2:
        return [], 0
    return [prompt for prompt, _ in short], max(tokens for _, tokens in short)


def _chat_prompt(side: DataSplit, default: str) -> str:
    """The system prompt that chat should send to the finished version: the data's own, if every row has the same."""
    if side.table.kind == "text":
        return default
    firsts = (conversation_of(content)[0] for content in side.contents())
    prompts: set[str] = {first["content"] if first["role"] == "system" else default for first in firsts}
    return prompts.pop() if len(prompts) == 1 else default
