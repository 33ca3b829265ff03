"""Routes that publish a version to the Hub."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...schema.publishing import PreviewRequest, Publication, PublicationPreview, PublishRequest
from ...services.publishing.service import HubPublisher
from ..keys import ApiKeys
from ..streams import Operations
from .diagnostics import known_secrets


def publishing_routes(engine: Engine, operations: Operations, keys: ApiKeys) -> APIRouter:
    routes = APIRouter(tags=["export"])
    publisher = HubPublisher(engine.store, engine.bases, engine.pool, partial(known_secrets, engine, keys))

    @routes.post("/publications/preview", response_model=PublicationPreview)
    async def preview_publication(body: PreviewRequest, request: Request) -> Response:
        return await operations.respond(request, partial(publisher.preview, body.target))

    @routes.post("/publications", response_model=Publication)
    async def publish(body: PublishRequest, request: Request) -> Response:
        return await operations.respond(request, partial(publisher.publish, body))

    return routes
