"""Recipes and runs."""

from typing import Annotated, Literal

from pydantic import Field

from .base import Input, Record
from .data import ColumnMap, DataReport
from .models import Fit, Quantization
from .names import Name

RunStatus = Literal[
    "queued", "preparing", "scoring", "training", "saving", "paused", "interrupted", "completed", "failed", "cancelled"
]
ACTIVE_STATUSES: tuple[RunStatus, ...] = ("queued", "preparing", "scoring", "training", "saving")
RESUMABLE_STATUSES: tuple[RunStatus, ...] = ("paused", "interrupted")

Count = Annotated[int, Field(ge=1)]


class Recipe(Input):
    """How to train. Keys keep TRL's and PEFT's names; None leaves the choice to Greenroom, which logs its reason."""

    method: Literal["sft"] = "sft"
    max_steps: Count | None = Field(default=None, description="Optimizer steps; overrides the epochs.")
    num_train_epochs: float = Field(default=3, gt=0, description="Passes over the data.")
    learning_rate: float | None = Field(
        default=None, gt=0, description="Automatic: 5e-4 under a billion parameters, else 2e-4."
    )
    lr_scheduler_type: Literal["linear", "cosine", "cosine_with_restarts", "constant_with_warmup"] = Field(
        default="linear", description="How the learning rate falls."
    )
    warmup_steps: int = Field(default=0, ge=0, description="Steps over which the learning rate rises.")
    weight_decay: float = Field(default=0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(default=1, ge=0, description="Gradients are clipped to this norm; 0 is off.")
    per_device_train_batch_size: Count = Field(default=8, description="Rows in a micro-batch.")
    gradient_accumulation_steps: Count = Field(default=1, description="Micro-batches in a step.")
    gradient_checkpointing: bool | None = Field(
        default=None, description="Slower, in less memory. Automatic: only if memory needs it."
    )
    max_length: int = Field(default=1024, ge=2, description="Longer rows are cut to this many tokens.")
    validation_split: float | None = Field(
        default=None, ge=0, lt=1, description="The share of rows held out. Automatic: a tenth, at most 200 rows."
    )
    drop_duplicates: bool = Field(default=False, description="Keep one of each set of identical rows.")
    template: Literal["model", "plain"] = Field(
        default="model", description="The model's chat template, or plain Input: and Output: lines."
    )
    eval_steps: Count | None = Field(default=None, description="Steps between evaluations. Automatic: four a run.")
    save_steps: Count = Field(default=50, description="Steps between checkpoints.")
    save_total_limit: Count = Field(default=2, description="Checkpoints kept.")
    seed: int = Field(default=42, ge=0, lt=2**32, description="Seeds the split, the order and the adapter.")
    lora_r: int = Field(default=16, ge=1, le=1024, description="The adapter's rank.")
    lora_alpha: float = Field(default=32, gt=0, description="The adapter's output is scaled by alpha / rank.")
    lora_dropout: float = Field(default=0, ge=0, lt=1, description="Dropout on the adapter's input.")
    lora_target_modules: str | Annotated[list[str], Field(min_length=1)] = Field(
        default="all-linear", description="Layer names such as q_proj, or all-linear."
    )


class TrainRequest(Input):
    archetype: Name
    dataset: str
    map: ColumnMap = {}
    validation_dataset: str | None = Field(default=None, description="In place of a split; read under the same map.")
    recipe: Recipe = Field(default_factory=lambda: Recipe())


class Finding(Record):
    """Something that the check before a run noticed."""

    code: str
    severity: Literal["info", "warning", "error"] = Field(description="An error stops the run from starting.")
    message: str
    fix: str
    rows: list[int] = Field(default=[], description="The first rows concerned, by record number.")

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


class TrainingPlan(Record):
    """What a run would do, worked out before it starts."""

    data: DataReport
    train_rows: int
    validation_rows: int
    total_steps: int
    fit: Fit
    seconds: float | None = Field(description="The estimated time; None where there is nothing to go by.")
    time_basis: str
    findings: list[Finding]
    notes: list[str] = Field(description="Automatic choices with their reasons.")
    warnings: list[str] = Field(description="The findings that are more than information, each with its fix.")


class Metric(Record):
    step: int
    time: float
    loss: float
    reward: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None


class LogLine(Record):
    time: float
    text: str


class Run(Record):
    run: int
    archetype: str
    status: RunStatus
    step: int = 0
    total_steps: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    eta_seconds: float | None = None
    version: str | None = None
    error: str | None = None
    recipe: Recipe
    dataset: str
    dataset_name: str
    map: dict[str, str]
    validation_dataset: str | None = None
    base: str
    revision: str | None = None
    quantization: Quantization
    context_length: int | None = None
    system_prompt: str
    train_rows: int = 0
    validation_rows: int = 0
    skipped_rows: int = 0
    findings: list[Finding] = []
    warnings: list[str] = []
    device: str | None = None
    libraries: dict[str, str] = {}
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def active(self) -> bool:
        return self.status in ACTIVE_STATUSES


class RunDetail(Run):
    metrics: list[Metric]
    log: list[LogLine]
