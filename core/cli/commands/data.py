"""Commands that import, show, audit, change and export data."""

import itertools
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...client import Audit, Dataset, InvalidInputError, RowSummary, SkippedRow, TokenView
from ...common.units import format_bytes, plural
from ...schema.data import Kind, RowState
from .. import output
from ..common import connect, dataset, group
from ..options import DataArgument, EncodingOption, MapOption, OutOption, pairs
from .generation import generate

commands = group()
data = group(commands, "data", "Import data, and see what a model would be trained on.")
data.command()(generate)
SKIPS_SHOWN = 20
_MARKS = {"trained": "[[{}]]", "masked": "{}", "cut": "~~{}~~"}


def _skips(skipped: list[SkippedRow], total: int) -> list[str]:
    lines = [skip.describe() for skip in skipped[:SKIPS_SHOWN]]
    return lines + [f"{total - len(lines):,} more; `data rows --state skipped` lists them."] * (total > len(lines))


@data.command()
def inspect(source: DataArgument, columns: MapOption = None, encoding: EncodingOption = None) -> None:
    """Show a file's format, count its usable rows, and say why any is skipped."""
    client = connect()
    found = dataset(client, source, encoding)
    report = output.tracked(client.inspect_data, found, map=pairs(columns, "--map"))
    roles = ", ".join(f"{role}={column}" for role, column in report.map.items())
    lines = [
        f"{report.kind}: {report.dialect} ({roles})",
        f"{plural(report.rows, 'usable row')}, {report.skipped_rows:,} skipped.",
    ]
    lines += [*_skips(report.skipped, report.skipped_rows), *report.warnings]
    output.result(report.model_dump() | {"dataset": found.id}, "\n".join(lines))


@data.command()
def documents(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.", readable=False)],
    encoding: EncodingOption = None,
) -> None:
    """Import PDF, DOCX, HTML, Markdown and text files as one dataset of passages."""
    made = output.tracked(connect().add_documents, paths, encoding=encoding)
    output.warn(made.warnings)
    output.result(made, f"{made.name} has {plural(made.records, 'passage')}. Use it as --data {made.id[:12]}.")


@data.command()
def convert(
    source: DataArgument,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    kind: Annotated[Kind | None, typer.Option("--as", help="preference pairs up scored rows.")] = None,
    form: Annotated[Literal["jsonl", "csv"] | None, typer.Option("--format", help="By default, jsonl.")] = None,
    out: OutOption = None,
    max_pairs: Annotated[int | None, typer.Option(min=1, help="Keep this many, by largest score gap.")] = None,
) -> None:
    """Write the usable rows as JSON Lines in TRL's conversational forms, or as CSV."""
    client = connect()
    found = dataset(client, source, encoding)
    options: dict[str, Any] = {"map": pairs(columns, "--map"), "kind": kind, "format": form, "max_pairs": max_pairs}
    with output.progress() as show:
        # As bytes, so that the rows are UTF-8 whatever the locale.
        made = client.export_data(found, out or sys.stdout.buffer, on_progress=show if out else None, **options)
    output.remark(*_skips(made.skipped, made.skipped_rows))
    output.warn(made.warnings)
    if out:
        output.result(made, f"Wrote {plural(made.rows, 'row')} of {made.kind} data to {out}.")


@data.command("list")
def list_datasets() -> None:
    """List the datasets that the engine keeps."""
    found = connect().datasets()
    rows = ([item.id[:12], item.label, f"{item.records:,}", format_bytes(item.bytes)] for item in found)
    output.result(found, output.table(["Id", "Name", "Records", "Size"], rows) if found else "There is no data yet.")


@data.command()
def rows(
    source: DataArgument,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    search: Annotated[str, typer.Option(metavar="TEXT")] = "",
    state: RowState | None = None,
    offset: int = 0,
    limit: int = 20,
) -> None:
    """Browse and search rows."""
    client = connect()
    found, mapped = dataset(client, source, encoding), pairs(columns, "--map")
    page = client.data_rows(found, map=mapped, search=search, state=state, offset=offset, limit=limit)

    def cells(row: RowSummary) -> list[object]:
        standing = "held out" if row.held_out and row.state == "usable" else row.state
        return [row.index, row.row, standing, row.prompt[:50], row.reason or row.reply[:50]]

    listing = output.table(["Index", "Row", "State", "Prompt", "Reply"], map(cells, page.rows))
    output.result(page, f"{listing}\n{len(page.rows):,} of {page.total:,}.")


@data.command()
def edit(
    source: DataArgument,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    exclude: Annotated[list[int] | None, typer.Option(metavar="INDEX", help="From `data rows`. Repeat it.")] = None,
    restore: Annotated[list[int] | None, typer.Option(metavar="INDEX")] = None,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="INDEX=JSON", help="A row as `convert` writes it.")
    ] = None,
    relabel: Annotated[list[str] | None, typer.Option(metavar="INDEX=LABEL", help="A row's new reply.")] = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Relabel every row of a label.")] = None,
) -> None:
    """Make a dataset with some rows changed or excluded. The original stays as it is."""
    try:
        contents = {int(index): json.loads(row) for index, row in pairs(replace, "--replace").items()}
    except ValueError as error:
        raise InvalidInputError(f"--replace takes an index, '=' and a row in JSON: {error}.") from None
    try:
        labels = {int(index): label for index, label in pairs(relabel, "--relabel").items()}
    except ValueError:
        raise InvalidInputError(
            "--relabel takes a row's index, '=' and its label. For a whole label, use --rename."
        ) from None
    client = connect()
    found, mapped = dataset(client, source, encoding), pairs(columns, "--map")
    changes: dict[str, Any] = {"replace": contents, "relabel": labels, "rename": pairs(rename, "--rename")}
    made = client.edit_data(found, map=mapped, exclude=exclude or (), restore=restore or (), **changes)
    output.result(made, f"{made.name} has {plural(made.changed_rows, 'changed row')}. Use it as --data {made.id[:12]}.")


@data.command()
def add(
    source: DataArgument,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="Repeat it, with a --reply for each.")],
    reply: Annotated[list[str], typer.Option(metavar="TEXT")],
    columns: MapOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Make a dataset with some more rows. The original stays as it is."""
    if len(prompt) != len(reply):
        raise typer.BadParameter("Give one --reply for each --prompt.")
    added = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
        for asked, said in zip(prompt, reply, strict=True)
    ]
    client = connect()
    _merged(
        output.tracked(client.merge_data, dataset(client, source, encoding), map=pairs(columns, "--map"), rows=added)
    )


@data.command()
def merge(
    source: DataArgument,
    others: Annotated[list[str], typer.Argument(metavar="MORE...", help="Their rows replace earlier ones alike.")],
    columns: MapOption = None,
    encoding: EncodingOption = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="Default: made of the datasets' names.")] = "",
) -> None:
    """Make one dataset of several. A later row replaces earlier ones with its prompt, so corrections go last."""
    client = connect()
    found = [dataset(client, one, encoding) for one in (source, *others)]
    _merged(output.tracked(client.merge_data, *found, map=pairs(columns, "--map"), name=name))


def _merged(made: Dataset) -> None:
    output.warn(made.warnings)
    output.result(made, f"{made.name} has {plural(made.records, 'row')}. Use it as --data {made.id[:12]}.")


@data.command()
def audit(
    source: DataArgument,
    archetype: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Its base finds doubtful labels.")] = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    limit: Annotated[int, typer.Option(min=1, help="The lines in each table. --json has them all.")] = 30,
) -> None:
    """Count the labels, and find misspelt ones, conflicts, near-duplicates and doubtful labels."""
    client = connect()
    found = output.tracked(client.audit_data, dataset(client, source, encoding), archetype, map=pairs(columns, "--map"))
    output.warn(found.warnings)
    output.result(found, lambda: _describe_audit(found, limit))
    for what, listed in (("findings", found.findings), ("labels", found.labels)):
        output.note_cut(len(listed) if output.as_json else limit, len(listed), what, "--limit gives more.")


def _describe_audit(found: Audit, limit: int) -> str:
    parts = [
        f"{plural(found.rows, 'row')}, {plural(len(found.labels), 'label')}, {plural(len(found.findings), 'finding')}."
    ]
    if found.labels:
        parts.append(output.table(["Label", "Rows"], ([one.label, one.n] for one in found.labels[:limit])))
    if found.findings:
        rows = ([one.row, one.index, one.kind, output.cell(one.text), one.detail] for one in found.findings[:limit])
        parts.append(output.table(["Row", "Index", "Kind", "Text", "Detail"], rows))
        parts.append(f"Fix them with `greenroom data edit {found.dataset[:12]} --relabel INDEX=LABEL --exclude INDEX`.")
    return "\n\n".join(parts)


@data.command()
def tokens(
    source: DataArgument,
    archetype: Annotated[str, typer.Argument(metavar="NAME")],
    index: Annotated[int | None, typer.Option(help="Show this row, token by token.")] = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    max_length: Annotated[int | None, typer.Option(help="Default: as in a run, the model's context.")] = None,
) -> None:
    """Show the rows' lengths in an archetype's tokens, or what is trained on in one row."""
    client = connect()
    found, mapped = dataset(client, source, encoding), pairs(columns, "--map")
    if index is not None:
        view = client.data_tokens(found, index, archetype, map=mapped, max_length=max_length)
        output.result(view, lambda: _describe_tokens(view))
        return
    lengths = client.data_lengths(found, archetype, map=mapped, max_length=max_length)
    tallest = max(lengths.counts)
    bars = [
        [edge, count, "#" * round(40 * count / tallest)]
        for edge, count in zip(lengths.edges, lengths.counts, strict=False)
        if count
    ]
    summary = (
        f"{lengths.measured:,} of {lengths.rows:,} rows measured: median {lengths.median:,} tokens, "
        f"longest {lengths.longest:,}, {lengths.cut:,} cut at {lengths.max_length:,}."
    )
    output.result(lengths, f"{output.table(['Tokens', 'Rows', ''], bars)}\n{summary}")


def _describe_tokens(view: TokenView) -> str:
    parts = []
    for sequence in view.sequences:
        runs = itertools.groupby(sequence.spans, key=lambda span: span.use)
        text = "".join(_MARKS[use].format("".join(span.text for span in spans)) for use, spans in runs)
        counts = f"{sequence.tokens:,} tokens, [[{sequence.trained:,} trained]], ~~{sequence.cut:,} cut off~~"
        parts.append(f"{sequence.title}: {counts}\n{text}")
    return "\n\n".join(parts)


@data.command()
def remove(dataset_id: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Delete the engine's copy of a dataset, unless a run or a benchmark needs it."""
    client = connect()
    found = dataset(client, dataset_id)
    client.remove_dataset(found)
    output.result({"removed": found.id}, f"Removed {found.name}.")
