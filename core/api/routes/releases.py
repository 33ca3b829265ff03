"""Routes for deploys, rollbacks and pins, and their history."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...app import Engine
from ...common.errors import InvalidInputError
from ...schema.archetypes import Deployment, DeployRequest, RollbackRequest
from ...schema.names import Name
from ...schema.releases import PinRequest, Release, ReleaseEntry, Usage
from ..streams import Operations


def release_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["release"])

    @routes.post("/archetypes/{name}/deploy", response_model=Deployment)
    async def deploy(name: Name, body: DeployRequest, request: Request) -> Response:
        """Deploy a version, benchmarking what the gate lacks. A refusal is a result with `deployed` false."""
        # Or a forgotten strategy would send everyone to a version that was meant for a few.
        for key, strategy in (("percent", "gradual"), ("callers", "test")):
            if key in body.model_fields_set and body.strategy != strategy:
                raise InvalidInputError(f"Only the {strategy} strategy takes {key}. Choose that, or leave {key} out.")
        return await operations.respond(request, partial(engine.releases.deploy, name, body))

    @routes.post("/archetypes/{name}/rollback")
    def rollback(name: Name, body: RollbackRequest) -> Deployment:
        return engine.releases.rollback(name, body.to, body.note)

    @routes.get("/archetypes/{name}/release")
    def show_release(name: Name) -> Release:
        return engine.releases.describe(name)

    @routes.post("/archetypes/{name}/release/pin")
    def pin_release(name: Name, body: PinRequest) -> Release:
        return engine.releases.pin(name, body)

    @routes.get("/archetypes/{name}/release/history")
    def release_history(name: Name) -> list[ReleaseEntry]:
        """List the release's changes, newest first."""
        return engine.releases.history(name)

    @routes.get("/archetypes/{name}/release/usage")
    def release_usage(name: Name) -> Usage:
        return engine.releases.usage(name)

    return routes
