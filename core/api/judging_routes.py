"""The judge, and traces."""

from fastapi import APIRouter

from ..engine import Engine
from .streams import Operations


def judging_routes(engine: Engine, operations: Operations) -> APIRouter:
    return APIRouter(tags=["judging"])
