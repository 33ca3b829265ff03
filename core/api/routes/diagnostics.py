"""Routes for the engine's logs and its part of the diagnostics."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query

from ...app import Engine
from ...common.diagnostics import describe_process
from ...common.errors import GreenroomError
from ...common.logs import MOST_LINES, LogName, LogTail, read_log, recent_lines
from ...schema.diagnostics import Diagnostics
from ...services.doctor import examine
from ..keys import ApiKeys


def known_secrets(engine: Engine, keys: ApiKeys) -> Iterator[str]:
    """Yield the engine's own keys, and its backends'."""
    yield from (keys.token, keys.inference)
    for setup in engine.store.backends.all().values():
        # A key that cannot be had is still removed wherever it looks like one.
        with contextlib.suppress(GreenroomError):
            yield engine.store.keys.get(setup) or ""


def diagnostic_routes(engine: Engine, keys: ApiKeys) -> APIRouter:
    routes, store = APIRouter(tags=["engine"]), engine.store

    def log_path(name: LogName) -> Path:
        # Not from the setting, which may have changed since the start, or name a folder that could not be used.
        for handler in logging.getLogger().handlers if name == "engine" else []:
            if isinstance(handler, logging.FileHandler):
                return Path(handler.baseFilename)
        return store.home.logs / f"{name}.log"

    @routes.get("/logs/{name}")
    def log(name: LogName, lines: Annotated[int, Query(ge=1, le=MOST_LINES)] = 200, after: str = "") -> LogTail:
        return read_log(log_path(name), lines, after)

    @routes.post("/diagnostics")
    def diagnostics(checks: bool = True) -> Diagnostics:
        """Report versions, devices, settings, doctor's checks and the end of each log, without secrets."""
        status = engine.monitor.status()
        changed = (setting for setting in store.settings.describe() if setting.source != "default")
        sections = {
            "Engine": [*describe_process(), f"Home: {store.home.root}"],
            "Devices": [device.model_dump_json(exclude_none=True) for device in status.devices],
            "Settings": [f"{s.name} = {s.value!r} ({s.source})" for s in changed] or ["All are at their defaults."],
        }
        if checks:
            sections["Checks"] = [check.line for check in examine(store, engine.pool, engine.backends)]
        return Diagnostics.without_secrets(sections | recent_lines(log_path), known_secrets(engine, keys))

    return routes
