"""Environments."""

from fastapi import APIRouter

from ..engine import Engine
from .streams import Operations


def environment_routes(engine: Engine, operations: Operations) -> APIRouter:
    return APIRouter(tags=["environments"])
