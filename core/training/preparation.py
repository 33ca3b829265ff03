"""The check before a run again, now on every row, keeping their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..data.index import conversation_of
from ..data.library import Library
from ..data.rendering import Renderer
from ..models import advice
from ..models.bases import Base, BaseSpec
from ..rollouts.experience import Prompt
from ..schema.errors import InvalidInputError
from ..schema.recipe import Method
from ..schema.task import Task
from ..schema.training import Finding, Run, RunStage
from .checks import Limit, Tally
from .items import Item, Reader
from .layout import Layout
from .origin import Origin, find_origin
from .selection import Selection, Side
from .surveyor import Surveyor
from .workshop import Workshop

_LONGEST_SCORED = 256
"""Longer answers would take too long to write at every evaluation."""


@dataclass(frozen=True)
class ReadyStage:
    layout: Layout
    training: list[Item]
    validation: list[Item]
    samples: list[Prompt]
    questions: Sequence[Prompt] = ()
    """The held-out prompts whose replies are scored."""
    longest_answer: int = 0


@dataclass(frozen=True)
class Prepared:
    base: Base
    origin: Origin
    surveyor: Surveyor
    renderer: Renderer
    stages: list[ReadyStage]
    findings: list[Finding]
    chat_prompt: str


@dataclass
class _Tokenizer:
    library: Library
    sides: dict[int, list[list[Item]]] = field(default_factory=dict)
    """The training and the validation items, by the id of each stage's selection, which may be measured twice."""

    def __call__(self, method: Method, reader: Reader | None, limit: Limit, chosen: Selection) -> tuple[Tally, ...]:
        assert reader, "a job has its base"
        self.sides[id(chosen)] = sides = []
        tallies = []
        for side in (chosen.training, chosen.validation):
            rows = list(reader.items(method, side))
            items = [found for _, found in rows]
            if method == "grpo" and side.table.kind == "chat":
                items = self._with_columns(side, items, reader.task)
            sides.append([item for found in items for item in found])
            tallies.append(Tally([length for length, _ in rows], len(rows), limit))
        lengths = [length for tally in tallies for length in tally.lengths]
        return *tallies, Tally(lengths, len(lengths), limit)

    def _with_columns(self, side: Side, items: list[list[Item]], task: Task) -> list[list[Item]]:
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


def prepare(shop: Workshop, run: Run, task: Task) -> Prepared:
    # As they were when the run was queued, whatever has been edited since.
    spec = BaseSpec(run.base, run.quantization, run.revision, run.context_length)
    origin = replace(find_origin(shop.store, run.archetype, run.recipe), spec=spec, system_prompt=run.system_prompt)
    here = run.recipe.trains_here
    base = advice.obtain(shop.bases, shop.pool, spec, task) if here else shop.bases.fetch(spec, task)
    task.report("Reading the data")
    surveyor, tokenizer = Surveyor(shop, run.archetype, origin, base, task), _Tokenizer(shop.library)
    layouts = surveyor.lay_out(run.dataset, run.map, run.validation_dataset, tokenizer)
    findings, stages = surveyor.findings(layouts), []
    for finding in findings:
        if finding.severity == "error":
            raise InvalidInputError(str(finding))
    if run.step and run.stages:
        layouts = list(map(_as_begun, layouts, run.stages))
    chat_prompt = run.system_prompt
    for layout in layouts:
        if layout.chosen is None:
            stages.append(ReadyStage(layout, [], [], []))
            continue
        training, validation = tokenizer.sides[id(layout.chosen)]
        reader, chosen = surveyor.reader(layout.training.limit), layout.chosen
        assert reader, "a job has its base"
        # GRPO has its rollouts to read.
        count = 0 if layout.recipe.method == "grpo" else layout.recipe.num_samples
        samples = reader.samples(chosen.validation if chosen.validation.rows else chosen.training, count)
        stages.append(ReadyStage(layout, training, validation, samples, *_questions(layout, chosen, reader)))
    if last := layouts[-1].chosen:
        chat_prompt = _chat_prompt(last.training, run.system_prompt)
    return Prepared(base, origin, surveyor, shop.bases.renderer(base, origin.template), stages, findings, chat_prompt)


def _as_begun(layout: Layout, begun: RunStage) -> Layout:
    """Keep the steps that a resumed stage began with, even if a later release chooses its rows otherwise."""
    steps = begun.model_dump(include={"first_step", "steps"})
    return replace(layout, summary=layout.summary.model_copy(update=steps))


def _questions(layout: Layout, chosen: Selection, reader: Reader) -> tuple[list[Prompt], int]:
    """Return the held-out prompts that have a score, and their longest reference in tokens."""
    if layout.recipe.method != "sft" or layout.answers not in ("label", "json"):
        return [], 0
    sized = [
        (one, len(reader.renderer.encode_text(one.reference or ""))) for one in reader.questions(chosen.validation)
    ]
    short = [(prompt, tokens) for prompt, tokens in sized if tokens <= _LONGEST_SCORED]
    if len(short) <= len(sized) / 2:
        return [], 0
    return [prompt for prompt, _ in short], max(tokens for _, tokens in short)


def _chat_prompt(side: Side, default: str) -> str:
    """The system prompt that chat should send to the finished version: the data's own, if every row has the same."""
    if side.table.kind == "text":
        return default
    firsts = (conversation_of(content)[0] for content in side.contents())
    prompts: set[str] = {first["content"] if first["role"] == "system" else default for first in firsts}
    return prompts.pop() if len(prompts) == 1 else default
