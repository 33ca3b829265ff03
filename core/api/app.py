"""Assemble the routes into one FastAPI application, with every failure in one shape."""

import warnings

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..app import Engine
from ..common.errors import GreenroomError, InvalidInputError, NotFoundError, describe_problems, explain
from ..common.records import Record
from ..common.version import VERSION
from .errors import error_response
from .keys import ApiKeys
from .lifetime import Lifetime
from .openai.routes import openai_routes
from .openai.tokens import token_routes
from .routes.access import access_routes
from .routes.archetypes import archetype_routes
from .routes.automation import automation_routes
from .routes.backends import backend_routes
from .routes.backups import backup_routes
from .routes.batches import batch_routes
from .routes.chat import chat_routes
from .routes.conversations import conversation_routes
from .routes.data import data_routes
from .routes.diagnostics import diagnostic_routes
from .routes.environments import environment_routes
from .routes.evaluation import evaluation_routes
from .routes.exports import export_routes
from .routes.generation import generation_routes
from .routes.judging import judging_routes
from .routes.models import model_routes
from .routes.publishing import publishing_routes
from .routes.releases import release_routes
from .routes.storage import storage_routes
from .routes.sweeps import sweep_routes
from .routes.system import system_routes
from .routes.traces import trace_routes
from .routes.training import training_routes
from .routes.trajectories import trajectory_routes
from .streams import Operations


async def _report(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        return error_response(InvalidInputError(describe_problems(error.errors())), path)
    if isinstance(error, HTTPException):
        kind = NotFoundError if error.status_code == 404 else InvalidInputError
        message = f"{request.method} {path}: {error.detail}. /openapi.json describes the routes."
        return error_response(kind(message), path, error.status_code)
    return error_response(explain(error), path)


def _build_types(kind: type[Record]) -> None:
    """Build every record type now. Clients defer that for a quick start, but the engine has many threads."""
    kind.model_rebuild()
    for subclass in kind.__subclasses__():
        _build_types(subclass)


def build_app(engine: Engine, keys: ApiKeys, operations: Operations, lifetime: Lifetime) -> ASGIApp:
    _build_types(Record)
    # FastAPI hushes this as it makes a route, but a deferred type's part of that comes at the first request.
    warnings.filterwarnings("ignore", message="The 'alias' attribute with value")
    app = FastAPI(title="Greenroom", version=VERSION, docs_url=None, redoc_url=None)
    # First, since routes are tried in order and these are the busiest.
    app.include_router(openai_routes(engine, operations), prefix="/v1")
    for routes in (
        system_routes(engine, operations, lifetime),
        access_routes(engine, keys),
        diagnostic_routes(engine, keys),
        backup_routes(engine),
        model_routes(engine, operations),
        archetype_routes(engine),
        evaluation_routes(engine, operations),
        release_routes(engine, operations),
        automation_routes(engine, operations),
        storage_routes(engine, operations),
        export_routes(engine, operations),
        publishing_routes(engine, operations, keys),
        chat_routes(engine, operations),
        conversation_routes(engine, operations),
        batch_routes(engine, operations),
        backend_routes(engine),
        data_routes(engine, operations),
        generation_routes(engine, operations),
        trajectory_routes(engine, operations),
        judging_routes(engine, operations),
        trace_routes(engine, operations),
        environment_routes(engine, operations),
        training_routes(engine, operations),
        sweep_routes(engine, operations),
    ):
        app.include_router(routes, prefix="/api")
    app.include_router(token_routes(engine, operations))
    for kind in (GreenroomError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _report)
    return app
