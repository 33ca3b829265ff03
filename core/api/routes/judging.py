"""The judge, and traces."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...common.records import RowId
from ...rollouts.judge import warning_about
from ...rollouts.tools import list_tools
from ...schema.chat import Written
from ...schema.judging import (
    JudgeAdvice,
    JudgeChoice,
    JudgedTrajectory,
    JudgeRequest,
    Judging,
    JudgingPlan,
    VerdictsQuery,
)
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
from ...services.trajectories.judging import JudgingRun, plan_judging, stored_verdicts
from ..streams import Operations


def judging_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, store = APIRouter(tags=["judging"]), engine.store

    @routes.post("/judging", response_model=Judging)
    async def judge(body: JudgeRequest, request: Request) -> Response:
        """Scores stored trajectories. Hanging up stops it, and the scores so far are kept."""
        return await operations.respond(request, lambda task: JudgingRun(store, engine.dispatcher, body, task).run())

    @routes.post("/judging/plan")
    def plan(body: JudgeRequest) -> JudgingPlan:
        return plan_judging(store, body)

    @routes.post("/judging/advice")
    def advise(body: JudgeChoice) -> JudgeAdvice:
        return JudgeAdvice(warning=warning_about(store, body.judge_model))

    @routes.post("/judging/verdicts")
    def list_verdicts(body: VerdictsQuery) -> list[JudgedTrajectory]:
        return stored_verdicts(store, body)

    routes.include_router(_trace_routes(engine, operations))
    return routes


def _trace_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, traces = APIRouter(), engine.traces

    @routes.get("/tools")
    def tools() -> list[ToolInfo]:
        return list_tools(engine.store.plugins)

    @routes.get("/trace-sets")
    def list_trace_sets() -> list[TraceSet]:
        return traces.all()

    @routes.post("/trace-sets", response_model=TraceSet)
    async def new_trace_set(body: NewTraces, request: Request) -> Response:
        """Nothing is played until it is run."""
        return await operations.respond(request, partial(traces.add, body))

    @routes.get("/trace-sets/{number}")
    def show_trace_set(number: RowId) -> TraceSet:
        return traces.get(number)

    @routes.delete("/trace-sets/{number}")
    def delete_trace_set(number: RowId) -> None:
        traces.remove(number)

    @routes.post("/trace-sets/{number}/run", response_model=TraceSet)
    async def run_trace_set(number: RowId, request: Request) -> Response:
        """Plays what is missing or has failed, and scores what has no reward. Hanging up stops it."""
        return await operations.respond(request, partial(traces.run, number))

    @routes.post("/trace-sets/{number}/stop")
    def stop_trace_set(number: RowId) -> TraceSet:
        return traces.stop(number)

    @routes.post("/trace-sets/{number}/traces")
    def list_traces(number: RowId, body: TracesQuery) -> list[Trace]:
        return engine.store.traces.page(traces.get(number).id, body.offset, body.limit)

    @routes.post("/trace-sets/{number}/export", response_model=Written)
    async def export_trace_set(number: RowId, body: TraceExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Written:
            return export_traces(
                engine.store.traces, traces.get(number), body, engine.store.staging.new_transfer(), task
            )

        return await operations.respond(request, work)

    @routes.post("/trace-sets/{number}/train", response_model=TraceTraining)
    async def train_on_trace_set(number: RowId, body: TraceTrainRequest, request: Request) -> Response:
        """Makes the pairs and queues a DPO run on them."""

        def work(task: OperationContext) -> TraceTraining:
            return train_on_traces(engine.store.traces, engine.library, engine.jobs, traces.get(number), body, task)

        return await operations.respond(request, work)

    return routes
