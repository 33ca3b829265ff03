"""Routes for sweeps."""

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.records import RowId
from ...schema.sweeps import Sweep, SweepRequest
from ..streams import Operations


def sweep_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["training"])

    @routes.get("/sweeps")
    def list_sweeps() -> list[Sweep]:
        return engine.store.sweeps.all()

    @routes.post("/sweeps")
    def start_sweep(body: SweepRequest) -> Sweep:
        return engine.jobs.submit_sweep(body)

    @routes.get("/sweeps/{sweep}")
    def show_sweep(sweep: RowId) -> Sweep:
        return engine.store.sweeps.get(sweep)

    @routes.post("/sweeps/{sweep}/wait", response_model=Sweep)
    async def wait_for_sweep(sweep: RowId, request: Request) -> Response:
        return await operations.respond(request, lambda task: engine.jobs.wait_for_sweep(sweep, task))

    @routes.post("/sweeps/{sweep}/resume")
    def resume_sweep(sweep: RowId) -> Sweep:
        return engine.jobs.resume_sweep(sweep)

    @routes.post("/sweeps/{sweep}/cancel")
    def cancel_sweep(sweep: RowId) -> Sweep:
        return engine.jobs.cancel_sweep(sweep)

    return routes
