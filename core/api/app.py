"""The routes as one application, with every failure in one shape."""

import warnings

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..engine import Engine
from ..schema.base import Record
from ..schema.errors import GreenroomError, InvalidInputError, NotFoundError, describe_problems, explain
from ..schema.release import VERSION
from .access_routes import access_routes
from .archetype_routes import archetype_routes
from .automation_routes import automation_routes
from .backend_routes import backend_routes
from .backup_routes import backup_routes
from .benchmark_routes import benchmark_routes
from .budget_routes import budget_routes
from .chat_routes import chat_routes
from .data_routes import data_routes
from .diagnostic_routes import diagnostic_routes
from .environment_routes import environment_routes
from .export_routes import export_routes
from .failures import error_response
from .judging_routes import judging_routes
from .keys import Keys
from .lifetime import Lifetime
from .model_routes import model_routes
from .openai.routes import openai_routes
from .openai.tokens import token_routes
from .release_routes import release_routes
from .run_routes import run_routes
from .storage_routes import storage_routes
from .streams import Operations
from .system_routes import system_routes
from .trajectory_routes import trajectory_routes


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
    """Clients build each type at first use, for a quick start. The engine needs them all, from many threads."""
    kind.model_rebuild()
    for subclass in kind.__subclasses__():
        _build_types(subclass)


def build_app(engine: Engine, keys: Keys, operations: Operations, lifetime: Lifetime) -> ASGIApp:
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
        benchmark_routes(engine, operations),
        release_routes(engine, operations),
        automation_routes(engine, operations),
        storage_routes(engine, operations),
        export_routes(engine, operations),
        chat_routes(engine, operations),
        backend_routes(engine),
        data_routes(engine, operations),
        trajectory_routes(engine, operations),
        judging_routes(engine, operations),
        environment_routes(engine, operations),
        budget_routes(engine),
        run_routes(engine, operations),
    ):
        app.include_router(routes, prefix="/api")
    app.include_router(token_routes(engine, operations))
    for kind in (GreenroomError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _report)
    return app
