"""The parts of the engine that planning and jobs depend on."""

from dataclasses import dataclass, field
from typing import Protocol

from ..common.operation import OperationContext
from ..data.lengths import LengthEstimator
from ..data.manager import DatasetManager
from ..models.bases import Bases
from ..models.pool import ModelPool
from ..schema.archetypes import Version
from ..serving.backends.local import LocalBackend
from ..serving.dispatcher import Dispatcher
from ..serving.model_manager import ModelManager
from ..store.store import Store


class FirstRelease(Protocol):
    """Decides whether a new version goes live."""

    def needs_benchmark(self, version: Version) -> bool: ...

    def why_below_base(self, version: Version, task: OperationContext) -> str | None: ...

    def deploy_if_first(self, version: Version, objection: str | None = None) -> str | None: ...


@dataclass(frozen=True)
class TrainingServices:
    store: Store
    library: DatasetManager
    bases: Bases
    pool: ModelPool
    model_manager: ModelManager
    local_backend: LocalBackend
    dispatcher: Dispatcher
    releases: FirstRelease
    length_estimator: LengthEstimator = field(default_factory=LengthEstimator)
