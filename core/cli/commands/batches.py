"""Commands that answer a file of prompts."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from ...client import Client
from ...common.units import plural
from ...schema.batches import Batch
from .. import output
from ..common import check_writable, connect, dataset, group, skips_and_warnings, write_out
from ..options import (
    DataArgument,
    EncodingOption,
    IdArgument,
    MapOption,
    MaxTokensOption,
    MinPOption,
    OutOption,
    RepetitionOption,
    TargetsArgument,
    TemperatureOption,
    ThinkingOption,
    pairs,
    sampling,
)

commands = group()
batch = group(commands, "batch", "Answer a file of prompts with one archetype or several.")
Format = Literal["jsonl", "csv"] | None
FormatOption = Annotated[Format, typer.Option("--format", help="By default, from FILE, else jsonl.")]


def _tally(found: Batch) -> str:
    return f"Batch {found.id} is {found.status}: {found.tally}."


def _finish(client: Client, number: int, out: Path | None, form: Format) -> None:
    resume = f"`greenroom batch resume {number}`"
    try:
        found = output.tracked(client.run_batch, number)
    except KeyboardInterrupt:
        client.stop_batch(number)
        output.remark(f"Stopped. The answers so far are kept, and {resume} goes on.")
        raise
    if found.status != "completed":
        message = " ".join([_tally(found), *found.problems, f"The answers so far are kept, and {resume} goes on."])
        output.remark(f"Error: {message}")
        output.fail(found, "stopped", message)
    # With --json, stdout is for the batch's record alone.
    if out or not output.as_json:
        client.export_batch(number, out or sys.stdout.buffer, format=form)
    output.remark(_tally(found) + (f" Wrote the results to {out}." if out else ""))
    output.warn(found.problems)
    result = found.model_dump()
    if failed := client.batch_items(number, failed=True, limit=1):
        first = failed[0]
        message = f"Row {first.row} to {first.target}: {first.reply and first.reply.error}"
        output.warn([f"{message} {resume} tries the failed items again."])
        result |= {} if found.answered else {"error": {"code": "failed", "message": message}}
    output.result(result, "")
    raise typer.Exit(0 if found.answered else 1)


@batch.command()
def run(
    source: DataArgument,
    targets: TargetsArgument,
    out: OutOption = None,
    form: FormatOption = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    min_p: MinPOption = None,
    repetition_penalty: RepetitionOption = None,
    thinking: ThinkingOption = None,
) -> None:
    """Send every row's prompt to every NAME, and write the results in that order."""
    check_writable(out)
    client, options = connect(), sampling(temperature, max_tokens, top_p, top_k, seed)
    options |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "thinking": thinking}
    data = dataset(client, source, encoding)
    made = output.tracked(client.new_batch, data, targets, map=pairs(columns, "--map"), **options)
    output.remark(f"Batch {made.id}: {plural(made.rows, 'row')} to {made.names}.")
    output.warn(skips_and_warnings(made))
    _finish(client, made.id, out, form)


@batch.command()
def resume(number: IdArgument, out: OutOption = None, form: FormatOption = None) -> None:
    """Answer the items that wait or have failed, and write all the results."""
    check_writable(out)
    _finish(connect(), number, out, form)


@batch.command()
def stop(number: IdArgument) -> None:
    """Stop a batch, whichever client is running it. Its answers so far are kept."""
    found = connect().stop_batch(number)
    output.result(found, _tally(found))


@batch.command("list")
def list_batches() -> None:
    """List the batches, newest first."""
    found = connect().batches()

    def row(one: Batch) -> list[object]:
        counts = (f"{one.answered:,}/{one.total:,}", one.failed, one.cut_off)
        return [one.id, one.status, *counts, one.dataset_name, ", ".join(t.target for t in one.targets)]

    header = ["Id", "Status", "Answered", "Failed", "Cut off", "Data", "Targets"]
    output.result(found, output.table(header, map(row, found)) if found else "There are no batches yet.")


@batch.command()
def show(number: IdArgument) -> None:
    """Show a batch's progress, versions and options."""
    found = connect().batch(number)
    options = ", ".join(f"{key}={value}" for key, value in found.sampling.model_dump(exclude_defaults=True).items())
    asked = f"{plural(found.rows, 'row')} of {found.dataset_name} to {found.names}, with {options}."
    output.result(found, "\n".join([_tally(found), asked, *skips_and_warnings(found), *found.problems]))


@batch.command()
def export(number: IdArgument, out: OutOption = None, form: FormatOption = None) -> None:
    """Write the results so far."""
    write_out(out, "result", lambda sink: connect().export_batch(number, sink, format=form))


@batch.command()
def remove(number: IdArgument) -> None:
    """Delete a batch and its results."""
    connect().delete_batch(number)
    output.result({"removed": number}, f"Removed batch {number}.")
