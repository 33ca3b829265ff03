"""Trace sets: a file of tasks, each attempted several times by several archetypes, with tools, and scored."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from ..common.errors import InvalidInputError
from ..common.records import Input, Record, RowId
from .chat import Sampling
from .data import ColumnMap, Dataset, SkippedRow
from .judging import JUDGE
from .names import Name
from .recipe import Count, Recipe, RewardPattern, RewardSchema
from .training import Run

MOST_TURNS = 8
Marker = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class NewTraces(Sampling):
    dataset: str
    map: ColumnMap = {}
    targets: list[str] = Field(min_length=1, max_length=64)
    limit: Count | None = Field(default=None, description="Use only this many tasks, from the start.")
    samples: int = Field(default=4, ge=1, le=64, description="Attempts at each task by each target.")
    max_turns: int = Field(default=MOST_TURNS, ge=1, le=MOST_TURNS, description="The most replies in a trace.")
    markers: list[Marker] = Field(
        default=["Final answer", "The answer is"],
        description="A reply with one of these, in any case, is final. With none, any reply that calls no tool is.",
    )
    tools: list[str] = Field(default=[], description="Plug-ins named tool_…")
    rewards: list[str] = Field(default=[], description="Built-in rewards, plug-ins and judge, by name.")
    reward_weights: list[float] | None = Field(default=None, description="One for each reward. Default: all 1.")
    reward_pattern: RewardPattern = None
    reward_schema: RewardSchema = None
    reward_length: Count | None = Field(default=None, description="For length: the target, in tokens.")
    judge_model: str | None = Field(default=None, description="The archetype that gives the judge reward.")
    rubric_of: Name | None = Field(default=None, description="The rubric to judge by. Default: the first target's.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.judge_model and JUDGE not in self.rewards:
            self.rewards = [*self.rewards, JUDGE]
        if JUDGE in self.rewards and not self.judge_model:
            raise InvalidInputError("The reward judge needs a model to ask. Name an archetype in judge_model.")
        if self.judge_model and self.samples * len(self.targets) < 2:
            raise InvalidInputError("A judge compares the tries of a task, so it needs two. Raise samples.")
        if len(set(self.rewards)) < len(self.rewards):
            raise InvalidInputError("rewards names one twice. Name it once, and give it a weight in reward_weights.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise InvalidInputError(f"Give one weight for each reward: {', '.join(self.rewards) or 'there is none'}.")
        return self

    @property
    def tries(self) -> int:
        """Return the number of attempts at each task, over all targets."""
        return self.samples * len(self.targets)


class ToolInfo(Record):
    name: str
    description: str
    plugin: str = Field(description="Its file in the home's plugins folder.")
    problem: str | None = Field(default=None, description="Why the file cannot be read. `name` is then the file's.")


class Standing(Record):
    """One target's totals in a trace set."""

    target: str
    played: int = Field(description="Traces that did not fail.")
    completed: int = Field(description="Traces that reached a final answer.")
    cut_off: int = Field(default=0, description="Traces with a reply that was cut off at the length limit.")
    scored: int
    failed: int
    reward: float | None = Field(description="The mean reward of the scored traces.")


class TraceSet(Record):
    id: int
    request: NewTraces = Field(description="The request, with versions pinned and defaults filled in.")
    dataset_name: str
    tasks: int
    skipped: list[SkippedRow] = Field(default=[], description="The first 100 rows that hold no task.")
    skipped_rows: int = 0
    warnings: list[str] = []
    created_at: float
    status: Literal["running", "stopped", "completed"] = Field(
        default="stopped", description="Completed: every trace has been played or has failed, and scoring was tried."
    )
    total: int = Field(description="The number of traces when it is complete.")
    played: int = 0
    scored: int = 0
    failed: int = 0
    cut_off: int = Field(default=0, description="Played, but never trained on: a reply reached the length limit.")
    standings: list[Standing] = []
    problems: list[str] = Field(default=[], description="What went wrong when it was last run.")


class Trace(Record):
    """One attempt at one task."""

    index: int = Field(description="Its position: by task, then by target, then by sample.")
    row: int = Field(description="The record's number in the file, from 1.")
    target: str
    sample: int = Field(description="The attempt's number, from 1.")
    prompt: list[dict[str, Any]] = Field(description="The task, as messages.")
    source: dict[str, Any] = Field(default={}, description="The row's other columns.")
    messages: list[dict[str, Any]] = Field(default=[], description="What followed: replies, tools' results, nudges.")
    tools: list[dict[str, Any]] = Field(default=[], description="The tools that were offered.")
    turns: int = 0
    completed: bool = Field(default=False, description="It reached a final answer.")
    answer: str = Field(default="", description="What follows the marker; without one, the whole last reply.")
    tokens: int = Field(default=0, description="The length of the last reply.")
    finish_reason: Literal["stop", "length"] = Field(default="stop", description="length if any reply was cut off.")
    backend: str | None = None
    fallback: str | None = None
    error: str | None = Field(default=None, description="Why it failed. A failed trace is never scored.")
    reward: float | None = None
    rewards: dict[str, float | None] = Field(default={}, description="Each reward, before its weight.")
    explanation: str | None = Field(default=None, description="The judge's explanation, or why it is unscored.")
    trajectory: str | None = Field(default=None, description="The id that it is stored under.")

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length" and self.error is None


class TracesQuery(Input):
    offset: RowId = 0
    limit: int = Field(default=200, ge=1, le=1000)


class TraceExportRequest(Input):
    format: Literal["csv", "jsonl"] = "csv"


class TraceTrainRequest(Input):
    archetype: Name
    recipe: Recipe = Field(default_factory=lambda: Recipe(method="dpo"))


class TraceTraining(Record):
    run: Run
    dataset: Dataset = Field(description="The pairs.")
    pairs: int
    remarks: list[str]
