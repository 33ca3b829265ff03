"""What plans and jobs work with."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..data.lengths import Ruler
from ..data.library import Library
from ..models.bases import Bases
from ..models.pool import Pool
from ..schema.archetypes import Version
from ..serving.dispatch import Dispatcher
from ..serving.residency import Residency
from ..serving.router import Router
from ..store.store import Store


@dataclass(frozen=True)
class Workshop:
    store: Store
    library: Library
    bases: Bases
    pool: Pool
    residency: Residency
    router: Router
    dispatcher: Dispatcher
    on_version: Callable[[Version], None]
    """Called inside the transaction that stores a new version."""
    ruler: Ruler = field(default_factory=Ruler)
