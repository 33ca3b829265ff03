"""The planner as launchers and rollout sources see it, and a run that it has prepared."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from ...common.operation import OperationContext
from ...common.units import format_bytes
from ...data.rendering import Renderer
from ...models.bases import Base
from ...models.memory import estimate
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.training import Finding
from ...store.tables.runs import RunSetup
from ..services import TrainingServices
from ..stage_data import StageData
from .auto_config import AutoConfig, MicroBatchSize
from .aux_models import aux_model_bytes, local_routes
from .checks import Limit
from .initial_model import InitialModel
from .memory_estimate import StageMemory
from .stage_plan import StagePlan
from .teacher import spec_of
from .tokenizing import ExampleTokenizer


class Planner(ABC):
    """What launchers, rollout sources and sampler backends may ask of the planner."""

    in_engine: bool
    manages_memory: bool
    """These two are the launcher's."""

    def __init__(
        self, services: TrainingServices, name: str, initial: InitialModel, base: Base | None, task: OperationContext
    ) -> None:
        self.services, self.initial, self._base, self._task = services, initial, base, task
        self.title = f"Training {name}"
        self.shape = base.folder.shape if base else services.bases.shape(initial.spec)
        self.context = base.context if base else initial.spec.context_length or self.shape.context
        self.renderer = services.bases.renderer(base, initial.template, initial.thinking) if base else None
        self.consulted: set[str] = set()
        """The judges and characters of the stages planned so far."""

    @cached_property
    def _expert_lora_bytes(self) -> int:
        return estimate.expert_lora_bytes(self.initial.adapter)

    def with_copies(self, working: MemoryEstimate) -> MemoryEstimate:
        """Add to a stage's working memory the base's weights that it cannot share."""
        settings, quantization = self.services.store.settings.current, self.initial.spec.quantization
        working = estimate.with_expert_lora(self.shape, quantization, self._expert_lora_bytes, working)
        return estimate.with_unpacking(self.services.pool, settings, self._base, self.shape, quantization, working)

    def aux_model_bytes(self) -> MemoryEstimate:
        """Estimate the memory of the judges, characters and teachers, which are in the engine wherever it trains."""
        specs = [route.spec for route in local_routes(self.services, self.consulted)]
        specs += map(spec_of, self.initial.teachers.values())
        return aux_model_bytes(self.services, specs, self.initial.spec if self.in_engine else None)

    @abstractmethod
    def fit(self, working: MemoryEstimate) -> Fit:
        """Check whether a stage with this working memory fits where the run trains."""

    def fit_elsewhere(self, size: int, reason: str) -> Fit:
        """Return the fit of a run whose workers each take `size` bytes on other machines."""
        if here := self.aux_model_bytes()(2):
            reason += f" The models that it asks take about {format_bytes(here)} here."
        sizes = {"weight_bytes": 0, "working_bytes": size, "needed_bytes": 0, "free_bytes": 0}
        return Fit(fits=True, device=self.initial.recipe.launcher, evicts=[], reason=reason, **sizes)

    def size_micro_batch(self, auto: AutoConfig, memory: StageMemory, examples: int) -> MicroBatchSize:
        return auto.size_micro_batch(memory, examples, None if self.manages_memory else self.fit)

    def tokenizer(self, limit: Limit) -> ExampleTokenizer | None:
        renderer = self.renderer
        return ExampleTokenizer(renderer, self.initial.system_prompt, *limit, self._task) if renderer else None


@dataclass(frozen=True)
class Prepared:
    """A run that is ready to train, with a plan and the tokenized data for each stage."""

    base: Base
    planner: Planner
    renderer: Renderer
    plans: list[StagePlan]
    data: list[StageData]
    findings: list[Finding]
    setup: RunSetup
