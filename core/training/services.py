"""The parts of the engine that planning and jobs depend on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ..common.operation import OperationContext
from ..data.lengths import LengthEstimator
from ..data.manager import DatasetManager
from ..models.bases import Bases
from ..models.pool import ModelPool
from ..schema.archetypes import Version
from ..schema.evaluation import Suite
from ..serving.backends.local import LocalBackend
from ..serving.dispatcher import Dispatcher
from ..serving.model_manager import ModelManager
from ..store.store import Store


class FirstRelease(Protocol):
    """Decides whether a new version goes live."""

    def needs_benchmark(self, version: Version) -> bool: ...

    def why_below_base(self, version: Version, task: OperationContext) -> str | None: ...

    def deploy_if_first(self, version: Version, objection: str | None = None) -> str | None: ...

    def take_in(self, add: Callable[[Callable[[Version], object]], Version]) -> Version: ...


class HeldOutScorer(Protocol):
    """Scores versions on a run's held-out rows, as the gate would."""

    def draft(self, name: str, run: int, dataset: str, metric: str, task: OperationContext) -> Suite: ...

    def has_seen(self, suite: Suite, version: str, task: OperationContext) -> bool: ...

    def score(self, suite: Suite, version: str, task: OperationContext) -> float | None: ...

    def benchmark(self, version: Version, task: OperationContext) -> None: ...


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
    held_out: HeldOutScorer
    length_estimator: LengthEstimator = field(default_factory=LengthEstimator)
