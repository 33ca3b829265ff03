"""A GRPO stage's explorer: the recipe's keys for it, and what it reports."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..common.errors import InvalidInputError
from ..common.records import Input, Record, lowered
from .atropos import AtroposQueue
from .backends import ServerUrl

RoleStatus = Literal["running", "require_sync", "waiting_sync", "stopped"]
VLLM_KEYS = ("vllm_server_base_url", "vllm_group_port")
"""Read under the sync method nccl."""
_ALIASES = {"offline": "checkpoint", "online": "nccl"}


class Shaping(Input):
    """The reward, then `op_type`, then weight × statistic."""

    stats_key: str = Field(min_length=1)
    op_type: Literal["add", "sub", "mul", "div"] = "add"
    weight: float = 1

    _any_case = field_validator("op_type", mode="before")(lowered)


class ExplorationKeys(Input):
    environment: str | None = Field(default=None, description="Play this turn by turn, in place of single answers.")
    environment_options: dict[str, Any] = Field(default={}, description="The environment's own keys.")
    num_tasks: int = Field(default=256, ge=2, le=10**6, description="Tasks that it makes, if no data is given.")
    max_turns: int = Field(default=16, ge=1, le=1000, description="An episode that has not ended by then has failed.")
    concurrent_episodes: int = Field(default=32, ge=1, le=1024, description="The most that are played at once.")
    max_failed_share: float = Field(
        default=0.5, ge=0, lt=1, description="The run fails once more than this share of recent episodes has."
    )
    judge_model: str | None = Field(default=None, description="For the reward judge: the archetype that judges.")
    reward_shaping: list[Shaping] = Field(default=[], description="Changes to the reward by statistics, in order.")
    task_selector: Literal["shuffle", "signal"] = Field(
        default="shuffle", description="signal rests a task whose group all scored the same."
    )
    storage_type: Literal["queue", "sql", "file"] = Field(
        default="queue", description="Where experience waits for the trainer. sql and file outlast a pause."
    )
    sync_method: Literal["memory", "checkpoint", "nccl"] = Field(
        default="memory", description="How new weights reach the explorer. With nccl, a vLLM server plays."
    )
    vllm_server_base_url: ServerUrl | None = Field(default=None, description="The server whose weights nccl replaces.")
    vllm_group_port: int = Field(default=51216, ge=1, le=65535, description="Here, for that server to connect to.")
    sync_style: Literal["fixed", "dynamic_by_explorer", "dynamic_by_trainer"] = Field(
        default="fixed", description="On a schedule, when the explorer asks, or when the trainer publishes."
    )
    sync_interval: int = Field(default=1, ge=1, le=10**6, description="Steps between new weights.")
    sync_offset: int = Field(
        default=0, ge=0, le=10**6, description="Steps that the explorer may run ahead; 1 overlaps."
    )
    max_staleness: int | None = Field(
        default=None, ge=0, description="The most steps that experience may be behind. Automatic: the schedule's."
    )

    @field_validator("task_selector", "storage_type", "sync_method", "sync_style", mode="before")
    @classmethod
    def _by_any_name(cls, value: Any) -> Any:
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
"""Not read where Atropos's environments do the playing."""


class Exploration(Record):
    explorer: RoleStatus = "stopped"
    trainer: RoleStatus = "stopped"
    buffer_depth: int = Field(default=0, description="Steps' worth of experience that waits for the trainer.")
    policy_lag: int = Field(default=0, description="Steps from the weights that played the newest batch to its use.")
    atropos: AtroposQueue | None = Field(default=None, description="Where Atropos has the explorer's place.")
