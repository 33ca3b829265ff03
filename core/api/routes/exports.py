"""Routes that list, import and export versions."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.operation import OperationContext
from ...schema.archetypes import AdapterUpload, Version
from ...schema.exports import VersionExport, VersionExportRequest
from ...schema.lineage import traced
from ...schema.names import Name
from ...services.exports.versions import VersionExporter
from ..streams import Operations


def export_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, store = APIRouter(tags=["export"]), engine.store

    @routes.get("/archetypes/{name}/versions")
    def list_versions(name: Name) -> list[Version]:
        """List an archetype's versions, oldest first, each with what made it."""
        return traced(store.archetypes.get(name), store.runs.all())

    @routes.post("/archetypes/{name}/versions")
    def import_version(name: Name, body: AdapterUpload) -> Version:
        return engine.releases.take_in(partial(engine.archetypes.add_version, name, body))

    @routes.post("/exports", response_model=VersionExport)
    async def export_version(body: VersionExportRequest, request: Request) -> Response:
        def work(task: OperationContext) -> VersionExport:
            return VersionExporter(store, engine.bases, engine.pool, body, task).run()

        return await operations.respond(request, work)

    @routes.delete("/exports/{export_id}", status_code=204)
    def discard_export(export_id: str) -> None:
        """Remove an export that will not be fetched."""
        with store.staging.take_transfer(export_id):
            pass

    return routes
