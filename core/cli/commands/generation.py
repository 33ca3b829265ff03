"""Commands that have a teacher generate a dataset."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ...client import Client, GeneratedRow, GenerationJob, InvalidInputError
from ...common.home import user_path
from ...schema.generation import DROP_CAUSES, SAMPLE_ROWS, leaving_notice, split_labels
from .. import output
from ..common import connect, dataset, drop_none, group
from ..options import DATA_HELP, EncodingOption, IdArgument, MapOption, YesOption, pairs

commands = group()
generation = group(commands, "generation", "Follow, resume and remove the jobs that `data generate` starts.")
CapCallsOption = Annotated[int | None, typer.Option(help="Stop at this many calls to the teacher.")]
CapTokensOption = Annotated[int | None, typer.Option(help="Stop at this many tokens, sent and received.")]
CapCostOption = Annotated[float | None, typer.Option(help="Stop at this many dollars, at the backend's prices.")]
_SHOWN_CHARACTERS = 400


def generate(
    teacher: Annotated[str, typer.Option(metavar="NAME[@VERSION]", help="Any archetype, local or remote.")] = "",
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help=f"Prompts to answer. {DATA_HELP}")] = None,
    documents: Annotated[str | None, typer.Option(metavar="PATH", help="A document, or a folder of them.")] = None,
    describe: Annotated[str, typer.Option(metavar="TEXT", help="What the specialist is for.")] = "",
    batch: Annotated[int | None, typer.Option(metavar="ID", help="Take a finished batch's replies.")] = None,
    labels: Annotated[str, typer.Option(metavar="A,B,…", help="Every reply is one of these.")] = "",
    schema: Annotated[str | None, typer.Option(metavar="JSON_OR_FILE", help="Every reply fits this schema.")] = None,
    example: Annotated[
        list[str] | None, typer.Option(metavar="[LABEL:]TEXT", help="A real message. Repeat it.")
    ] = None,
    instructions: Annotated[str, typer.Option(metavar="TEXT", help="For the teacher alone.")] = "",
    passage_in_prompt: Annotated[bool, typer.Option("--passage-in-prompt", help="Put it before its question.")] = False,
    rows: Annotated[int | None, typer.Option(help="Default: all, or 200 from a description.")] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Show five rows, and stop.")] = False,
    name: Annotated[str, typer.Option(metavar="TEXT", help="The dataset's name.")] = "",
    max_tokens: Annotated[int | None, typer.Option(help="For each of the teacher's replies. Default: 2,048.")] = None,
    seed: int = 0,
    cap_calls: CapCallsOption = None,
    cap_tokens: CapTokensOption = None,
    cap_cost: CapCostOption = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    yes: YesOption = False,
) -> None:
    """Have a teacher answer prompts, or write rows from documents or a description. Five rows are shown first."""
    if sum(map(bool, (prompts, documents, describe, batch is not None))) != 1:
        raise typer.BadParameter("Give one of --prompts, --documents, --describe and --batch.")
    if not teacher and batch is None:
        raise typer.BadParameter("Give --teacher NAME.")
    client, asks = connect(), not yes and not output.as_json and sys.stdin.isatty()
    options: dict[str, Any] = {
        "labels": split_labels(labels),
        "json_schema": None if schema is None else _schema(schema),
        "examples": example or [],
        "map": pairs(columns, "--map"),
        "prompts": dataset(client, prompts, encoding) if prompts else None,
        "documents": dataset(client, documents, encoding, documents=True) if documents else None,
    }
    options |= {"description": describe, "batch": batch, "instructions": instructions, "rows": rows, "name": name}
    options |= {"passage_in_prompt": passage_in_prompt, "max_tokens": max_tokens, "seed": seed}
    options |= {"cap_calls": cap_calls, "cap_tokens": cap_tokens, "cap_cost": cap_cost}
    job = output.tracked(client.new_generation_job, teacher, **options)
    output.warn(job.warnings)
    if job.hosts:
        output.remark(leaving_notice(job.hosts))
        _go_on(client, job, "Send it?", asks)
    warned, job = job.warnings, _run(client, job.id, sample=True)
    shown = client.generated_rows(job.id, limit=SAMPLE_ROWS)
    if sample:
        rest = f"`greenroom generation resume {job.id}` writes the rest."
        output.result(job.model_dump() | {"sample": shown}, "\n\n".join([*map(_show, shown), f"{_tally(job)} {rest}"]))
        return
    output.remark(*(f"{_show(row)}\n" for row in shown))
    _go_on(client, job, "Write the rest like these?", asks)
    _made(_run(client, job.id), warned)


def _schema(given: str) -> Any:
    try:
        return json.loads(given if given.lstrip().startswith("{") else user_path(Path(given)).read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"--schema takes JSON, or a file of it: {error}.") from None


def _go_on(client: Client, job: GenerationJob, question: str, asks: bool) -> None:
    if asks and not typer.confirm(question, default=True, err=True):
        client.delete_generation_job(job.id)
        output.remark("The job is removed. Change the teacher or --instructions, and run this again.")
        raise typer.Exit(1)


def _run(client: Client, number: int, *, sample: bool = False, **caps: float) -> GenerationJob:
    """Run a job or its sample, and exit with 1 if it stops short."""
    hint = f"The rows so far are kept, and `greenroom generation resume {number}` goes on."
    try:
        job = output.tracked(client.run_generation_job, number, sample=sample, **caps)
    except KeyboardInterrupt:
        client.stop_generation_job(number)
        output.remark(f"Stopped. {hint}")
        raise
    if job.problem or not (sample or job.dataset):
        message = " ".join(filter(None, [job.problem, _tally(job), hint * bool(job.rows)]))
        output.remark(f"Error: {message}")
        output.fail(job, "stopped", message)
    return job


def _tally(job: GenerationJob) -> str:
    return f"Generation job {job.id} is {job.status}: {job.tally}."


def _made(job: GenerationJob, warned: list[str]) -> None:
    output.warn(warning for warning in job.warnings if warning not in warned)
    output.result(job, f"{job.name}: {job.tally}. Use it as --data {str(job.dataset)[:12]}.")


def _show(row: GeneratedRow) -> str:
    about = [
        row.dropped and f"dropped as {DROP_CAUSES[row.dropped]}",
        row.error,
        None if row.confidence is None else f"confidence {row.confidence:.0%}",
        row.file,
        f"page {row.page}" if row.page else None,
        row.topic,
    ]
    said = [f"{who}: {text[:_SHOWN_CHARACTERS]}" for who, text in (("User", row.question), ("Reply", row.reply))]
    return "\n".join([*said, *(f"({facts})" for facts in [", ".join(filter(None, about))] if facts)])


@generation.command("list")
def list_jobs() -> None:
    """List the generation jobs, newest first."""
    found = connect().generation_jobs()
    rows = ([job.id, job.status, f"{job.done:,}/{job.total:,}", job.rows, job.name] for job in found)
    header = ["Id", "Status", "Done", "Rows", "Dataset"]
    output.result(found, output.table(header, rows) if found else "There are no generation jobs yet.")


@generation.command()
def show(number: IdArgument) -> None:
    """Show a job's progress, its cost, and what it has dropped."""
    job = connect().generation_job(number)
    lines = [_tally(job), job.name, leaving_notice(job.hosts), *job.warnings, job.problem]
    output.result(job, "\n".join(filter(None, lines)))


@generation.command("rows")
def list_rows(
    number: IdArgument,
    dropped: Annotated[bool, typer.Option("--dropped", help="Those that failed a check, with the cause.")] = False,
    offset: int = 0,
    limit: int = 20,
) -> None:
    """Show a job's rows. Once it is completed, the least certain come first."""
    found = connect().generated_rows(number, offset=offset, limit=limit, dropped=dropped)
    output.result(found, "\n\n".join(map(_show, found)) or "There are none.")


@generation.command()
def resume(
    number: IdArgument,
    cap_calls: CapCallsOption = None,
    cap_tokens: CapTokensOption = None,
    cap_cost: CapCostOption = None,
) -> None:
    """Write the rows that are missing, and make the dataset."""
    _made(_run(connect(), number, **drop_none(cap_calls=cap_calls, cap_tokens=cap_tokens, cap_cost=cap_cost)), [])


@generation.command()
def stop(number: IdArgument) -> None:
    """Stop a job, whichever client is running it. Its rows so far are kept."""
    job = connect().stop_generation_job(number)
    output.result(job, _tally(job))


@generation.command()
def finish(number: IdArgument) -> None:
    """Make the dataset of the rows that a stopped job has."""
    _made(connect().finish_generation_job(number), [])


@generation.command()
def remove(number: IdArgument) -> None:
    """Delete a job. A dataset that it has made stays."""
    connect().delete_generation_job(number)
    output.result({"removed": number}, f"Removed generation job {number}.")
