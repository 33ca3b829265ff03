"""Environments as they are listed, and episodes that a user plays interactively."""

from typing import Any, Literal

from pydantic import Field

from ..common.records import Input, Record

CHARACTER_OPTIONS = {"deduction": ("investigator", "judge")}
"""For each environment, the options that name an archetype to play a character."""


class EnvironmentOption(Record):
    name: str
    default: Any = None
    description: str = ""
    required: bool = False
    choices: list[str] = Field(default=[], description="The allowed values, if there are few.")


class EnvironmentInfo(Record):
    name: str
    description: str
    options: list[EnvironmentOption] = []
    plugin: str | None = Field(default=None, description="Its file in the plugins folder.")
    problem: str | None = Field(default=None, description="Why that file cannot be used.")


class NewEpisode(Input):
    environment: str
    options: dict[str, Any] = {}
    task: str | None = Field(default=None, description="Default: one that the seed picks from the environment.")
    seed: int = Field(default=0, ge=0, lt=2**63)


class EpisodeAction(Input):
    text: str = Field(max_length=100_000)


class EpisodeTurn(Record):
    role: Literal["system", "user", "assistant"] = Field(description="The rules, the environment, or the player.")
    content: str
    rewards: dict[str, float] = Field(default={}, description="The rewards that came with this observation.")


class PlayedEpisode(Record):
    id: str
    environment: str
    task: str
    turns: list[EpisodeTurn] = []
    done: bool = False
    reward: float = Field(default=0, description="The sum of `rewards`.")
    rewards: dict[str, float] = {}
    stats: dict[str, float] = {}
