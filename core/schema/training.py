"""Training runs: requests, plans, metrics, rollouts and logs."""

from typing import Any, Literal

from pydantic import Field, field_validator

from ..common.records import Input, Record, RowId
from ..common.units import plural
from .archetypes import Provenance
from .budget import Budget, Spent
from .chat import Thinking
from .data import ColumnMap, DataReport
from .evaluation import AGREEMENT, LOSS, format_score
from .exploration import Exploration
from .models import Fit, Quantization
from .names import BASE, Name
from .recipe import Method, Recipe

RunStatus = Literal[
    "queued", "preparing", "scoring", "training", "saving",
    "paused", "interrupted", "completed", "failed", "cancelled", "pruned",
]  # fmt: skip
"""A sweep prunes the runs that do not win it."""
ACTIVE_STATUSES: tuple[RunStatus, ...] = ("queued", "preparing", "scoring", "training", "saving")
RESUMABLE_STATUSES: tuple[RunStatus, ...] = ("paused", "interrupted")
REGRESSED = "regressed"
REWARD = "reward"
ROWS_NAMED = 20
RolloutKind = Literal["rollout", "validation", "sample"]
_NOT_FIGURES = {"step", "stage", "time", "rewards"}


class TrainRequest(Input):
    archetype: Name
    dataset: str | None = Field(default=None, description="Default: tasks from the recipe's environment.")
    map: ColumnMap = {}
    validation_dataset: str | None = Field(default=None, description="Validation data, in place of a split.")
    recipe: Recipe = Field(default_factory=lambda: Recipe())
    name: str = Field(default="", max_length=200, description="A name to know the run by.")


class Finding(Record):
    """A problem or a note from the checks of a run."""

    code: str
    severity: Literal["info", "warning", "error"] = Field(description="An error stops the run from starting.")
    message: str
    fix: str
    rows: list[int] = Field(default=[], description="The first rows concerned, by record number.")

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


class RunStage(Record):
    method: Method
    dataset: str
    dataset_name: str
    first_step: int = Field(description="Its first step. Steps count from 1 through all of a run's stages.")
    steps: int
    train_rows: int = Field(description="For DPO, pairs; for GRPO and distill, prompts; from Atropos, sequences.")
    validation_rows: int
    refit: bool = Field(default=False, description="It follows the scored stage, and learns the held-out rows too.")

    @property
    def title(self) -> str:
        return "Refit" if self.refit else self.method.upper()


class TrainingPlan(Record):
    """What a run would do, worked out before it starts. `data` and the row counts are those of the last stage."""

    data: DataReport
    train_rows: int
    validation_rows: int
    total_steps: int
    stages: list[RunStage] = []
    learning_rate: float | None = None
    fit: Fit
    budget: Budget | None = Field(default=None, description="Set for a run that generates GRPO rollouts.")
    seconds: float | None = Field(description="The estimated time. None if there is no basis for one.")
    time_basis: str
    findings: list[Finding]
    notes: list[str] = Field(description="Automatic choices with their reasons.")
    warnings: list[str] = Field(description="The warnings and errors among the findings, each with its fix.")


class Spread(Record):
    mean: float
    std: float


class Metric(Record):
    """One step's metrics. Those that its method does not have are None."""

    step: int
    stage: int = Field(default=1, description="Counts from 1.")
    time: float
    loss: float
    reward: float | None = Field(default=None, description="GRPO: the mean of the weighted sum of the rewards.")
    learning_rate: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None = None
    eval_score: float | None = Field(
        default=None, description="SFT: accuracy on held-out labels or JSON fields. Distill: agreement."
    )
    eval_valid: float | None = Field(default=None, description="SFT on JSON: the share of replies that are JSON.")
    tokens_per_second: float | None = None
    memory_bytes: int | None = Field(default=None, description="Peak memory: torch's on a GPU, else the engine's.")
    margin: float | None = Field(default=None, description="DPO: chosen minus rejected, in implicit reward.")
    accuracy: float | None = Field(default=None, description="DPO: the share of pairs with a margin above 0.")
    eval_margin: float | None = None
    eval_accuracy: float | None = None
    reward_std: float | None = None
    rewards: dict[str, Spread] = Field(default={}, description="GRPO: each reward, before its weight.")
    eval_reward: float | None = Field(default=None, description="GRPO: the mean reward of greedy held-out replies.")
    kl: float | None = Field(default=None, description="GRPO with a beta: per-token KL from the starting weights.")
    completion_length: float | None = Field(default=None, description="GRPO, distill: the mean, in tokens.")
    cut_off_share: float | None = Field(default=None, description="GRPO, distill: the share of completions cut off.")
    flat_share: float | None = Field(default=None, description="GRPO: the share of groups with equal rewards.")
    episodes: int | None = Field(default=None, description="GRPO: played for this step and its validation.")
    failed_episodes: int | None = Field(default=None, description="GRPO: episodes that failed and were dropped.")
    turns: float | None = Field(default=None, description="GRPO in an environment: mean turns per episode.")
    policy_lag: int | None = Field(
        default=None, description="GRPO, distill: the age of the rollouts' weights, in steps."
    )
    buffer_depth: int | None = Field(default=None, description="GRPO: batches waiting in the buffer.")
    queued_groups: int | None = Field(default=None, description="Atropos: groups that were in no batch yet.")
    importance_ratio: float | None = Field(default=None, description="GRPO, off-policy: the mean over tokens.")

    def figures(self) -> dict[str, float]:
        """Return its values as a flat dict. A reward's are `rewards/NAME` and `rewards/NAME/std`."""
        return figures_in(self.model_dump())


def figures_in(metric: dict[str, Any]) -> dict[str, float]:
    """Compute `Metric.figures` from a metric's JSON."""
    found = {name: value for name, value in metric.items() if value is not None and name not in _NOT_FIGURES}
    for name, spread in metric.get("rewards", {}).items():
        found |= {f"rewards/{name}": spread["mean"], f"rewards/{name}/std": spread["std"]}
    return found


class Figures(Record):
    """The metrics of some consecutive steps of a run, as columns."""

    last_step: int
    stage_starts: dict[int, int] = Field(description="Each stage's first step among these.")
    columns: dict[str, tuple[list[int], list[float]]] = Field(description="By metric: its steps and its values.")


class Rollout(Record):
    """A completion from a run: a training rollout, a validation answer, or a sample to read."""

    kind: RolloutKind
    step: int
    group: int = Field(description="Shared by the completions of one prompt in one step.")
    prompt: str = Field(description="The last message.")
    completion: str
    reference: str | None = None
    tokens: int
    cut_off: bool
    reward: float | None = None
    rewards: dict[str, float | None] = {}
    advantage: float | None = None
    transcript: list[dict[str, str]] = Field(default=[], description="An episode, as messages.")
    stats: dict[str, float] = {}
    explanation: str | None = Field(default=None, description="The judge's explanation.")
    error: str | None = Field(default=None, description="Why the episode failed. It is then not trained on.")


class RolloutPage(Record):
    total: int
    rollouts: list[Rollout]


class RolloutQuery(Input):
    kind: RolloutKind | None = None
    step: RowId | None = None
    search: str = Field(default="", description="Text to find in the prompt or the completion.")
    order: Literal["newest", "best", "worst"] = "newest"
    offset: RowId = 0
    limit: int = Field(default=100, ge=1, le=1000)


class RewardInfo(Record):
    name: str
    description: str
    plugin: str | None = Field(default=None, description="Its file in the home's plugins folder; None if built in.")
    problem: str | None = Field(default=None, description="Why the file cannot be read. `name` is then the file's.")


class LogLine(Record):
    time: float
    text: str


def _without_queries(value: Any) -> Any:
    """Remove the query from every URL. It may hold a token, and a version's provenance is published with it."""
    if isinstance(value, dict):
        return {key: _without_queries(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_queries, value))
    is_url = isinstance(value, str) and value.startswith(("http://", "https://", "ws://", "wss://"))
    return value.partition("?")[0] if is_url else value


class Checkpoint(Record):
    """An evaluated step whose weights are kept. It can be asked as NAME@runR-stepS, or kept as a version."""

    step: int
    eval_loss: float | None = None
    score: float | None = Field(default=None, description="By the run's `metric`.")
    stage: int = 1
    sha256: str


class KeepRequest(Input):
    step: RowId


class PinnedTeacher(Record):
    """A teacher's base and system prompt as they were when its run was queued."""

    model: str
    quantization: Quantization
    revision: str | None = None
    context_length: int | None = None
    system_prompt: str


class Run(Record):
    run: int
    name: str = ""
    archetype: str
    status: RunStatus
    step: int = 0
    total_steps: int = 0
    loss: float | None = None
    eval_loss: float | None = Field(default=None, description="The newest; once the run has ended, `best_step`'s.")
    score: float | None = Field(default=None, description="The same for the held-out score, by `metric`.")
    metric: str | None = Field(
        default=None, description="exact, json_fields, reward, agreement, or loss, where lower is better."
    )
    baselines: dict[str, float] = Field(
        default={}, description="The base's and the live version's score on those rows."
    )
    best_step: int | None = Field(
        default=None, description="The step whose weights the version has, or was refit from."
    )
    checkpoints: list[Checkpoint] = []
    kept_versions: list[str] = Field(default=[], description="Versions that were made of its checkpoints.")
    sweep: int | None = None
    pause_at: int | None = Field(default=None, description="In a sweep: the step at which it is next compared.")
    awaits_sweep: bool = Field(default=False, description="It has reached that step, and waits for the other runs.")
    reward: float | None = None
    reward_averages: dict[str, float] = Field(default={}, description="Over the last tenth of the newest GRPO stage.")
    eta_seconds: float | None = None
    version: str | None = None
    held: str | None = Field(default=None, description="Why a first version did not go live.")
    error: str | None = None
    recipe: Recipe = Field(description="With the automatic choices filled in, once they have been made.")
    stages: list[RunStage] = []
    stage: int = Field(default=1, description="The current stage, from 1.")
    exploration: Exploration | None = Field(default=None, description="Once a GRPO stage has an explorer.")
    episodes: int = 0
    failed_episodes: int = 0
    budget: Budget | None = Field(default=None, description="The estimate made before the start.")
    spent: Spent | None = Field(default=None, description="Spending on other models, such as a judge.")
    fast_path: str | None = Field(default=None, description="Whether the fast path is in use, and if not, why.")
    dataset: str = Field(description="The data's id, which is a hash of its contents. Empty if Atropos gives it all.")
    dataset_name: str
    map: dict[str, str]
    validation_dataset: str | None = None
    base: str
    revision: str | None = None
    quantization: Quantization
    context_length: int | None = None
    system_prompt: str
    teachers: dict[str, PinnedTeacher] = Field(default={}, description="Those that it distils, by NAME@VERSION.")
    thinking: Thinking | None = None
    train_rows: int = 0
    validation_rows: int = 0
    skipped_rows: int = 0
    findings: list[Finding] = Field(default=[], description="From the checks before and during the run.")
    warnings: list[str] = []
    automatic: bool = Field(default=False, description="Started by automation, so its version waits for the gate.")
    checkpoint_root: str | None = Field(default=None, description="The setting, when the run was queued.")
    device: str | None = None
    libraries: dict[str, str] = {}
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None

    @field_validator("recipe", mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        """Drop recipe keys that only a newer engine knows."""
        known = Recipe.model_fields
        return {key: value[key] for key in value if key in known} if isinstance(value, dict) else value

    @property
    def unique_name(self) -> str:
        """Return a name for a folder outside the home, where other homes' runs may be too."""
        return f"run-{self.run}-{int(self.created_at * 1000)}"

    @property
    def title(self) -> str:
        return self.name or f"Run {self.run}"

    @property
    def state(self) -> str:
        """Return its status in words."""
        return "waiting for its sweep" if self.awaits_sweep and self.resumable else self.status

    @property
    def scored_steps(self) -> int:
        """Return its steps, less those of a refit."""
        return self.total_steps - sum(stage.steps for stage in self.stages if stage.refit)

    def shown(self, score: float | None) -> str | None:
        """Format a score by the run's metric."""
        if score is None:
            return None
        unit = f"{self.metric} " if self.metric in (LOSS, REWARD, AGREEMENT) else ""
        return unit + format_score(self.metric or REWARD, score)

    @property
    def result(self) -> str | None:
        """Say what it scored, against the base and the live version."""
        if self.score is None:
            return None
        against = ", ".join(f"{name} {self.shown(score)}" for name, score in self.baselines.items())
        rows = plural(self.validation_rows, "held-out row")
        return f"It scored {self.shown(self.score)} on {rows}{f' ({against})' if against else ''}."

    @property
    def provenance(self) -> Provenance:
        return Provenance(
            parent=self.recipe.start_from or BASE,
            dataset=self.dataset,
            dataset_name=self.dataset_name,
            rows=self.train_rows,
            steps=self.scored_steps,
            best_step=self.best_step,
            distilled_from=list(self.teachers),
            recipe=_without_queries(self.recipe.model_dump(exclude_defaults=True)) | {"method": self.recipe.method},
        )

    @property
    def which_step(self) -> str:
        """Return a phrase that names the version's step, to follow its name. Empty for the last step."""
        is_early = self.best_step not in (None, self.scored_steps)
        return f" from its best step ({self.best_step} of {self.scored_steps})" if is_early else ""

    @property
    def made(self) -> str:
        return f"{self.archetype}@{self.version}{self.which_step}"

    @property
    def regression(self) -> str | None:
        """Return the finding that training made the model worse on its held-out rows, if it did."""
        return next((finding.message for finding in self.findings if finding.code == REGRESSED), None)

    @property
    def active(self) -> bool:
        return self.status in ACTIVE_STATUSES

    @property
    def resumable(self) -> bool:
        """Tell whether it can be resumed. A failed run can, once the cause is fixed."""
        return self.status in RESUMABLE_STATUSES or self.status == "failed"


class RunDetail(Run):
    metrics: list[Metric]
    log: list[LogLine]
