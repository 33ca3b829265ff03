"""Stored trajectories, scored by a judge."""

from pydantic import Field

from ..common.records import Input, Record
from ..common.windows import WindowId
from .names import Name

JUDGE = "judge"
"""As a reward, and as a suite's metric. It needs whole groups and a model."""
VERDICTS_LISTED = 500


class JudgeChoice(Input):
    judge_model: str = Field(description="The archetype that judges, here or on another backend.")


class JudgeAdvice(Record):
    warning: str | None = Field(description="Set for a model that is known to be too small to judge.")


class VerdictsQuery(Input):
    archetype: Name
    window: WindowId | None = Field(default=None, description="Left out: every window.")


class JudgeRequest(JudgeChoice, VerdictsQuery):
    again: bool = Field(default=False, description="Also those that have been judged before.")


class JudgedTrajectory(Record):
    trajectory_id: str
    group: str = Field(description="Its scenario; without one, its window.")
    opening: str = Field(description="How its first prompt begins.")
    score: float | None = Field(description="None is unscored, and the explanation says why.")
    explanation: str


class JudgingPlan(Record):
    trajectories: int = Field(description="Those that wait for a score.")
    groups: int
    alone: int = Field(description="Of the trajectories, those with no other in their group. They cannot be scored.")
    calls: int = Field(description="Without retries, and before the cache is looked at.")
    warnings: list[str]


class Judging(JudgingPlan):
    scored: int = 0
    unscored: int = 0
    stopped: bool = Field(default=False, description="It ended early. The scores so far are kept.")
    verdicts: list[JudgedTrajectory] = Field(default=[], description=f"Up to {VERDICTS_LISTED}, the unscored first.")
