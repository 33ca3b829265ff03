"""Selects a run's training and validation rows, and checks them for all but their token lengths."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.conversion import FEW_PAIRS, least_good_reward, make_pairs, require_pairs, worth_imitating
from ...data.index import RowMeta, usable_entry
from ...data.labels import MOST_LABELS
from ...data.manager import DatasetManager
from ...data.splits import split, without_overlap
from ...data.table import EXCLUDED, DatasetTable
from ...schema.data import Content, DataReport
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ...store.tables.runs import StageSplit
from ..findings import info, warning
from .auto_config import AutoConfig
from .held_out import HeldOutChooser, SuiteRows
from .unrecorded_split import UNRECORDED, shuffled_split

DOMINANT_SHARE = 0.7


@dataclass(frozen=True)
class DataSplit:
    table: DatasetTable
    rows: list[RowMeta]
    made: list[Content] | None = None
    """Pairs or groups made from the table's rows. Positions then refer to these."""

    def contents(self) -> Iterator[Content]:
        positions = [row.position for row in self.rows]
        return self.table.contents(positions) if self.made is None else map(self.made.__getitem__, positions)

    def with_rows(self, rows: list[RowMeta]) -> "DataSplit":
        return replace(self, rows=rows)

    def some(self, count: int) -> "DataSplit":
        """Return up to `count` rows, spread evenly."""
        count = min(count, len(self.rows))
        return self.with_rows([self.rows[number * len(self.rows) // count] for number in range(count)])


@dataclass(frozen=True)
class DataSelection:
    training: DataSplit
    validation: DataSplit
    report: DataReport
    findings: list[Finding]
    split: StageSplit


def select(
    library: DatasetManager,
    dataset: str,
    columns: Mapping[str, str],
    held_out: str | None,
    auto: AutoConfig,
    task: OperationContext,
    suite: SuiteRows | None = None,
    begun: StageSplit | None = None,
) -> DataSelection:
    """Select a stage's rows. Those of the `suite` are kept out of training. A resumed stage keeps its `begun` split."""
    table = library.open(dataset, columns, task)
    table = library.as_pairs(table, task) if auto.recipe.method == "dpo" else table
    if auto.recipe.method == "distill" and table.roles.keys() == {"prompt", "response"} and not table.dataset.original:
        # Or a row whose reply is empty would be skipped.
        table = library.as_prompts(table, task)
    imitates = auto.recipe.method == "sft" or (auto.recipe.method == "grpo" and auto.recipe.plays)
    if table.kind == "scored" and imitates and auto.recipe.min_reward is None:
        auto.decide("min_reward", least_good_reward(table))
    report, (whole, remarks) = table.report(), _usable(table, auto.recipe)
    chooser = None if begun else HeldOutChooser(table, suite, task)
    barred = set(begun.left_out) if begun else chooser.barred if chooser else set()
    if whole.made and barred:
        whole, remarks = _usable(table.without(barred), auto.recipe)
    rows, own_split = [row for row in whole.rows if not row.held_out], [row for row in whole.rows if row.held_out]
    if not rows:
        raise InvalidInputError(f"Only the validation or test split of {table.dataset.name} has rows to learn from.")
    findings = [*_reading(report, table), *(_classes(rows) if auto.recipe.method == "sft" else ()), *remarks]
    if identical := [row.row for row in rows if row.identical]:
        message = f"Chosen and rejected are identical in {plural(len(identical), 'pair')}, so they show no preference."
        findings.append(warning("identical_pair", message, "Exclude or correct them on the Data page.", identical))
    # In reverse, so that the first of each kind is the one that stays.
    distinct = sorted({row.row_key: row for row in reversed(rows)}.values())
    if len(distinct) < len(rows):
        findings.append(_duplicates(rows, distinct, auto.recipe.drop_duplicates))
        rows = distinct if auto.recipe.drop_duplicates else rows
    if auto.recipe.method == "grpo" and whole.made:
        auto.decide("validation_split", 0, "Stored groups are not validated, since nothing can score a new reply.")
        if held_out or auto.recipe.validation_split:
            raise InvalidInputError("Stored groups cannot be validated without a reward. Leave the validation out.")
    kept = begun or StageSplit(validation=[], left_out=sorted(barred))
    if held_out:
        validation = _separate(library, held_out, whole.with_rows(rows), auto.recipe, findings, task)
    elif own_split and auto.recipe.validation_split is None:
        auto.notes.append("The data's own validation or test split is held out.")
        validation = _unseen(whole.with_rows(own_split), rows, findings)
    elif whole.made or begun is UNRECORDED:
        divide = shuffled_split if begun is UNRECORDED else split
        rows, rest = divide(rows, auto.hold_out(len(rows)), auto.recipe.seed)
        validation = whole.with_rows(rest)
    else:
        count, at_most = auto.hold_out(len(rows)), auto.recipe.reads_prompts
        kept = chooser.choose(rows, count, auto.recipe.seed, at_most=at_most) if chooser else kept
        held = set(kept.validation)
        validation = whole.with_rows([row for row in rows if row.position in held])
    if suite and not begun and not kept.validation and validation.rows and not whole.made:
        kept.is_suite = suite.is_corrected_by(validation.table)
    apart = set() if whole.made else {*kept.validation, *kept.left_out}
    if not (training := [row for row in rows if row.position not in apart]):
        raise InvalidInputError(
            f"Every row of {table.dataset.name} is in the suite that scores versions, so none may be trained on. "
            "Merge it with the original data, or remove the suite."
        )
    findings += chooser.findings if chooser else ()
    if not validation.rows and (held_out or auto.recipe.validation_split):
        message = "No prompt is left that differs from the training ones, so nothing is validated."
        findings.append(warning("no_validation", message, "Add rows with other prompts."))
    return DataSelection(whole.with_rows(training), validation, report, findings, kept)


def _usable(table: DatasetTable, recipe: Recipe) -> tuple[DataSplit, list[Finding]]:
    """Return the rows that the method can learn from, with findings on how they were chosen."""
    name, kind, method = table.dataset.name, table.kind, recipe.method
    if recipe.reads_prompts and kind == "text":
        needs = "GRPO needs" if method == "grpo" else "Distillation needs"
        raise InvalidInputError(f"{needs} prompts, and {name} is raw text. Map a column to the prompt role.")
    if method == "distill" or (method, kind) in (("dpo", "preference"), ("grpo", "prompts")):
        return DataSplit(table, table.row_metas()), []
    if (method, kind) == ("grpo", "scored") and not recipe.plays:
        return _groups(table)
    if method != "dpo":
        rows, remark = worth_imitating(table, recipe.min_reward)
        fix = f"To choose otherwise, {'set min_reward' if kind == 'scored' else 'map other columns'}."
        return DataSplit(table, rows), [warning("converted", remark, fix)] if remark else []
    if kind != "scored":
        raise InvalidInputError(
            f"DPO needs pairs or scored replies, and {name} is {kind} data. "
            "Map columns to the chosen and rejected roles, or one to the reward role."
        )
    row_metas = table.row_metas()
    pairs, remarks = require_pairs(table, [row for row in row_metas if not row.held_out], recipe.max_pairs)
    made = len(pairs)
    pairs += make_pairs(table, [row for row in row_metas if row.held_out], None)[0]
    # Row 0, as a pair is not any one record.
    rows = [
        row_meta
        for place, pair in enumerate(pairs)
        if (row_meta := usable_entry(place, 0, pair, place >= made).row_meta)
    ]
    severity: Literal["info", "warning"] = "warning" if made < FEW_PAIRS or made == recipe.max_pairs else "info"
    return DataSplit(table, rows, pairs), [Finding(code="paired", severity=severity, message=" ".join(remarks), fix="")]


def _groups(table: DatasetTable) -> tuple[DataSplit, list[Finding]]:
    """Group scored rows by their group column, or else by their prompt."""
    alike = defaultdict(list)
    for row in table.row_metas():
        if not row.held_out:
            alike[row.prompt_key if row.group_key is None else ~row.group_key].append(row)
    telling = [rows for rows in alike.values() if len({row.reward for row in rows}) > 1]
    if not telling:
        raise InvalidInputError(
            f"GRPO needs a reward, an environment, or groups whose scores differ, and {table.dataset.name} has no "
            "such group. Set rewards, or collect several replies to each prompt."
        )
    groups, row_metas = [], []
    for place, rows in enumerate(telling):
        members = list(table.contents([row.position for row in rows]))
        groups.append({"messages": members[0]["messages"], "members": members})
        row_metas.append(rows[0]._replace(position=place, row_key=place))
    message = f"It learns from the stored scores of {plural(len(telling), 'group')}, and plays nothing."
    if flat := len(alike) - len(telling):
        message += f" Left out, as all their rows score the same: {plural(flat, 'group')}."
    return DataSplit(table, row_metas, groups), [info("offline", message)]


def _reading(report: DataReport, table: DatasetTable) -> Iterator[Finding]:
    for remark in report.warnings:
        yield info("reading", remark)
    if table.excluded:
        yield info("excluded", f"{plural(table.excluded, 'row')} excluded.")
    if unreadable := [skip for skip in report.skipped if skip.reason != EXCLUDED]:
        count, first = plural(report.skipped_rows - table.excluded, "row"), unreadable[0]
        yield warning(
            "skipped_rows",
            f"{count} of {table.dataset.name} skipped; row {first.row} because {first.reason}.",
            "The Data page and `greenroom data inspect` list them all.",
            [skip.row for skip in unreadable],
        )


def _classes(rows: list[RowMeta]) -> Iterator[Finding]:
    """Warn of a dominant class. Short replies from a small set are taken for classes."""
    counts = Counter(row.label for row in rows)
    if len(rows) < 10 or len(counts) > min(MOST_LABELS, len(rows) / 2):
        return
    (label, count), *others = counts.most_common(2)
    # Among many classes, one need not be most of the rows to swamp the rest.
    swamps = others and count > len(rows) / 3 and count >= 5 * others[0][1]
    if label is not None and (count >= DOMINANT_SHARE * len(rows) or swamps):
        message = (
            f"The reply {label!r} is {count / len(rows):.0%} of the rows, so the model may learn always to give it."
        )
        yield warning("dominant_class", message, "Add rows for the other replies, or exclude some of these.")


def _duplicates(rows: list[RowMeta], distinct: list[RowMeta], dropped: bool) -> Finding:
    repeats = [row.row for row in set(rows).difference(distinct)]
    found = f"There are repeats of earlier rows: {len(repeats):,}."
    if dropped:
        return warning("duplicates", f"{found} They are left out.", "", repeats).model_copy(update={"severity": "info"})
    return warning("duplicates", f"{found} They count twice.", "Set drop_duplicates to leave them out.", repeats)


def _separate(
    library: DatasetManager,
    dataset: str,
    training: DataSplit,
    recipe: Recipe,
    findings: list[Finding],
    task: OperationContext,
) -> DataSplit:
    table = library.open_like(dataset, training.table, task)
    table = library.as_pairs(table, task) if recipe.method == "dpo" else table
    findings += _reading(table.report(), table)
    whole = _usable(table, recipe)[0]
    # Given a folder with splits, its training rows are not what was meant.
    own_split = [row for row in whole.rows if row.held_out]
    return _unseen(whole.with_rows(own_split or whole.rows), training.rows, findings)


def _unseen(validation: DataSplit, training: list[RowMeta], findings: list[Finding]) -> DataSplit:
    """Leave out the validation rows that training has too, and add a finding if there are any."""
    rows = without_overlap(validation.rows, training)
    if leaked := [row.row for row in set(validation.rows).difference(rows)]:
        name = validation.table.dataset.name
        message = f"The training data has the prompts of {plural(len(leaked), 'row')} of {name} too."
        findings.append(
            warning("overlap", message, "They are left out of validation, which they would flatter.", leaked)
        )
    return validation.with_rows(rows)
