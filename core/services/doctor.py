"""The checks of `greenroom doctor`: storage, versions, libraries, devices and backends."""

import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial

from ..common.errors import DamagedError, GreenroomError, UnavailableError
from ..common.units import GB, format_bytes, plural
from ..hardware.probe import HIDDEN, TURNED_OFF
from ..models import runtime
from ..models.pool import ModelPool
from ..schema.status import Check, Device
from ..serving.backends.registry import BackendRegistry
from ..store.store import Store
from ..training.job import LIBRARIES

_MODES = {"tinker": 'launcher = "tinker"', "atropos": 'environment = "atropos"'}
"""elizaOS's training modes, and what a recipe says instead."""


def unused_variables() -> str | None:
    """Say so if TRAINING_MODE is set. It is ignored, as a variable of another program must not send data anywhere."""
    if not (mode := os.environ.get("TRAINING_MODE", "").strip().lower()):
        return None
    how = f" For that mode, put {_MODES[mode]} in it." if mode in _MODES else ""
    return f"TRAINING_MODE is set but not used: only a recipe says where a model trains.{how}"


def examine(store: Store, pool: ModelPool, backends: BackendRegistry) -> Iterator[Check]:
    yield _check("Storage", partial(_storage, store))
    yield _check("Versions", partial(_versions, store))
    yield _check("Libraries", lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES))
    (devices, bases, _), dtype = pool.describe(), store.settings.current.dtype
    for device in devices:
        yield (sound := _check(device.name, partial(_device, device, dtype)))
        if sound.ok and not device.problem:
            yield _check(f"Fast paths on {device.name}", partial(_runners, device, dtype))
    for base in bases:
        yield Check(name=base.model, ok=True, detail=" ".join(base.notes) or "Loading.")
    for backend in backends.probe(None):
        if backend.enabled:
            detail = backend.problem or f"{backend.url} answers."
            yield Check(name=f"Backend {backend.name}", ok=not backend.problem, detail=detail)
    if unused := unused_variables():
        yield Check(name="Environment", ok=True, detail=unused)


def _check(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name=name, ok=True, detail=look())
    except Exception as error:
        return Check(name=name, ok=False, detail=str(error) if isinstance(error, GreenroomError) else repr(error))


def _storage(store: Store) -> str:
    if (verdict := store.database.rows("PRAGMA quick_check")[0][0]) != "ok":
        raise DamagedError(f"The database is damaged ({verdict}). Restore greenroom.db from a backup.")
    free = shutil.disk_usage(store.home.root).free
    if free < GB:
        raise GreenroomError(f"Only {format_bytes(free)} of disk is free for {store.home.root}. Free some space.")
    return f"The database is sound, and {format_bytes(free)} of disk is free."


def _versions(store: Store) -> str:
    versions = [version for archetype in store.archetypes.all() for version in archetype.versions]
    for version in versions:
        store.versions.verify(version)
    return f"{plural(len(versions), 'version')}, none altered."


def _device(device: Device, dtype: str) -> str:
    if device.problem in (HIDDEN, TURNED_OFF):
        return device.problem
    if device.problem:
        raise UnavailableError(device.problem)
    with runtime.importing():
        from ..models.device_check import try_device
    return f"The budget is {format_bytes(device.budget_bytes)}. {try_device(device.id, dtype)}"


def _runners(device: Device, dtype: str) -> str:
    with runtime.importing():
        from ..inference.selftest import try_runners
    return try_runners(device.id, dtype)
