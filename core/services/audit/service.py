"""Runs an audit's checks, and words their findings."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...common.operation import OperationContext
from ...common.units import plural
from ...data.index import RowMeta, asked_in
from ...data.labels import MOST_LABELS
from ...data.table import DatasetTable
from ...models import runtime
from ...schema.audit import Audit, AuditFinding, AuditKind, AuditRequest, LabelCount
from ...serving.resolve import resolve_base
from ..evaluation.suite_evaluation import EvalServices
from .spellings import usual_spellings

_MOST_COMPARED = 200_000
_MOST_PROBED = 5000
"""Rows in one classifier, whose cost grows with the cube of this. More are divided at random among several."""
_SHOWN_CHARACTERS = 300


class _Found(NamedTuple):
    row: RowMeta
    kind: AuditKind
    detail: str
    suggestion: str | None = None


def audit(services: EvalServices, dataset: str, request: AuditRequest, task: OperationContext) -> Audit:
    table = services.library.open(dataset, request.map, task)
    # Raises if no row is usable.
    table.report()
    rows, warnings = table.row_metas(), list[str]()
    counts, usual = _labels(table, rows)
    labelled = [row._replace(label=usual[row.label]) for row in rows if row.label in usual and row.label is not None]
    found = [
        _Found(row, "label_spelling", f"{row.label!r} looks like {usual[row.label]!r}.", usual[row.label])
        for row in rows
        if row.label is not None and usual.get(row.label, row.label) != row.label
    ]
    found += _conflicts(labelled)
    if request.archetype and labelled:
        found += _doubtful(services, request.archetype, table, labelled, task)
    elif request.archetype:
        warnings.append("The replies are not labels from a small set, so no label was checked.")
    if len(rows) > _MOST_COMPARED:
        warnings.append(f"Near-duplicates were looked for among the first {_MOST_COMPARED:,} rows only.")
    found += _near_duplicates(table, rows[:_MOST_COMPARED], usual, task)
    given = {row.position: row.label for row in rows}
    findings = [
        AuditFinding(
            row=one.row.row,
            index=one.row.position,
            kind=one.kind,
            detail=one.detail,
            suggestion=one.suggestion,
            text=" ".join(asked_in(content)[:_SHOWN_CHARACTERS].split()),
            label=given[one.row.position] if counts else None,
        )
        for one, content in zip(found, table.contents([one.row.position for one in found]), strict=True)
    ]
    labels = [LabelCount(label=label, n=n) for label, n in counts.most_common()]
    return Audit(dataset=table.dataset.id, rows=len(rows), labels=labels, findings=findings, warnings=warnings)


def _labels(table: DatasetTable, rows: list[RowMeta]) -> tuple[Counter[str], dict[str, str]]:
    """Count the labels, and find each one's usual spelling. Both are empty if the replies are no labels."""
    counts = Counter(row.label for row in rows if row.label is not None)
    if table.kind == "chat" and counts.total() >= 0.9 * len(rows) and len(counts) <= 10 * MOST_LABELS:
        usual = usual_spellings(counts)
        if len(set(usual.values())) <= min(MOST_LABELS, 0.75 * len(rows)):
            return counts, usual
    return Counter(), {}


def _conflicts(rows: list[RowMeta]) -> Iterator[_Found]:
    """Yield the rows whose text has another label elsewhere, but for those with the label that most of them have."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.prompt_key].append(row)
    for same in alike.values():
        (usual, most), *others = Counter(row.label for row in same).most_common()
        agreed = usual if others and most > others[0][1] else None
        firsts = list({row.label: row for row in reversed(same)}.values())
        for row in same if others else ():
            if row.label != agreed:
                other = next(one for one in firsts if one.label != row.label and agreed in (None, one.label))
                yield _Found(
                    row, "conflict", f"Row {other.row} has the same text with the label {other.label!r}.", agreed
                )


def _near_duplicates(
    table: DatasetTable, rows: list[RowMeta], usual: dict[str, str], task: OperationContext
) -> Iterator[_Found]:
    # Here, so that the engine starts without numpy.
    from ...data.similarity import near_duplicates, text_of

    task.report("Looking for near-duplicates")
    firsts: dict[int, RowMeta] = {}
    found = {}
    for row in rows:
        first = firsts.setdefault(row.prompt_key, row)
        # With another label it is a conflict, and with another reply it is one more answer.
        is_repeat = (
            usual.get(row.label or "") == usual.get(first.label or "") if usual else row.row_key == first.row_key
        )
        if first is not row and is_repeat:
            found[row] = f"It repeats row {first.row}."
    distinct = list(firsts.values())
    texts = list(map(text_of, table.contents([row.position for row in distinct])))
    for one, other in near_duplicates(texts, task.check):
        first, row = distinct[one], distinct[other]
        differs = usual.get(first.label or "") != usual.get(row.label or "")
        if texts[one] != texts[other]:
            found.setdefault(
                row, f"It is nearly row {first.row}{f', whose label is {first.label!r}' if differs else ''}."
            )
    return (_Found(row, "near_duplicate", found[row]) for row in sorted(found))


def _doubtful(
    services: EvalServices, name: str, table: DatasetTable, rows: list[RowMeta], task: OperationContext
) -> list[_Found]:
    route = resolve_base(services.store.archetypes.get(name))
    # Each text once, as a row's twin would vouch for it.
    twins = defaultdict(list)
    for row in rows:
        twins[row.prompt_key].append(row)
    distinct, names = [same[0] for same in twins.values()], sorted({str(row.label) for row in rows})
    if len(names) < 2 or len(distinct) < 2:
        return []
    random.Random(0).shuffle(distinct)
    base, renderer = services.local_backend.prepare(route, task)
    with runtime.importing():
        from ...data.similarity import text_of
        from .probe import doubts, embedding
    read, found, parts = 0, [], math.ceil(len(distinct) / _MOST_PROBED)

    def done(count: int) -> None:
        nonlocal read
        task.check()
        task.report(
            f"Reading {plural(len(distinct), 'row')} with the base of {name}", read := read + count, len(distinct)
        )

    with (
        services.pool.lease_base(base, lambda _: 0, task, "an audit", whole=False) as loaded,
        embedding(services.pool, base, loaded, renderer) as embed,
    ):
        for part in (distinct[start::parts] for start in range(parts)):
            texts = list(map(text_of, table.contents([row.position for row in part])))
            labels = [names.index(str(row.label)) for row in part]
            found += [
                (doubt.margin, part[doubt.place], names[doubt.suggestion])
                for doubt in doubts(texts, embed(texts, done), labels)
            ]
    return [
        _Found(row, "doubtful_label", f"Rows like it have the label {label!r}, not {row.label!r}.", label)
        for _, first, label in sorted(found, reverse=True)
        for row in twins[first.prompt_key]
        if row.label == first.label
    ]
