"""Makes preference pairs of scored traces, and starts a DPO run on them."""

from collections.abc import Iterator

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.conversion import convert
from ...data.dialects.messages import Messages
from ...data.manager import DatasetManager
from ...schema.data import Content
from ...schema.traces import Trace, TraceSet, TraceTraining, TraceTrainRequest
from ...schema.training import TrainRequest
from ...store.tables.traces import TraceStore
from ...training.queue import JobQueue


def _conversation(trace: Trace) -> Messages:
    """Return a trace's messages with no system prompt, so that different archetypes have answered the same prompt."""
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in trace.prompt] + trace.messages


def _rows(stored: TraceStore, found: TraceSet) -> Iterator[Content]:
    for trace in stored.each(found):
        if trace.reward is not None and not trace.is_cut_off:
            group = f"task-{trace.index // found.request.tries + 1}"
            tools = {"tools": trace.tools} if trace.tools else {}
            yield {"messages": _conversation(trace), "reward": trace.reward, "group": group, **tools}


def train_on_traces(
    stored: TraceStore,
    library: DatasetManager,
    jobs: JobQueue,
    found: TraceSet,
    request: TraceTrainRequest,
    task: OperationContext,
) -> TraceTraining:
    recipe = request.recipe
    if recipe.method != "dpo" or recipe.stages:
        raise InvalidInputError("Pairs are learned from by one stage of DPO. Leave method and stages out.")
    if not found.scored:
        raise InvalidInputError(f"No trace of set {found.id} has a reward, so none can be paired. Run it with one.")
    if next(_rows(stored, found), None) is None:
        raise InvalidInputError(
            f"Every scored trace of set {found.id} was cut off at the length limit, so none can be learned from. "
            "Trace again with a higher max_tokens."
        )
    name = f"Traces {found.id} of {found.dataset_name}"
    cut = [f"{plural(found.cut_off, 'trace')} not paired, cut off at the length limit."] * bool(found.cut_off)
    try:
        table = library.open(library.add_rows(name, _rows(stored, found), task).id, {}, task)
        rows, remarks = convert(table, "preference", recipe.max_pairs)
        pairs, report = list(rows), table.report()
    except InvalidInputError as error:
        if not cut:
            raise
        raise InvalidInputError(f"{cut[0]} Trace again with a higher max_tokens. Of the rest: {error}") from None
    remarks += cut
    if report.skipped:
        remarks.append(f"{plural(report.skipped_rows, 'trace')} not paired; in the first, {report.skipped[0].reason}.")
    if unscored := found.played - found.scored:
        remarks.append(f"{plural(unscored, 'trace')} not paired, having no reward.")
    dataset = library.add_rows(f"{name}, paired", pairs, task)
    task.report("Checking the pairs")
    task.check()
    run = jobs.submit(TrainRequest(archetype=request.archetype, dataset=dataset.id, recipe=recipe))
    return TraceTraining(run=run, dataset=dataset, pairs=len(pairs), remarks=remarks)
