"""Requests to score stored trajectories with a judge model, and their results."""

from pydantic import Field

from ..common.records import Input, Record
from ..common.windows import WindowId
from .names import Name

JUDGE = "judge"
"""The name of the judge, as a reward and as a suite's metric. It needs whole groups and a model."""
VERDICTS_LISTED = 500


class JudgeChoice(Input):
    judge_model: str = Field(description="The archetype that judges, here or on another backend.")


class JudgeAdvice(Record):
    warning: str | None = Field(description="Set for a model that is known to be too small to judge.")


class VerdictsQuery(Input):
    archetype: Name
    window: WindowId | None = Field(default=None, description="Default: every window.")


class JudgeRequest(JudgeChoice, VerdictsQuery):
    again: bool = Field(default=False, description="Also score trajectories that were judged before.")


class JudgedTrajectory(Record):
    trajectory_id: str
    group: str = Field(description="Its scenario; without one, its window.")
    opening: str = Field(description="The start of its first prompt.")
    score: float | None = Field(description="None is unscored, and the explanation says why.")
    explanation: str


class JudgingPlan(Record):
    trajectories: int = Field(description="The number of trajectories to score.")
    groups: int
    alone: int = Field(description="Trajectories that cannot be scored, as their group has no other.")
    calls: int = Field(description="Calls to the judge, not counting retries or cache hits.")
    warnings: list[str]


class Judging(JudgingPlan):
    scored: int = 0
    unscored: int = 0
    stopped: bool = Field(default=False, description="It ended early. The scores so far are kept.")
    verdicts: list[JudgedTrajectory] = Field(default=[], description=f"Up to {VERDICTS_LISTED}, the unscored first.")
