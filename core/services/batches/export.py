"""Exports a batch's results in request order, as JSON Lines or as CSV that is safe to open in a spreadsheet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...common.operation import OperationContext
from ...common.units import plural
from ...data.export import json_line, write_csv
from ...schema.batches import Batch, BatchExportRequest, BatchItemsQuery
from ...schema.chat import Written
from ...store.files import removed_on_failure
from ...store.tables.batches import ROWS_AT_ONCE, BatchStore

_ANSWERED_BY = ("archetype", "version", "model", "backend", "adapter_sha256", "fallback")
_OF_THE_REPLY = (
    "reasoning",
    "tool_calls",
    *_ANSWERED_BY,
    "tokens",
    "latency_ms",
    "finish_reason",
    "error",
    "confidence",
)
_COLUMNS = ("row", "target", "prompt", "response", *_OF_THE_REPLY)


def export_batch(
    stored: BatchStore, batch: Batch, request: BatchExportRequest, target: Path, task: OperationContext
) -> Written:
    written = failed = cut = 0

    def results() -> Iterator[dict[str, Any]]:
        nonlocal written, failed, cut
        for offset in range(0, batch.total, ROWS_AT_ONCE):
            task.check()
            task.report("Writing the results", offset, batch.total)
            for item in stored.items(batch, BatchItemsQuery(offset=offset, limit=ROWS_AT_ONCE)):
                if reply := item.reply:
                    written, failed = written + 1, failed + (reply.error is not None)
                    cut += reply.is_cut_off
                    facts = reply.model_dump() | {"latency_ms": round(reply.latency_ms, 1)}
                    said = {"row": item.row, "target": item.target, "prompt": item.prompt, "response": reply.text}
                    yield said | {name: facts[name] for name in _OF_THE_REPLY} | {"source": item.source}

    with removed_on_failure(target):
        if request.format == "csv":
            header = [*_COLUMNS, *(f"source.{name}" for name in batch.columns)]
            write_csv(target, header, (_cells(result, batch.columns) for result in results()))
        else:
            with target.open("wb") as file:
                file.writelines(map(json_line, results()))
    warnings = [f"{plural(failed, 'item')} failed; the error column says why."] * bool(failed)
    if cut:
        warnings.append(f"{plural(cut, 'item')} cut off at the length limit, as finish_reason says; not for training.")
    if waiting := batch.total - written:
        warnings.append(f"{plural(waiting, 'item')} left out, with no answer yet.")
    return Written(id=target.name, rows=written, warnings=warnings)


def _cells(result: dict[str, Any], source_columns: list[str]) -> list[Any]:
    result |= {"prompt": prompt_cell(result["prompt"]), "tool_calls": result["tool_calls"] or None}
    return [*map(result.get, _COLUMNS), *map(result["source"].get, source_columns)]


def prompt_cell(messages: list[dict[str, Any]]) -> object:
    """Return the text of a lone user message, and any other conversation whole."""
    return messages[0]["content"] if [message["role"] for message in messages] == ["user"] else messages
