"""Exports a set's traces as npcpy's CSV, or in full as JSON Lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.operation import OperationContext
from ...common.units import plural
from ...data.export import json_line, write_csv
from ...schema.chat import Written
from ...schema.names import Target
from ...schema.traces import Trace, TraceExportRequest, TraceSet
from ...store.files import removed_on_failure
from ...store.tables.traces import TraceStore
from ..batches.export import prompt_cell

COLUMNS = ("agent_name", "task_prompt", "final_output", "total_iterations", "completed", "task_metadata", "reward")


def export_traces(
    stored: TraceStore, found: TraceSet, request: TraceExportRequest, target: Path, task: OperationContext
) -> Written:
    written = failed = 0

    def traces() -> Iterator[Trace]:
        nonlocal written, failed
        for trace in stored.each(found):
            task.check()
            if trace.index % 1000 == 0:
                task.report("Writing the traces", trace.index, found.total)
            if trace.error and request.format == "csv":
                failed += 1
            else:
                written += 1
                yield trace

    with removed_on_failure(target):
        if request.format == "csv":
            names = [Target.parse(name).name for name in found.request.targets]
            # npcpy's own form has no such column, so only a set that needs it gets it.
            columns = [*COLUMNS, *["finish_reason"] * bool(found.cut_off)]
            write_csv(target, columns, (_cells(trace, names)[: len(columns)] for trace in traces()))
        else:
            with target.open("wb") as lines:
                lines.writelines(json_line(trace.model_dump()) for trace in traces())
    warnings = [f"{plural(failed, 'failed trace')} left out; the JSON Lines form has those too."] * bool(failed)
    if cut := found.cut_off:
        warnings.append(f"{plural(cut, 'trace')} cut off at the length limit, as finish_reason says; not for training.")
    if waiting := found.total - written - failed:
        warnings.append(f"{plural(waiting, 'trace')} left out, not played yet.")
    return Written(id=target.name, rows=written, warnings=warnings)


def _cells(trace: Trace, names: list[str]) -> list[Any]:
    name = Target.parse(trace.target).name
    # The version is given only where it takes that to tell two targets apart.
    agent = name if names.count(name) == 1 else trace.target
    output, metadata = trace.messages[-1]["content"], repr(trace.source)
    prompt = prompt_cell(trace.prompt)
    return [agent, prompt, output, trace.turns, trace.completed, metadata, trace.reward, trace.finish_reason]
