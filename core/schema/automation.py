"""Automation: its settings, its cycles of scoring, training and deploying, and each archetype's status."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from ..common.errors import InvalidInputError
from ..common.operation import Progress
from ..common.records import Input, Record, form_field
from .archetypes import Caller
from .evaluation import Verdict
from .recipe import Count, Recipe, with_preset
from .status import Check
from .training import RunStatus

LoopStage = Literal["record", "score", "train", "benchmark", "gate", "deploy", "serve"]
StepName = Literal["backfill", "score", "readiness", "select", "train", "benchmark", "gate", "deploy"]
CycleStatus = Literal["running", "paused", "deployed", "held", "refused", "not_ready", "failed", "cancelled"]
STEPS: tuple[StepName, ...] = get_args(StepName)
TOPIC = "automation"
_NOT_IN_RECIPE = {
    "method": "Set it beside the recipe, not in it.",
    "start_from": "Each cycle chooses that, by continue_from.",
}


class AutomationSettings(Input):
    enabled: bool = form_field(False, "On", "Start a cycle after each interval.")
    interval_hours: float = form_field(24, "Hours between cycles", "Counted from a cycle's end.", ge=0.001, le=87_600)
    min_trajectories: Count = form_field(100, "New trajectories", "Scored, unused trajectories needed to train.")
    min_groups: Count = form_field(10, "Scenario groups", "Different scenarios needed among the new trajectories.")
    min_quality: float = form_field(0.95, "Data quality", "The share of data checks that must pass.", ge=0, le=1)
    judge_model: str | None = form_field(None, "Judge", "The archetype that scores trajectories.", max_length=100)
    method: Literal["sft", "dpo", "grpo"] = form_field(
        "sft", "Method", "SFT trains on good replies, DPO on pairs, GRPO on scored groups."
    )
    min_reward: float = form_field(0.7, "Minimum score", "For SFT: only replies with at least this score are used.")
    min_gap: float = form_field(0.4, "Minimum score gap", "For DPO: how far apart a pair's scores must be.", gt=0)
    continue_from: Count = form_field(1000, "Examples to continue", "With this many, start from the best version.")
    max_examples: Count = form_field(2000, "Maximum examples", "If there are more, the newest are used.")
    recipe: dict[str, Any] = form_field({}, "Recipe keys", "The same keys as `greenroom train --set` takes.")
    strategy: Literal["immediate", "gradual", "test", "manual"] = form_field(
        "immediate", "Deploy", "How a version that passes the gate goes live. With manual, you deploy it."
    )
    percent: float = form_field(10, "Percent", "For gradual: the share of callers who get it first.", gt=0, lt=100)
    callers: list[Caller] = form_field([], "Test callers", "For test: who gets the new version.", max_length=1000)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Drop null values, so that they take their defaults."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    def checked(self) -> Self:
        """Check that the settings agree with each other, so that a mistake shows now and not in a later cycle."""
        for key, advice in _NOT_IN_RECIPE.items():
            if key in self.recipe:
                raise InvalidInputError(f"An automatic recipe cannot hold {key}. {advice}")
        if (method := with_preset(self.recipe).get("method", self.method)) != self.method:
            raise InvalidInputError(f"That preset is for {method}. Set the method to {method} too.")
        Recipe.parse(self.recipe | {"method": self.method})
        if self.strategy == "test" and not self.callers:
            raise InvalidInputError("The test strategy needs callers. List those who get a new version.")
        return self


class CycleRequest(Input):
    force: bool = Field(default=False, description="Train even if the data is not ready. The gate still applies.")


class CycleStep(Record):
    name: StepName
    outcome: Literal["done", "skipped", "stopped"] = Field(description="Stopped: the cycle ended here.")
    reason: str
    warnings: list[str] = []
    finished_at: float


class Cycle(Record):
    """One pass of automation for an archetype, from scoring to deployment."""

    cycle: int
    archetype: str
    status: CycleStatus = Field(default="running", description="Held: it passed the gate, and waits for a deploy.")
    reason: str = Field(default="", description="Why it ended or paused.")
    trigger: Literal["interval", "manual"]
    forced: bool = False
    cancelling: bool = False
    steps: list[CycleStep] = Field(default=[], description="The finished steps, in order.")
    dataset: str | None = None
    recipe: dict[str, Any] = Field(default={}, description="The recipe keys of its training run.")
    run: int | None = None
    version: str | None = None
    verdict: Verdict | None = None
    started_at: float
    finished_at: float | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def next_step(self) -> StepName | None:
        return None if self.ended else STEPS[len(self.steps)]


class Readiness(Record):
    ready: bool
    trajectories: int = Field(description="The number of scored trajectories that no run or cycle has used.")
    groups: int
    quality: float | None = Field(description="None with no data.")
    conditions: list[Check]

    @property
    def unmet(self) -> str:
        return " ".join(condition.detail for condition in self.conditions if not condition.ok)


class DataCounts(Record):
    """Counts of an archetype's finished trajectories."""

    total: int
    scored: int
    used: int
    last_day: int
    last_week: int


class JobStatus(Record):
    run: int
    status: RunStatus
    automatic: bool
    step: int
    total_steps: int
    eta_seconds: float | None
    silent_seconds: float | None = Field(description="Since its last step or log line. None unless it is running.")
    stuck: bool


class PipelineStatus(Record):
    archetype: str
    stage: LoopStage
    summary: str
    settings: AutomationSettings
    readiness: Readiness
    data: DataCounts
    jobs: list[JobStatus] = Field(description="Its runs that have not ended.")
    versions: int
    live_version: str
    best_version: str | None
    cycle: Cycle | None = Field(description="The latest cycle.")
    progress: Progress | None = Field(description="The running cycle's progress.")
    next_cycle_at: float | None = Field(description="None while it is off, or a cycle is under way.")
    health: list[Check]
