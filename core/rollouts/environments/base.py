"""The base classes of environments and episodes, and their helpers for scenarios, seeds and numbers."""

import contextlib
import math
import random
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from numbers import Real
from typing import Any, Generic, TypeVar

from ...common.errors import InvalidInputError
from ...data.dialects.messages import Messages
from ..aux_models import AuxModelClient, CallEstimate

Action = TypeVar("Action")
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
    messages: Messages = field(default_factory=list)
    """In tool use, what the policy sees next in place of `text`: the tools' results, or a nudge."""


class Episode(ABC, Generic[Action]):
    """One play of a task, on one thread. Any error but `CapReachedError` and `CancelledError` leaves it unscored."""

    @abstractmethod
    def reset(self) -> Observation: ...

    @abstractmethod
    def step(self, action: Action) -> Observation: ...

    def close(self) -> None:
        """Release whatever the episode holds."""


class Environment(ABC):
    """Makes tasks and opens episodes on them. It is made without calling a model or a server, and is thread-safe."""

    name: str
    most_at_once: int | None = None

    @abstractmethod
    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        """Make tasks, each with its own `task` text, since rows are split into training and validation by that."""

    @abstractmethod
    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode[str]:
        """Open an episode. Every episode of one task starts alike."""

    def check(self, task: TaskRow) -> None:
        """Raise `InvalidInputError` for a task that cannot be played."""
        seed_of(task)

    def turns(self, task: TaskRow) -> int | None:
        """Return the most turns that an episode takes, if that is known."""
        return None

    def demands(self, task: TaskRow) -> Sequence[CallEstimate]:
        """Estimate one episode's calls to auxiliary models."""
        return []

    def demonstrate(self, task: TaskRow, rng: random.Random) -> Messages | None:
        """Play a passable episode for an SFT warm-up, with the rules as its system message. No model is called."""
        return None


@cache
def bundled(game: str) -> dict[str, Any]:
    """Load a built-in game's scenarios."""
    file = resources.files("greenroom.resources") / "scenarios" / f"{game}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def draw_seeds(count: int, seed: int) -> list[int]:
    """Draw distinct seeds, from so wide a range that two draws hardly ever share one."""
    return random.Random(seed).sample(range(10**9), count)


def seed_of(task: TaskRow) -> int:
    """Return a task's seed, which a table gives as text."""
    seed = task.get("seed") or 0
    try:
        return int(seed)
    except (TypeError, ValueError, OverflowError):
        raise InvalidInputError(f"A task's seed is {seed!r:.60}. Make it a whole number.") from None


def as_number(value: object) -> float | None:
    """Return the value as a float, if it is a finite number."""
    with contextlib.suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return None
