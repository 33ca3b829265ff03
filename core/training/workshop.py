"""What plans and jobs work with."""

from dataclasses import dataclass, field
from typing import Protocol

from ..data.lengths import Ruler
from ..data.library import Library
from ..models.bases import Bases
from ..models.pool import Pool
from ..schema.archetypes import Version
from ..schema.task import Task
from ..serving.dispatch import Dispatcher
from ..serving.residency import Residency
from ..serving.router import Router
from ..store.store import Store


class FirstRelease(Protocol):
    """Decides whether a new version goes live."""

    def needs_benchmark(self, version: Version) -> bool: ...

    def why_below_base(self, version: Version, task: Task) -> str | None: ...

    def welcome(self, version: Version, objection: str | None = None) -> str | None: ...


@dataclass(frozen=True)
class Workshop:
    store: Store
    library: Library
    bases: Bases
    pool: Pool
    residency: Residency
    router: Router
    dispatcher: Dispatcher
    releases: FirstRelease
    ruler: Ruler = field(default_factory=Ruler)
