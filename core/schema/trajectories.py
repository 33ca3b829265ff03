"""Trajectories: what an agent did, step by step. Times are Unix milliseconds."""

import json
import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ..common.encoding import Encoding
from ..common.endings import cut_off
from ..common.records import Input, Record, form_field
from ..common.text import keyed
from ..common.windows import WindowId
from .data import Dataset, SkippedRow, UploadedFile
from .names import Name

MOST_LEVELS = 64


def _storable(value: Any) -> Any:
    """Refuse a value that could not be stored as JSON and read back."""
    level = [value]
    for _ in range(MOST_LEVELS):
        nested = (item for item in level if isinstance(item, dict | list))
        if not (level := [part for item in nested for part in (item.values() if isinstance(item, dict) else item)]):
            break
    else:
        raise ValueError(f"it nests more than {MOST_LEVELS} levels deep")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise ValueError("it must be JSON, with finite numbers and valid text") from None
    return value


JsonValue = Annotated[Any, AfterValidator(_storable)]
Json = Annotated[dict[str, Any], AfterValidator(_storable)]
Key = Annotated[str, Field(min_length=1, max_length=500, pattern=r"^[^\x00-\x1f]*$")]
Moment = Annotated[int, Field(ge=0, lt=253_402_214_400_000)]
Reward = Annotated[float, Field(ge=-1e15, le=1e15)]
Source = Literal["recorded", "imported", "api", "chat", "trace", "environment"]
State = Literal["open", "unscored", "scored", "judged"]


class ProviderAccess(Input):
    """Something that the agent looked up before it acted."""

    provider_name: str
    data: JsonValue = None
    purpose: str = ""


class ModelCall(Input):
    model: str = ""
    model_version: str | None = None
    system_prompt: str = ""
    user_prompt: str
    response: str
    reasoning: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    latency_ms: float | None = None
    finish_reason: str | None = Field(
        default=None, description="A reply that was cut off is kept out of training data."
    )
    purpose: Literal["action", "reasoning", "evaluation", "response"] = "action"
    action_type: str | None = None


class StepAction(Input):
    action_type: str
    parameters: Json = {}
    success: bool = True
    result: JsonValue = None
    error: str | None = None
    correctness: JsonValue = None


class TrajectoryStep(Input):
    step_number: int = Field(ge=0, lt=2**31, description="Unique in the trajectory, so a retry is stored once.")
    timestamp: Moment | None = Field(default=None, description="Default: now.")
    environment_state: Json = {}
    provider_accesses: list[ProviderAccess] = []
    llm_calls: list[ModelCall] = []
    action: StepAction | None = None
    reward: Reward | None = Field(default=None, description="None is unscored, which is not 0.")


class TrajectoryStart(Input):
    trajectory_id: Key = Field(default_factory=lambda: uuid.uuid4().hex, description="Give one to retry safely.")
    archetype: Name | None = None
    agent_id: Key | None = None
    scenario_id: Key | None = Field(default=None, description="Trajectories of one scenario are compared.")
    episode_id: Key | None = None
    window_id: WindowId | None = Field(default=None, description="Default: the hour of its start.")
    start_time: Moment | None = Field(default=None, description="Default: now.")
    metadata: Json = {}


class TrajectoryEnd(Input):
    end_time: Moment | None = Field(default=None, description="Default: now.")
    total_reward: Reward | None = Field(default=None, description="Default: the sum of the steps' rewards.")
    final_status: Key = "completed"
    final_pnl: float | None = None
    metrics: Json = {}
    reward_components: Json = {}
    is_training_data: bool = Field(default=True, description="False keeps it out of datasets.")


class NewTrajectory(TrajectoryStart, TrajectoryEnd):
    """A whole finished trajectory. It has steps, or a conversation, or both."""

    steps: list[TrajectoryStep] = []
    messages: list[Json] = Field(default=[], description="As in a chat dataset. Default: made from the steps' calls.")
    tools: list[Json] = []
    source: Source = "recorded"
    ai_judge_reward: Reward | None = None
    ai_judge_reasoning: str | None = None
    used_in_training: bool = False


class TrajectorySummary(Record):
    trajectory_id: str
    archetype: str | None = None
    agent_id: str | None = None
    scenario_id: str | None = None
    episode_id: str | None = None
    window_id: str
    source: str
    start_time: int
    end_time: int | None = Field(default=None, description="None while it is being recorded.")
    final_status: str | None = None
    total_reward: float | None = None
    late_reward: bool = Field(default=False, description="The total was set later by id, so outcomes leave it alone.")
    final_pnl: float | None = None
    ai_judge_reward: float | None = None
    is_training_data: bool = True
    used_in_training: bool = False
    step_count: int = 0
    opening: str = Field(default="", description="The start of the prompt of its first trainable reply.")

    @property
    def group(self) -> str:
        """Return its scenario; without one, its window."""
        return self.scenario_id or self.window_id


class Trajectory(TrajectorySummary):
    steps: list[TrajectoryStep] = []
    messages: list[dict[str, Any]] = Field(default=[], description="As recorded, or made from the steps' calls.")
    tools: list[dict[str, Any]] = []
    metadata: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    reward_components: dict[str, Any] = {}
    ai_judge_reasoning: str | None = None


class TrajectoryFilter(Input):
    """Selects the trajectories that meet every condition that is given."""

    trajectory_ids: list[str] | None = None
    archetype: Name | None = None
    agent_id: str | None = None
    scenario_id: str | None = None
    episode_id: str | None = None
    window_id: WindowId | None = None
    source: Source | None = None
    state: State | None = Field(default=None, description="Scored: it has a reward of its own or the judge's.")
    used_in_training: bool | None = None
    text: str = Field(default="", max_length=1000, description="Text in its ids or its first prompt, in any case.")


class TrajectoryQuery(TrajectoryFilter):
    sort: Literal[
        "start_time", "archetype", "group", "source", "step_count", "total_reward", "ai_judge_reward", "opening"
    ] = "start_time"
    descending: bool = True
    offset: int = Field(default=0, ge=0, lt=2**63)
    limit: int = Field(default=100, ge=0, le=1000)


class TrajectoryRemoval(TrajectoryFilter):
    everything: bool = Field(default=False, description="Must be true to remove with no condition.")


class TrajectoryExportRequest(TrajectoryFilter):
    format: Literal["art", "groups", "full"] = "art"


class TrajectoryDatasetRequest(TrajectoryFilter):
    kind: Literal["scored", "chat", "preference"] = "scored"
    name: Key | None = None
    use_judge: bool = Field(default=True, description="Use the judge's scores in groups that it has scored.")
    min_reward: float = form_field(0.7, "Minimum score", "For chat: only replies with at least this score are used.")
    min_gap: float = form_field(0.4, "Minimum score gap", "For preference: how far apart a pair's scores are.", gt=0)


class TrajectoryDataset(Record):
    dataset: Dataset
    rows: int
    warnings: list[str] = Field(description="What was left out, counted by cause.")
    archetype: str | None = Field(default=None, description="Their archetype, if they all have the same one.")
    start_from: str | None = Field(default=None, description="Its version that last had feedback in chat.")


class TrajectoryImportRequest(Input):
    file: UploadedFile
    encoding: Encoding | None = Field(default=None, description="The file's encoding. Default: detected.")
    archetype: Name | None = Field(default=None, description="Overrides the archetype that each one names.")


class TrajectoryImport(Record):
    imported: int = 0
    duplicates: int = Field(default=0, description="The number that were already stored.")
    skipped: list[SkippedRow] = Field(default=[], description="The first 1,000.")
    skipped_rows: int = 0
    warnings: list[str] = []


class LateReward(Input):
    reward: Reward


class TrajectoryPage(Record):
    total: int = Field(description="The number that match the filter, on all pages.")
    trajectories: list[TrajectorySummary]


class WindowSummary(Record):
    window_id: str
    start_time: int
    end_time: int
    complete: bool = Field(description="Whether its hour is over.")
    trajectories: int
    scored: int
    mean_reward: float | None


def count_trajectories(count: int) -> str:
    return f"{count:,} {'trajectory' if count == 1 else 'trajectories'}"


def is_cut_off(trajectory: Trajectory | NewTrajectory) -> bool:
    """Tell whether one of its trainable replies was cut off. Training on that would teach the model to stop there."""
    records = [trajectory.metadata, *(message for message in trajectory.messages if message.get("weight") != 0)]
    records += [{"finish_reason": call.finish_reason} for step in trajectory.steps for call in step.llm_calls]
    return any(cut_off(keyed(record)) for record in records)


def dialogue(calls: Iterable[ModelCall]) -> list[dict[str, Any]]:
    """Join model calls into one conversation."""
    messages: list[dict[str, Any]] = []
    system = ""
    for call in calls:
        prompt = call.user_prompt
        if call.system_prompt and not messages:
            messages.append({"role": "system", "content": call.system_prompt})
        elif call.system_prompt and call.system_prompt != system:
            # Few templates take a system message midway.
            prompt = f"{call.system_prompt}\n\n{prompt}"
        system = call.system_prompt or system
        thought = {"reasoning_content": call.reasoning} if call.reasoning else {}
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": call.response, **thought}]
    return messages
