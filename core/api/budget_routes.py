"""Runs' budgets."""

from fastapi import APIRouter

from ..engine import Engine
from .streams import Operations


def budget_routes(engine: Engine, operations: Operations) -> APIRouter:
    return APIRouter(tags=["budget"])
