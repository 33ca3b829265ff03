"""Previews data as an archetype's model would be given it: lengths, and a row token by token."""

import math
import statistics
from collections.abc import Iterator

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.lengths import TEXT_PIECE_TOKENS, fit, last_end
from ...data.rendering import IGNORED, Example, Renderer
from ...data.table import DatasetTable
from ...models.bases import BaseSpec
from ...schema.data import Lengths, RowTokenQuery, Span, TokenQuery, TokenSequence, TokenView
from ..services import TrainingServices

BINS = 40
SEQUENCES_SHOWN = 16
CUT_TOKENS_SHOWN = 1000
_LONGEST_CHARACTER = 4


def _setting(
    services: TrainingServices, table: DatasetTable, query: TokenQuery, task: OperationContext
) -> tuple[Renderer, str, str, int]:
    archetype = services.store.archetypes.get(query.archetype)
    spec = BaseSpec.of(archetype)
    task.report("Loading the tokenizer")
    context = spec.context_length or services.bases.shape(spec).context
    limit = min(query.max_length or (TEXT_PIECE_TOKENS if table.kind == "text" else context), context)
    return services.bases.renderer_alone(spec, archetype.thinking), archetype.system_prompt, spec.model, limit


def lengths(services: TrainingServices, dataset: str, query: TokenQuery, task: OperationContext) -> Lengths:
    table = services.library.open(dataset, query.map, task)
    table.report()
    renderer, prompt, model, limit = _setting(services, table, query, task)
    measured = services.length_estimator.measure(table, renderer, prompt, task)
    rows = [row for row in measured.sample.values() if not row.refusal]
    if not rows:
        raise InvalidInputError(f"{next(iter(measured.sample.values())).refusal} Choose another archetype.")
    sizes = [row.longest for row in rows]
    step = math.ceil((max(sizes) + 1) / BINS)
    counts = [0] * (max(sizes) // step + 1)
    for size in sizes:
        counts[size // step] += 1
    return Lengths(
        model=model,
        rows=table.usable,
        measured=len(rows),
        edges=[step * number for number in range(len(counts) + 1)],
        counts=counts,
        median=statistics.median_low(sizes),
        longest=max(sizes + [row.longest for row in measured.largest.values()]),
        max_length=limit,
        cut=sum(row.is_cut(limit) for row in rows),
    )


def tokens(services: TrainingServices, dataset: str, query: RowTokenQuery, task: OperationContext) -> TokenView:
    table = services.library.open(dataset, query.map, task)
    row = table.detail(query.index)
    if row.content is None:
        raise InvalidInputError(f"Row {row.row} was skipped because {row.reason}, so it has no tokens. Mend it first.")
    renderer, prompt, model, limit = _setting(services, table, query, task)
    examples = renderer.row(row.content, prompt)
    if table.kind == "text":
        examples = fit(examples, limit, is_text=True)
    name = {"text": "Piece", "preference": "Chosen", "prompts": "Prompt"}.get(table.kind, "Sequence")
    titled = [
        (f"{name} {number} of {len(examples)}" if len(examples) > 1 else name, example)
        for number, example in enumerate(examples[:SEQUENCES_SHOWN], start=1)
    ]
    if table.kind == "preference":
        rejected = renderer.row(row.content | {"chosen": row.content["rejected"]}, prompt)
        titled += [("Rejected", example) for example in rejected[:SEQUENCES_SHOWN]]
    ends = [limit if query.max_length or table.kind == "prompts" else last_end(one, limit) for _, one in titled]
    sequences = [_sequence(renderer, *each, end) for each, end in zip(titled, ends, strict=True)]
    return TokenView(model=model, sequences=sequences)


def _sequence(renderer: Renderer, title: str, example: Example, limit: int) -> TokenSequence:
    return TokenSequence(
        title=title,
        tokens=len(example.input_ids),
        trained=sum(label != IGNORED for label in example.labels[:limit]),
        cut=max(0, len(example.input_ids) - limit),
        spans=list(_spans(renderer, example, limit)),
    )


def _spans(renderer: Renderer, example: Example, limit: int) -> Iterator[Span]:
    def decode(start: int, end: int) -> str:
        return str(renderer.tokenizer.decode(example.input_ids[start:end], clean_up_tokenization_spaces=False))

    shown, previous, start = min(len(example.input_ids), limit + CUT_TOKENS_SHOWN), 0, 0
    for end in range(1, shown + 1):
        # After the span before it, since some tokenizers drop a leading space.
        text = decode(previous, end)[len(decode(previous, start)) :]
        if not text.endswith("\ufffd") or end - start >= _LONGEST_CHARACTER or end in (limit, shown):
            trained = example.labels[start] != IGNORED
            yield Span(
                text=text, use="cut" if start >= limit else "trained" if trained else "masked", tokens=end - start
            )
            previous, start = start, end
    if rest := len(example.input_ids) - shown:
        yield Span(text=f" … and {rest:,} more tokens", use="cut", tokens=rest)
