"""The command that shows what a version gets wrong."""

from pathlib import Path
from typing import Annotated

import typer

from ...client import Client, ErrorReport, InvalidInputError
from ...common.units import plural
from ...schema.evaluation import LOSS, format_score
from .. import output
from ..common import check_writable, connect, group
from ..options import TargetArgument

commands = group()


@commands.command()
def errors(
    target: TargetArgument,
    suite: Annotated[str | None, typer.Option(help="Default: held-out, else the archetype's first.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The lines in each table. --json and --out have them all.")] = 20,
    similar: Annotated[int | None, typer.Option(metavar="ITEM", help="Show the training rows nearest to it.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every item as CSV.")] = None,
) -> None:
    """Show what a version gets wrong on a suite: the items, each label's precision and recall, and the confusions."""
    check_writable(out)
    client = connect()
    report = output.tracked(client.errors, target, suite=suite)
    output.warn(report.warnings)
    if out:
        written = client.export_errors(f"{report.archetype}@{report.version}", out, suite=report.suite)
        output.remark(f"Wrote {plural(written.rows, 'item')} to {out}.")
    if similar is not None:
        _show_similar(client, report, similar, limit)
        return
    output.result(report, lambda: _describe(report, limit))
    for what, found in (("wrong items", report.wrong), ("labels", report.labels), ("confusions", report.confusions)):
        output.note_cut(len(found) if output.as_json else limit, len(found), what, "--limit gives more.")


def _describe(report: ErrorReport, limit: int) -> str:
    def share(value: float | None) -> str | None:
        return output.number(value, ".0%")

    scored = f"{format_score(report.metric, report.score)} by {report.metric} on {plural(report.n, 'item')}"
    worst = "The worst follow" if report.metric == LOSS else f"{len(report.wrong):,} wrong"
    valid = "" if report.valid is None else f" {share(report.valid)} of its replies are JSON."
    tables: dict[tuple[str, ...], list[list[object]]] = {
        ("Item", "Prompt", "Expected", "Got", "Note"): [
            [one.item, *(output.cell(text) for text in (one.prompt, one.expected, one.got, one.note))]
            for one in report.wrong[:limit]
        ],
        ("Label", "Items", "Precision", "Recall"): [
            [one.label, one.n, share(one.precision), share(one.recall)]
            for one in sorted(report.labels, key=lambda one: one.recall)[:limit]
        ],
        ("Expected", "Got", "Times"): [
            [output.cell(one.expected), output.cell(one.got), one.count] for one in report.confusions[:limit]
        ],
        ("Field", "Items", "Right"): [[one.field, one.n, share(one.accuracy)] for one in report.fields],
    }
    head = f"{report.archetype}@{report.version} on {report.suite}: {scored}. {worst}.{valid}"
    return "\n\n".join([head, *(output.table(header, rows) for header, rows in tables.items() if rows)])


def _show_similar(client: Client, report: ErrorReport, number: int, limit: int) -> None:
    if not (item := next((one for one in (*report.wrong, *report.others) if one.item == number), None)):
        raise InvalidInputError(f"The suite {report.suite} has no item {number}. Take a number from the Item column.")
    found = output.tracked(
        client.similar_rows, f"{report.archetype}@{report.version}", item.prompt, count=min(limit, 200)
    )
    rows = (
        [row.index, f"{row.similarity:.0%}", row.prompt[:70], row.reply[:50], "held out" * row.held_out]
        for row in found.rows
    )
    table = output.table(["Index", "Alike", "Prompt", "Reply", ""], rows)
    output.result(found, f"{table}\nCorrect one with `greenroom data edit {found.dataset[:12]} --relabel INDEX=LABEL`.")
