"""GRPO's rollouts: the recipe's keys for the explorer, and the status that it reports."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.errors import InvalidInputError
from ..common.records import Input, Record, lowered
from .atropos import AtroposQueue
from .backends import ServerUrl

RoleStatus = Literal["running", "require_sync", "waiting_sync", "stopped"]
VLLM_KEYS = ("vllm_server_base_url", "vllm_group_port")
"""The keys that only the sync method nccl reads."""
SYNC_KEYS = ("storage_type", "sync_style", "sync_interval", "sync_offset", "max_staleness")
"""The keys that schedule rollouts, which distillation reads too."""
_ALIASES = {"offline": "checkpoint", "online": "nccl"}


class Shaping(Input):
    """One reward-shaping step: reward = reward <op_type> weight × statistic."""

    stats_key: str = Field(min_length=1)
    op_type: Literal["add", "sub", "mul", "div"] = "add"
    weight: float = 1

    _any_case = field_validator("op_type", mode="before")(lowered)


class ExplorationKeys(Input):
    environment: str | None = Field(default=None, description="A multi-turn environment to train in.")
    environment_options: dict[str, Any] = Field(default={}, description="The environment's options.")
    num_tasks: int = Field(default=256, ge=2, le=10**6, description="Tasks to generate, if no data is given.")
    max_turns: int = Field(default=16, ge=1, le=1000, description="An episode that takes more turns fails.")
    concurrent_episodes: int = Field(default=32, ge=1, le=1024, description="The most episodes that run at once.")
    max_failed_share: float = Field(
        default=0.5, ge=0, lt=1, description="The share of recent episodes that may fail before the run does."
    )
    judge_model: str | None = Field(default=None, description="The archetype that gives the judge reward.")
    reward_shaping: list[Shaping] = Field(default=[], description="Adjusts the reward by episode statistics, in order.")
    task_selector: Literal["shuffle", "signal"] = Field(
        default="shuffle", description="signal skips, for a while, tasks whose completions all scored the same."
    )
    storage_type: Literal["queue", "sql", "file"] = Field(
        default="queue", description="Where rollouts wait for the trainer. sql and file survive a pause."
    )
    sync_method: Literal["memory", "checkpoint", "nccl"] = Field(
        default="memory", description="How new weights reach the explorer. With nccl, a vLLM server generates."
    )
    vllm_server_base_url: ServerUrl | None = Field(default=None, description="The vLLM server that nccl updates.")
    vllm_group_port: int = Field(default=51216, ge=1, le=65535, description="The local port for nccl.")
    sync_style: Literal["fixed", "dynamic_by_explorer", "dynamic_by_trainer"] = Field(
        default="fixed", description="When weights sync: on a schedule, at the explorer's request, or the trainer's."
    )
    sync_interval: int = Field(default=1, ge=1, le=10**6, description="Steps between weight syncs.")
    sync_offset: int = Field(default=0, ge=0, le=10**6, description="Steps that rollouts may run ahead of training.")
    max_staleness: int | None = Field(
        default=None, ge=0, description="The most steps that rollouts may lag. Automatic: from the sync schedule."
    )

    @field_validator("task_selector", "storage_type", "sync_method", "sync_style", mode="before")
    @classmethod
    def _resolve_alias(cls, value: Any) -> Any:
        return _ALIASES.get(name, name) if isinstance(name := lowered(value), str) else value

    @property
    def scheduled_lag(self) -> int:
        return self.sync_interval - 1 + self.sync_offset

    @model_validator(mode="after")
    def _within_the_bound(self) -> Self:
        if self.sync_style == "fixed" and self.max_staleness is not None and self.scheduled_lag > self.max_staleness:
            raise InvalidInputError(
                f"sync_interval and sync_offset let experience be {self.scheduled_lag} steps behind, and "
                f"max_staleness is {self.max_staleness}. Lower those, or raise this."
            )
        return self


_READ_FOR_ATROPOS = ("environment", "environment_options", "sync_interval", "max_failed_share")
PLAYING_KEYS = (*(key for key in ExplorationKeys.model_fields if key not in _READ_FOR_ATROPOS), "max_completion_length")
"""The keys that are ignored when Atropos collects the rollouts."""


class Exploration(Record):
    explorer: RoleStatus = "stopped"
    trainer: RoleStatus = "stopped"
    buffer_depth: int = Field(default=0, description="Batches of rollouts that are waiting for the trainer.")
    policy_lag: int = Field(default=0, description="How many steps old the weights of the newest batch were.")
    atropos: AtroposQueue | None = Field(default=None, description="Set when Atropos replaces the explorer.")
