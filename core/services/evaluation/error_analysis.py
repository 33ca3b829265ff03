"""Reports what a version gets wrong on a suite, exports that, and finds the training rows nearest to an error."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from ...common.errors import InvalidInputError, NotFoundError
from ...common.json_replies import NOT_JSON, fields_right, read_json_reply
from ...common.operation import OperationContext
from ...data.export import write_csv
from ...data.index import folded
from ...data.labels import MOST_LABELS
from ...schema.chat import Written
from ...schema.error_analysis import (
    Confusion,
    ErrorReport,
    ErrorsRequest,
    FieldScore,
    LabelScore,
    ScoredItem,
    SimilarRequest,
    SimilarRow,
    SimilarRows,
)
from ...schema.evaluation import ANSWER_CHECKS, EXACT, HELD_OUT, JSON_FIELDS, LOSS
from ...schema.judging import JUDGE
from ...serving.resolve import find_version
from ...store.files import removed_on_failure
from .contamination import training_data
from .suite_evaluation import SuiteEvaluation
from .suites import Suites

WORST_BY_LOSS = 20


def error_report(suites: Suites, name: str, request: ErrorsRequest, task: OperationContext) -> ErrorReport:
    store = suites.services.store
    with suites.lock(name, task) if request.run else contextlib.nullcontext(store.archetypes.get(name)) as archetype:
        version, known = request.version or archetype.live_version, [suite.name for suite in store.suites.of(name)]
        if not known:
            raise NotFoundError(
                f"{name} has no suite. Train it on 100 rows or more, or add one with `greenroom suite add`."
            )
        suite = store.suites.get(name, request.suite or (HELD_OUT if HELD_OUT in known else known[0]))
        evaluation = SuiteEvaluation(suites.services, archetype, suite, task, run=request.run)
        results, benchmark = evaluation.results(version), evaluation.benchmark(version)
        scores = {item: result.score for item, result in results.items() if result.score is not None}
        if suite.metric == LOSS:
            wrong = sorted(scores, key=lambda item: -scores[item])[:WORST_BY_LOSS]
            replies = evaluation.replies(version, wrong)
        else:
            enough = 1 if suite.metric in ANSWER_CHECKS else 0.5 if suite.metric == JUDGE else fmean(scores.values())
            # Of wrong labels, the surest come first: those are often mistakes in the data.
            wrong = sorted(
                (i for i in scores if scores[i] < enough), key=lambda i: (scores[i], -(results[i].confidence or 0))
            )
            replies = {}
    items = {
        item: ScoredItem.model_construct(
            item=evaluation.items.numbers[item],
            prompt=result.prompt,
            expected=result.reference and result.reference.strip(),
            got=replies.get(item, result).reply,
            score=result.score,
            confidence=result.confidence,
            note=result.note,
        )
        for item, result in results.items()
    }
    scored = [items[item] for item in scores]
    report = ErrorReport(
        **benchmark.model_dump(include={"archetype", "version", "suite", "metric", "n", "score", "warnings"}),
        wrong=[items.pop(item) for item in wrong],
        others=list(items.values()),
    )
    if suite.metric == EXACT:
        report.labels, report.confusions = _by_label(scored)
    elif suite.metric == JSON_FIELDS:
        report.valid, report.fields = (
            fmean(read_json_reply(one.got) is not NOT_JSON for one in scored),
            _by_field(scored),
        )
    return report


def _by_label(items: list[ScoredItem]) -> tuple[list[LabelScore], list[Confusion]]:
    pairs = Counter((item.expected or "", item.got) for item in items)
    expected, given = Counter(item.expected or "" for item in items), Counter(item.got for item in items)
    confusions = [
        Confusion(expected=pair[0], got=pair[1], count=n) for pair, n in pairs.most_common() if pair[0] != pair[1]
    ]
    if len(expected) > MOST_LABELS:
        return [], confusions
    labels = [
        LabelScore(
            label=label,
            n=expected[label],
            precision=pairs[label, label] / given[label] if given[label] else None,
            recall=pairs[label, label] / expected[label],
        )
        for label in sorted(expected)
    ]
    return labels, confusions


def _by_field(items: list[ScoredItem]) -> list[FieldScore]:
    """Score each field, and note the wrong ones on each item."""
    asked, right = Counter[str](), Counter[str]()
    for item in items:
        fields = fields_right(item.got, item.expected or "")
        asked.update(fields.keys())
        right.update(field for field, is_right in fields.items() if is_right)
        if wrong := [field for field, is_right in fields.items() if field and not is_right]:
            item.note = f"Wrong: {', '.join(wrong)}."
    return [FieldScore(field=field, n=n, accuracy=right[field] / n) for field, n in asked.items() if field]


def export_errors(report: ErrorReport, target: Path) -> Written:
    """Write every item as CSV, the wrong ones first."""
    columns = list(ScoredItem.model_fields)
    groups = (("yes", report.wrong), ("no", report.others))
    with removed_on_failure(target):
        write_csv(target, [*columns, "wrong"], ([*dict(one).values(), mark] for mark, items in groups for one in items))
    return Written(id=target.name, rows=len(report.wrong) + len(report.others), warnings=report.warnings)


def similar_rows(suites: Suites, name: str, request: SimilarRequest, task: OperationContext) -> SimilarRows:
    # Here, so that the engine starts without numpy.
    from ...data.similarity import most_similar, text_of

    store, library = suites.services.store, suites.services.library
    archetype = store.archetypes.get(name)
    find_version(archetype, version := request.version or archetype.live_version)
    if not (learned := next(training_data(store, archetype, version), None)):
        raise InvalidInputError(f"{name}@{version} has no training data here. Choose a version that was trained here.")
    trained_on = library.open(learned.dataset, learned.map, task)
    table = library.latest_edit(trained_on, task)
    positions = table.positions()

    def texts() -> Iterator[str]:
        for content in table.contents(positions):
            task.check()
            yield text_of(content)

    rows = []
    for place, similarity in most_similar(folded(request.text), texts, request.count):
        row = table.detail(positions[place])
        row.held_out |= row.index in learned.untrained
        rows.append(SimilarRow(**dict(row), similarity=similarity))
    return SimilarRows(dataset=table.dataset.id, dataset_name=table.dataset.name, map=table.roles, rows=rows)
