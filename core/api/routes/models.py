"""Routes for the model catalogue, downloads, loading and unloading."""

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...models.memory.estimate import estimate as estimate_memory
from ...models.memory.estimate import list_catalogue
from ...schema.models import Catalogue, Download, EstimateRequest, Fit, ModelRequest
from ...schema.names import Target
from ...schema.status import LoadedArchetype, LoadRequest, Unloaded, UnloadRequest
from ...services.archetypes import identify_base
from ..streams import Operations


def model_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["models"])

    @routes.get("/models")
    def catalogue() -> Catalogue:
        return list_catalogue(engine.bases, engine.pool, engine.settings())

    @routes.post("/models/estimate")
    def estimate(body: EstimateRequest) -> Fit:
        identify_base(engine.bases, body.model)
        return estimate_memory(engine.bases, engine.pool, engine.settings(), body)

    @routes.post("/models/download", response_model=Download)
    async def download(body: ModelRequest, request: Request) -> Response:
        return await operations.respond(
            request, lambda task: engine.bases.download(identify_base(engine.bases, body.model), task)
        )

    @routes.post("/models/download/cancel")
    def cancel_download(body: ModelRequest) -> None:
        engine.hub.cancel(engine.bases.identify(body.model))

    @routes.post("/load", response_model=LoadedArchetype)
    async def load(body: LoadRequest, request: Request) -> Response:
        target = Target.parse(body.target)
        return await operations.respond(request, lambda task: engine.model_manager.load(target, body.pin, task))

    @routes.post("/unload")
    def unload(body: UnloadRequest) -> Unloaded:
        if body.base:
            return engine.pool.unload("", base=engine.pool.key_of(body.base))
        return engine.model_manager.unload(None if body.target is None else Target.parse(body.target))

    return routes
