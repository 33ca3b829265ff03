"""Routes for the OpenAI-compatible API's address and key."""

from fastapi import APIRouter, Request

from ...app import Engine
from ...schema.access import ApiAccess
from ..keys import ApiKeys


def access_routes(engine: Engine, keys: ApiKeys) -> APIRouter:
    routes = APIRouter(tags=["access"])

    @routes.get("/access")
    def show_access(request: Request) -> ApiAccess:
        return ApiAccess(base_url=f"{request.base_url}v1", key=keys.inference)

    @routes.post("/access/rotate")
    def rotate_key(request: Request) -> ApiAccess:
        """Replace the inference key. Replies under way go on to their end."""
        keys.rotate()
        engine.store.events.changed("access")
        return show_access(request)

    return routes
