"""Routes for automation: its settings, its status and its cycles."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from ...app import Engine
from ...common.records import RowId
from ...schema.automation import AutomationSettings, Cycle, CycleRequest, LoopStage, PipelineStatus
from ...schema.names import Name
from ...services.automation.status import pipeline_stages, pipeline_status
from ..streams import Operations


def automation_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, automation = APIRouter(tags=["automation"]), engine.automation
    status = partial(pipeline_status, engine.store, automation, engine.backends)

    @routes.get("/pipelines")
    def list_pipelines() -> list[PipelineStatus]:
        return status(None)

    @routes.get("/pipeline-stages")
    def list_stages() -> dict[str, LoopStage]:
        return pipeline_stages(engine.store)

    @routes.get("/pipelines/{name}")
    def show_pipeline(name: Name) -> PipelineStatus:
        return status(name)[0]

    @routes.patch("/pipelines/{name}")
    def configure_pipeline(name: Name, changes: dict[str, Any]) -> AutomationSettings:
        """Change keys of `AutomationSettings`. Those left out stay as they are, and null is the default."""
        return automation.configure(name, changes)

    @routes.get("/pipelines/{name}/cycles")
    def list_cycles(name: Name, limit: Annotated[int, Query(ge=1, le=10_000)] = 50) -> list[Cycle]:
        return engine.store.cycles.of(engine.store.archetypes.get(name).name, limit)

    @routes.post("/pipelines/{name}/cycles")
    def start_cycle(name: Name, body: CycleRequest) -> Cycle:
        """Start a cycle, and answer at once. One that is under way is joined, and resumed if it was paused."""
        return automation.begin(name, force=body.force)

    @routes.get("/cycles/{cycle}")
    def show_cycle(cycle: RowId) -> Cycle:
        return engine.store.cycles.get(cycle)

    @routes.post("/cycles/{cycle}/wait", response_model=Cycle)
    async def wait_for_cycle(cycle: RowId, request: Request) -> Response:
        """Wait until a cycle has ended or paused. Hanging up ends only the wait."""
        return await operations.respond(request, partial(automation.wait, cycle))

    @routes.post("/cycles/{cycle}/cancel")
    def cancel_cycle(cycle: RowId) -> Cycle:
        return automation.cancel(cycle)

    return routes
