"""Trajectories."""

from fastapi import APIRouter

from ..engine import Engine
from .streams import Operations


def trajectory_routes(engine: Engine, operations: Operations) -> APIRouter:
    return APIRouter(tags=["trajectories"])
