"""Load, pin, swap and unload archetypes by name, locally and on remote backends."""

import contextlib
from collections.abc import Iterator

from ..common.errors import ConflictError, GreenroomError
from ..common.operation import OperationContext
from ..models.bases import BaseKey, Bases
from ..models.loaded import LoadedAdapter
from ..models.pool import ModelPool
from ..schema.backends import LOCAL, BackendEntry
from ..schema.names import BASE, Target
from ..schema.status import LoadedArchetype, Unloaded
from ..store.store import Store
from .backends.local import LocalBackend
from .backends.registry import BackendRegistry
from .backends.vllm_adapters import PushedAdapter
from .dispatcher import FallbackChain
from .resolve import find_version, resolve


class ModelManager:
    def __init__(
        self, store: Store, bases: Bases, pool: ModelPool, local_backend: LocalBackend, backends: BackendRegistry
    ) -> None:
        self._store = store
        self._bases = bases
        self._pool = pool
        self._local_backend = local_backend
        self._backends = backends

    def load(self, target: Target, pin: bool | None, task: OperationContext) -> LoadedArchetype:
        """Load a target on the first backend that can serve it. With a pin, which is about local memory, here."""
        resolved = self._local_backend.resolve(target)
        if pin is None:
            return FallbackChain(self._store, self._local_backend, self._backends, target).load(resolved, task)
        if not self._store.archetypes.get(target.name).runs_here:
            raise ConflictError(f"Only other servers answer for {target.name}, so it has no pin. Load it without one.")
        return self._local_backend.load(resolved, task, pin)

    def unload(self, target: Target | None) -> Unloaded:
        if target is None:
            return self._with_pushed(self._pool.unload(), None)
        find_version(self._store.archetypes.get(target.name), target.version or BASE)
        # A finished run leaves the base loaded with no archetype on it.
        result = self._with_pushed(self._pool.unload(*target, base=self._key_of(target)), target)
        if result.busy and not result.unloaded:
            raise ConflictError(f"{', '.join(result.busy)} is answering a request. Stop it, or try again when it ends.")
        return result

    def _with_pushed(self, here: Unloaded, target: Target | None) -> Unloaded:
        gone, busy = self._backends.retire(lambda _, pushed: target is None or _is_of(pushed, target))
        return here.model_copy(update={"unloaded": here.unloaded + gone, "busy": here.busy + busy})

    def forget(self, name: str) -> None:
        """Unload an archetype that has been removed. What is busy goes when its requests end."""
        self._with_pushed(self._pool.unload(name), Target(name))
        for busy in self._pool.residents(name):
            self._pool.retire(busy)

    def unload_when_idle(self, target: Target) -> None:
        """Unload a version that is no longer live, once its requests end, unless it is pinned."""
        self._backends.retire(lambda _, pushed: _is_of(pushed, target))
        for loaded in self._pool.residents(target.name):
            if loaded.role.version == target.version and not loaded.allocation.pinned:
                self._pool.retire(loaded)

    @contextlib.contextmanager
    def swap_on_change(self, name: str) -> Iterator[None]:
        """Swap models around a change of `name`'s live version: if the old was loaded, the new takes its place."""
        old, was_live = self._answering(name), self._live(name)
        yield
        order = self._store.archetypes.backends(name)
        listed, replaced = {BackendEntry.parse(entry).backend for entry in order}, {was_live} - {self._live(name), None}
        self._backends.retire(
            lambda backend, pushed: (
                _is_of(pushed, Target(name))
                and (backend not in listed or any(_is_of(pushed, Target(name, version)) for version in replaced))
            )
        )
        if LOCAL not in listed:
            for loaded in self._pool.residents(name):
                self._pool.retire(loaded)
        elif old is not None and self._answering(name) is not old:
            self._swap(name, old)

    def _swap(self, name: str, old: LoadedAdapter) -> None:
        pinned = old.allocation.pinned
        self._pool.retire(old)
        # Another base could take minutes to load; the next request does that.
        if self._key_of(Target(name)) == old.stage.key:
            try:
                self._local_backend.load(self._local_backend.resolve(Target(name)), OperationContext(), pinned or None)
            except GreenroomError as error:
                self._store.events.note("warning", f"Could not load {name}: {error}")
        elif pinned:
            self._store.events.note("warning", f"{name} now needs another base, and is no longer pinned. Pin it again.")

    def _live(self, name: str) -> str | None:
        with contextlib.suppress(GreenroomError):
            return resolve(self._store, Target(name)).role.version
        return None

    def _key_of(self, target: Target) -> BaseKey | None:
        with contextlib.suppress(GreenroomError):
            if base := self._bases.find(resolve(self._store, target).spec):
                return base.key
        return None

    def _answering(self, name: str) -> LoadedAdapter | None:
        if key := self._key_of(Target(name)):
            version = resolve(self._store, Target(name)).role.version
            return next(
                (r for r in self._pool.residents(name) if (r.stage.key, r.role.version) == (key, version)), None
            )
        return None


def _is_of(pushed: PushedAdapter, target: Target) -> bool:
    version = pushed.version
    return version is not None and version.archetype == target.name and target.version in (None, version.version)
