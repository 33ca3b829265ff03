"""Routes for the engine itself: status, events, settings and stopping."""

import os
import socket
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from ...app import Engine
from ...common.version import VERSION
from ...schema.settings import Setting
from ...schema.status import Activity, Check, EngineInfo, Sample, Status
from ...services.doctor import examine
from ..lifetime import Lifetime
from ..streams import Operations, event_stream


def system_routes(engine: Engine, operations: Operations, lifetime: Lifetime) -> APIRouter:
    routes, store = APIRouter(tags=["engine"]), engine.store

    @routes.get("/info")
    def info() -> EngineInfo:
        return EngineInfo(
            version=VERSION,
            pid=os.getpid(),
            home=str(store.home.root),
            environment=store.settings.from_environment,
            machine=socket.gethostname(),
        )

    @routes.get("/status")
    def status() -> Status:
        return engine.monitor.status()

    @routes.get("/history")
    def history() -> list[Sample]:
        return engine.monitor.history()

    @routes.get("/activity")
    def activity(limit: Annotated[int, Query(ge=1, le=5000)] = 200) -> list[Activity]:
        return store.events.recent(limit)

    @routes.get("/events")
    async def events() -> Response:
        """Stream server-sent events: status, activity, run, metric, log, changed and stopping."""
        return event_stream(engine)

    @routes.get("/settings")
    def settings() -> list[Setting]:
        return store.settings.describe()

    @routes.patch("/settings")
    def update_settings(changes: dict[str, Any]) -> list[Setting]:
        store.settings.update(changes)
        store.events.changed("settings")
        return store.settings.describe()

    @routes.post("/doctor")
    def doctor() -> list[Check]:
        return list(examine(store, engine.pool, engine.backends))

    @routes.post("/operations/{operation}/stop")
    async def stop_operation(operation: str) -> None:
        """End the long request whose response had this `Greenroom-Operation` header."""
        operations.stop(operation)

    @routes.post("/stop")
    async def stop_engine() -> None:
        lifetime.stopping = True

    return routes
