"""Other backends."""

from fastapi import APIRouter

from ..engine import Engine
from .streams import Operations


def backend_routes(engine: Engine, operations: Operations) -> APIRouter:
    return APIRouter(tags=["backends"])
