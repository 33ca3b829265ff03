"""Routes for suites, benchmarks, errors and the gate."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...schema.archetypes import Benchmark, BenchmarkRequest
from ...schema.chat import Written
from ...schema.error_analysis import ErrorReport, ErrorsRequest, SimilarRequest, SimilarRows
from ...schema.evaluation import ChangesQuery, GatePolicy, ItemPair, NewSuite, Suite, SuiteName, Verdict, VerdictRequest
from ...schema.names import Name
from ...services.evaluation.error_analysis import error_report, export_errors, similar_rows
from ..streams import Operations


def evaluation_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, store = APIRouter(tags=["benchmark"]), engine.store

    @routes.post("/benchmarks", response_model=Benchmark)
    async def benchmark(body: BenchmarkRequest, request: Request) -> Response:
        return await operations.respond(request, partial(engine.suites.benchmark, body))

    @routes.get("/archetypes/{name}/benchmarks")
    def list_benchmarks(name: Name) -> list[Benchmark]:
        """List an archetype's benchmarks, oldest first."""
        return store.archetypes.benchmarks(store.archetypes.get(name).name)

    @routes.get("/archetypes/{name}/suites")
    def list_suites(name: Name) -> list[Suite]:
        return store.suites.of(store.archetypes.get(name).name)

    @routes.post("/archetypes/{name}/suites", response_model=Suite)
    async def add_suite(name: Name, body: NewSuite, request: Request) -> Response:
        return await operations.respond(request, partial(engine.suites.add, name, body))

    @routes.delete("/archetypes/{name}/suites/{suite}")
    def remove_suite(name: Name, suite: SuiteName) -> None:
        engine.suites.remove(name, suite)

    @routes.get("/archetypes/{name}/gate")
    def show_gate(name: Name) -> GatePolicy:
        return engine.gate.policy(name)

    @routes.patch("/archetypes/{name}/gate")
    def change_gate(name: Name, body: GatePolicy) -> GatePolicy:
        """Change the gate's policy. Keys that are left out stay as they are."""
        return engine.gate.change_policy(name, body)

    @routes.post("/archetypes/{name}/compare", response_model=Verdict)
    async def compare(name: Name, body: VerdictRequest, request: Request) -> Response:
        """Give the gate's verdict, benchmarking what is missing. Hanging up stops it, and keeps the results."""
        return await operations.respond(request, partial(engine.gate.compare, name, body))

    @routes.post("/archetypes/{name}/compare/items")
    def changed_items(name: Name, body: ChangesQuery) -> list[ItemPair]:
        return engine.gate.changes(name, body)

    @routes.post("/archetypes/{name}/errors", response_model=ErrorReport)
    async def errors(name: Name, body: ErrorsRequest, request: Request) -> Response:
        """Report what a version gets wrong on a suite, benchmarking what is missing."""
        return await operations.respond(request, partial(error_report, engine.suites, name, body))

    @routes.post("/archetypes/{name}/errors/export", response_model=Written)
    async def write_errors(name: Name, body: ErrorsRequest, request: Request) -> Response:
        def work(task: OperationContext) -> Written:
            return export_errors(error_report(engine.suites, name, body, task), store.staging.new_transfer())

        return await operations.respond(request, work)

    @routes.post("/archetypes/{name}/similar", response_model=SimilarRows)
    async def similar(name: Name, body: SimilarRequest, request: Request) -> Response:
        """Find the rows of a version's training data that are most like a text."""
        return await operations.respond(request, partial(similar_rows, engine.suites, name, body))

    return routes
