"""What every environment is to the explorer."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...data.dialects.messages import Messages
from ..aux_models import AuxModelClient, CallEstimate

TaskRow = Mapping[str, Any]
"""A row of a task file: its prompt under `task`, a `seed`, and any other columns."""


@dataclass(frozen=True)
class Observation:
    text: str
    """What the policy sees next, as a user's message. When `done`, a closing word that it does not answer."""
    system: str | None = None
    """On the first one only: the rules. They follow the archetype's own system prompt."""
    done: bool = False
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Added up by name over the episode. Their sum is its reward."""
    stats: Mapping[str, float] = field(default_factory=dict)
    """For reward shaping and for reading. The last value of each stands."""


class Episode(Protocol):
    """Used by one thread. Any exception but `CapReachedError` and `CancelledError` fails the episode, unscored."""

    def reset(self) -> Observation: ...

    def step(self, action: str) -> Observation: ...

    def close(self) -> None: ...


class Environment(Protocol):
    """Made without any call to a model or a server. Its methods may be called from many threads at once."""

    name: str
    most_at_once: int | None

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        """Each with a `task` text of its own, since rows are split into training and validation by that."""

    def check(self, task: TaskRow) -> None:
        """Raises `InvalidInputError` for a task that it cannot play."""

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode:
        """Every episode of one task starts alike."""

    def turns(self, task: TaskRow) -> int | None:
        """The most, if it is known."""

    def demands(self, task: TaskRow) -> Sequence[CallEstimate]:
        """Of one episode."""

    def demonstrate(self, task: TaskRow, dice: random.Random) -> Messages | None:
        """A whole episode of passable play, its rules as the system message, to warm up on. Calls no model."""
