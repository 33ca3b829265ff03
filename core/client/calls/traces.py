"""The client's calls for trace sets."""

from typing import Any, BinaryIO

from ...schema.chat import Written
from ...schema.recipe import Recipe, with_preset
from ...schema.traces import ToolInfo, Trace, TraceSet, TraceTraining
from ..files import JSON_SUFFIXES, StrPath, suffix_of
from ..transport import Cancel, OnProgress
from .chat import Targets, target_list
from .data import Columns, Data, DataCalls


class TraceCalls(DataCalls):
    def tools(self) -> list[ToolInfo]:
        """List the plug-in tools that a trace can use."""
        return self._transport.many(ToolInfo, "GET", "/tools")

    def trace_sets(self) -> list[TraceSet]:
        """List the trace sets, newest first."""
        return self._transport.many(TraceSet, "GET", "/trace-sets")

    def trace_set(self, number: int) -> TraceSet:
        return self._transport.one(TraceSet, "GET", f"/trace-sets/{number:d}")

    def new_trace_set(
        self,
        data: Data,
        targets: Targets,
        *,
        map: Columns = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **options: Any,
    ) -> TraceSet:
        """Check the tasks, tools and rewards, ready for `run_trace_set`. `options` are those of `NewTraces`."""
        dataset = self.dataset_id(data, on_progress, cancel)
        body = {"dataset": dataset, "map": dict(map or {}), "targets": target_list(targets), **options}
        return self._transport.long(TraceSet, "/trace-sets", body, on_progress, cancel)

    def run_trace_set(
        self, number: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> TraceSet:
        """Play what is missing or has failed, and score what has no reward. Cancelling returns it `stopped`."""
        return self._transport.long(TraceSet, f"/trace-sets/{number:d}/run", {}, on_progress, cancel)

    def stop_trace_set(self, number: int) -> TraceSet:
        """Stop a trace set, whichever client is running it."""
        return self._transport.one(TraceSet, "POST", f"/trace-sets/{number:d}/stop")

    def traces(self, number: int, *, offset: int = 0, limit: int = 200) -> list[Trace]:
        """Return a page of the traces that have finished or failed, ordered by task."""
        return self._transport.many(Trace, "POST", f"/trace-sets/{number:d}/traces", {"offset": offset, "limit": limit})

    def export_traces(
        self,
        number: int,
        out: StrPath | BinaryIO,
        *,
        format: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Written:
        """Write them as npcpy's `csv`, or in full as `jsonl`; by default, CSV unless `out` is a path that ends so."""
        body = {"format": format or ("jsonl" if suffix_of(out) in JSON_SUFFIXES else "csv")}
        return self._write(f"/trace-sets/{number:d}/export", body, out, on_progress, cancel)

    def train_on_traces(
        self,
        number: int,
        name: str,
        /,
        *,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **recipe: Any,
    ) -> TraceTraining:
        """Pair the best and worst tries of each task, and queue a DPO run of `name` on them, without waiting for it."""
        body = {"archetype": name, "recipe": Recipe.parse({"method": "dpo"} | with_preset(recipe)).model_dump()}
        return self._transport.long(TraceTraining, f"/trace-sets/{number:d}/train", body, on_progress, cancel)

    def delete_trace_set(self, number: int) -> None:
        """Delete a trace set. Its trajectories stay."""
        self._transport.call("DELETE", f"/trace-sets/{number:d}")
