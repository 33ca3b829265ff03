"""Environments, and episodes that are played by hand."""

from fastapi import APIRouter

from ..engine import Engine
from ..rollouts.environments.registry import list_environments
from ..schema.environments import EnvironmentInfo
from .streams import Operations


def environment_routes(engine: Engine, operations: Operations) -> APIRouter:
    routes = APIRouter(tags=["environments"])

    @routes.get("/environments")
    def environments() -> list[EnvironmentInfo]:
        return list_environments(engine.store.home.plugins)

    return routes
