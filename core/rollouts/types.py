"""Prompts, the experience that an explorer hands to a trainer, advantages and reward shaping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from pydantic import Field

from ..common.records import Record
from ..data.dialects.messages import Messages
from ..schema.exploration import Shaping
from ..schema.training import Rollout

LARGEST_RATIO = 1.2
"""The most that a token of a stored group weighs, however much likelier it has become since the start."""


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: list[int]
    messages: Messages
    reference: str | None
    columns: dict[str, Any]
    """The rest of its row, for reward plug-ins and environments."""


class RolloutTokens(Record):
    """One sequence of tokens, exactly as the policy read and wrote it."""

    prompt: list[int]
    ids: list[int] = Field(default_factory=list)
    own: list[bool] = Field(default_factory=list)
    """For each of `ids`, whether the policy wrote it: the loss mask."""
    logprobs: list[float] = Field(default_factory=list)
    """For each of `ids`, under the weights that played and at their temperature. Empty if not known."""


class Experience(Record):
    rollout: Rollout
    tracks: list[RolloutTokens] = Field(default_factory=list)


class ExperienceBatch(Record):
    """One step's groups."""

    step: int
    version: int
    """The steps that the weights which played had taken."""
    groups: list[list[Experience]]

    @property
    def rewards(self) -> list[list[float | None]]:
        return [[one.rollout.reward for one in group] for group in self.groups]


def why_unscored(rollout: Rollout) -> str | None:
    """Return the reason if the episode failed, or its judge did."""
    return rollout.error or (rollout.explanation if rollout.reward is None else None)


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Normalize a group's rewards as TRL does. An episode with no score is left out, and gets None."""
    known = [reward for reward in rewards if reward is not None]
    mean, spread = fmean(known or [0]), stdev(known) if len(known) > 1 else 0
    return [None if reward is None else (reward - mean) / (spread + 1e-4) for reward in rewards]


def shaped(reward: float, stats: Mapping[str, float | None], shaping: Sequence[Shaping]) -> float:
    """Apply reward shaping. A step whose statistic is missing, or that would divide by zero, is skipped."""
    for step in shaping:
        if (statistic := stats.get(step.stats_key)) is None:
            continue
        amount = step.weight * statistic
        if step.op_type in ("add", "sub"):
            reward += amount if step.op_type == "add" else -amount
        elif step.op_type == "mul":
            reward *= amount
        elif amount:
            reward /= amount
    return reward
