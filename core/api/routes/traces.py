"""Routes for trace sets: tool-use episodes that are played, scored, exported and trained on."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...common.records import RowId
from ...rollouts.tools import list_tools
from ...schema.chat import Written
from ...schema.traces import (
    NewTraces,
    ToolInfo,
    Trace,
    TraceExportRequest,
    TraceSet,
    TracesQuery,
    TraceTraining,
    TraceTrainRequest,
)
from ...services.traces.export import export_traces
from ...services.traces.pairs import train_on_traces
from ..streams import Operations


def trace_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, traces, store = APIRouter(tags=["traces"]), engine.traces, engine.store

    @routes.get("/tools")
    def tools() -> list[ToolInfo]:
        return list_tools(store.plugins)

    @routes.get("/trace-sets")
    def list_trace_sets() -> list[TraceSet]:
        return traces.all()

    @routes.post("/trace-sets", response_model=TraceSet)
    async def new_trace_set(body: NewTraces, request: Request) -> Response:
        """Store a trace set. Nothing is played until it is run."""
        return await operations.respond(request, partial(traces.add, body))

    @routes.get("/trace-sets/{number}")
    def show_trace_set(number: RowId) -> TraceSet:
        return traces.get(number)

    @routes.delete("/trace-sets/{number}")
    def delete_trace_set(number: RowId) -> None:
        traces.remove(number)

    @routes.post("/trace-sets/{number}/run", response_model=TraceSet)
    async def run_trace_set(number: RowId, request: Request) -> Response:
        """Play what is missing or has failed, and score what has no reward. Hanging up stops it."""
        return await operations.respond(request, partial(traces.run, number))

    @routes.post("/trace-sets/{number}/stop")
    def stop_trace_set(number: RowId) -> TraceSet:
        return traces.stop(number)

    @routes.post("/trace-sets/{number}/traces")
    def list_traces(number: RowId, body: TracesQuery) -> list[Trace]:
        return store.traces.page(traces.get(number).id, body.offset, body.limit)

    @routes.post("/trace-sets/{number}/export", response_model=Written)
    async def export_trace_set(number: RowId, body: TraceExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Written:
            return export_traces(store.traces, traces.get(number), body, store.staging.new_transfer(), task)

        return await operations.respond(request, work)

    @routes.post("/trace-sets/{number}/train", response_model=TraceTraining)
    async def train_on_trace_set(number: RowId, body: TraceTrainRequest, request: Request) -> Response:
        """Make preference pairs, and queue a DPO run on them."""

        def work(task: OperationContext) -> TraceTraining:
            return train_on_traces(store.traces, engine.library, engine.jobs, traces.get(number), body, task)

        return await operations.respond(request, work)

    return routes
