"""The improvement loop: its settings, its cycles, and where an archetype stands in it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from ..common.errors import InvalidInputError
from ..common.operation import Progress
from ..common.records import Input, Record
from .evaluation import Verdict
from .recipe import Count, Method, Recipe, with_preset
from .status import Check
from .training import RunStatus

LoopStage = Literal["record", "score", "train", "benchmark", "gate", "deploy", "serve"]
StepName = Literal["backfill", "score", "readiness", "select", "train", "benchmark", "gate", "deploy"]
CycleStatus = Literal["running", "paused", "deployed", "held", "refused", "not_ready", "failed", "cancelled"]
STEPS: tuple[StepName, ...] = get_args(StepName)
TOPIC = "automation"
_ELSEWHERE = {
    "method": "Set it beside the recipe, not in it.",
    "start_from": "Each cycle chooses that, by continue_from.",
}


class AutomationSettings(Input):
    enabled: bool = Field(default=False, title="On", description="Begin a cycle after each interval.")
    interval_hours: float = Field(
        default=24, ge=0.001, le=87_600, title="Hours between cycles", description="From the end of the last cycle."
    )
    min_trajectories: Count = Field(
        default=100, title="New trajectories", description="Scored ones that no run or cycle has used."
    )
    min_groups: Count = Field(default=10, title="Scenario groups", description="Among the new trajectories.")
    min_quality: float = Field(
        default=0.95, ge=0, le=1, title="Data quality", description="The share of structural checks that pass."
    )
    judge_model: str | None = Field(
        default=None, max_length=100, title="Judge", description="The archetype that scores closed windows."
    )
    method: Method = Field(default="sft", title="Method", description="Good replies, pairs, or scored groups.")
    min_reward: float = Field(default=0.7, title="Least score", description="For SFT: the least that is imitated.")
    min_gap: float = Field(default=0.4, gt=0, title="Least gap", description="For DPO: between a pair's scores.")
    continue_from: Count = Field(
        default=1000, title="Continue from", description="With this many examples, the best version is continued."
    )
    max_examples: Count = Field(default=2000, title="Most examples", description="The newest are taken.")
    recipe: dict[str, Any] = Field(default={}, title="Recipe keys", description="As for `greenroom train --set`.")
    strategy: Literal["immediate", "gradual", "test", "manual"] = Field(
        default="immediate", title="Deploy", description="With manual, a version that passes waits for you."
    )
    percent: float = Field(default=10, gt=0, lt=100, title="Percent", description="For gradual: the first share.")
    callers: list[Annotated[str, Field(min_length=1, max_length=500)]] = Field(
        default=[], max_length=1000, title="Test callers", description="For test: those who get the new version."
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Null is the default."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    def checked(self) -> Self:
        """The settings against each other, so that a mistake shows now and not in the night."""
        for key, advice in _ELSEWHERE.items():
            if key in self.recipe:
                raise InvalidInputError(f"An automatic recipe cannot hold {key}. {advice}")
        if (method := with_preset(self.recipe).get("method", self.method)) != self.method:
            raise InvalidInputError(f"That preset is for {method}. Set the method to {method} too.")
        Recipe.parse(self.recipe | {"method": self.method})
        if self.strategy == "test" and not self.callers:
            raise InvalidInputError("The test strategy needs callers. List those who get a new version.")
        return self


class CycleRequest(Input):
    force: bool = Field(default=False, description="Train though it is not ready. The gate still decides.")


class CycleStep(Record):
    name: StepName
    outcome: Literal["done", "skipped", "stopped"] = Field(description="Stopped: the cycle ended here.")
    reason: str
    warnings: list[str] = []
    finished_at: float


class Cycle(Record):
    """One time round the loop."""

    cycle: int
    archetype: str
    status: CycleStatus = Field(default="running", description="Held: it passed the gate, and waits for a deploy.")
    reason: str = Field(default="", description="Why it ended or paused.")
    trigger: Literal["interval", "manual"]
    forced: bool = False
    cancelling: bool = False
    steps: list[CycleStep] = Field(default=[], description="Those that are over, in order.")
    dataset: str | None = None
    recipe: dict[str, Any] = Field(default={}, description="The keys that its run is given.")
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
    trajectories: int = Field(description="Scored, and used by no run or cycle.")
    groups: int
    quality: float | None = Field(description="None with no data.")
    conditions: list[Check]

    @property
    def unmet(self) -> str:
        return " ".join(condition.detail for condition in self.conditions if not condition.ok)


class DataCounts(Record):
    """Finished trajectories."""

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
    silent_seconds: float | None = Field(description="Since its last step or log line; None unless it is at work.")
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
    cycle: Cycle | None = Field(description="The newest.")
    progress: Progress | None = Field(description="Of a cycle that is running.")
    next_cycle_at: float | None = Field(description="None while it is off, or a cycle is under way.")
    health: list[Check]
