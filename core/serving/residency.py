"""Loading, pinning and unloading by name."""

import contextlib
from collections.abc import Iterator

from ..models.bases import BaseKey, Bases
from ..models.pool import Pool
from ..models.residents import Resident
from ..schema.errors import ConflictError, GreenroomError
from ..schema.names import BASE, Target
from ..schema.status import LoadedArchetype, Unloaded
from ..schema.task import Task
from ..store.store import Store
from .router import Router
from .routes import find_version, resolve


class Residency:
    def __init__(self, store: Store, bases: Bases, pool: Pool, router: Router) -> None:
        self._store = store
        self._bases = bases
        self._pool = pool
        self._router = router

    def load(self, target: Target, pin: bool | None, task: Task) -> LoadedArchetype:
        route = self._router.resolve(target)
        base, _ = self._router.prepare(route, task)
        with self._router.seat(route, base, 0, task) as (resident, _):
            resident.retired = False
            if pin is not None and pin != resident.holding.pinned:
                resident.holding.pinned = pin
                self._store.feed.note("load", f"{'Pinned' if pin else 'Unpinned'} {route.role.label}.")
        return resident.describe()

    def unload(self, target: Target | None) -> Unloaded:
        if target is None:
            return self._pool.unload()
        find_version(self._store.archetypes.get(target.name), target.version or BASE)
        # A finished run leaves the base loaded with no archetype on it.
        result = self._pool.unload(*target, base=self._key_of(target))
        if result.busy and not result.unloaded:
            raise ConflictError(f"{', '.join(result.busy)} is answering a request. Stop it, or try again when it ends.")
        return result

    @contextlib.contextmanager
    def following(self, name: str) -> Iterator[None]:
        """Around a change to what answers for `name`: if the old was loaded, the new takes its place and its pin."""
        old = self._answering(name)
        yield
        if old is None or self._answering(name) is old:
            return
        pinned = old.holding.pinned
        self._pool.retire(old)
        # Another base could take minutes to load; the next request does that.
        if self._key_of(Target(name)) == old.stage.key:
            try:
                self.load(Target(name), pinned or None, Task())
            except GreenroomError as error:
                self._store.feed.note("warning", f"Could not load {name}: {error}")
        elif pinned:
            self._store.feed.note("warning", f"{name} now needs another base, and is no longer pinned. Pin it again.")

    def _key_of(self, target: Target) -> BaseKey | None:
        with contextlib.suppress(GreenroomError):
            if base := self._bases.find(resolve(self._store, target).spec):
                return base.key
        return None

    def _answering(self, name: str) -> Resident | None:
        if key := self._key_of(Target(name)):
            version = resolve(self._store, Target(name)).role.version
            return next(
                (r for r in self._pool.residents(name) if (r.stage.key, r.role.version) == (key, version)), None
            )
        return None
