"""Routes for copies in object storage, and for disk use."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...schema.names import Name, VersionName
from ...schema.storage import (
    DiskUsage,
    Pruned,
    PruneRequest,
    StorageListing,
    StorageQuery,
    StorageRequest,
    StorageResult,
)
from ...services.storage.disk import disk_usage, prune
from ..streams import Operations


def storage_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes, storage = APIRouter(tags=["storage"]), engine.storage

    @routes.post("/storage/list", response_model=StorageListing)
    async def list_storage(body: StorageQuery, request: Request) -> Response:
        return await operations.respond(request, partial(storage.listing, body))

    @routes.post("/storage/push", response_model=StorageResult)
    async def push(body: StorageRequest, request: Request) -> Response:
        return await operations.respond(request, partial(storage.push, body))

    @routes.post("/storage/pull", response_model=StorageResult)
    async def pull(body: StorageRequest, request: Request) -> Response:
        return await operations.respond(request, partial(storage.pull, body))

    @routes.post("/storage/delete", response_model=StorageResult)
    async def delete_copy(body: StorageRequest, request: Request) -> Response:
        return await operations.respond(request, partial(storage.delete_copy, body))

    @routes.delete("/archetypes/{name}/versions/{version}")
    def delete_version(name: Name, version: VersionName) -> StorageResult:
        return storage.delete_version(f"{name}@{version}")

    @routes.get("/storage/usage")
    def show_disk_usage() -> DiskUsage:
        return disk_usage(engine.store)

    @routes.post("/storage/prune", response_model=Pruned)
    async def prune_disk(body: PruneRequest, request: Request) -> Response:
        return await operations.respond(request, partial(prune, engine.store, body.ids))

    return routes
