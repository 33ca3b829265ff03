"""What the environments share: scenarios, seeds, values from outside, and playing an episode through for a warm-up."""

import contextlib
import math
import random
import tomllib
from collections.abc import Callable
from functools import cache
from importlib import resources
from numbers import Real
from typing import Any

from ...common.errors import InvalidInputError
from ...data.dialects.messages import Messages
from .base import Episode, TaskRow

MOST_DEMONSTRATED_TURNS = 1000


@cache
def bundled(game: str) -> dict[str, Any]:
    """A built-in game's scenarios."""
    file = resources.files("greenroom.resources") / "scenarios" / f"{game}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def draw_seeds(count: int, seed: int) -> list[int]:
    """All different, and from so wide a range that two draws hardly ever share one."""
    return random.Random(seed).sample(range(10**9), count)


def seed_of(task: TaskRow) -> int:
    """A table gives it as text."""
    seed = task.get("seed") or 0
    try:
        return int(seed)
    except (TypeError, ValueError, OverflowError):
        raise InvalidInputError(f"A task's seed is {seed!r:.60}. Make it a whole number.") from None


def as_number(value: object) -> float | None:
    """If it is a finite one."""
    with contextlib.suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return None


def play_through(episode: Episode, choose: Callable[[], str]) -> Messages:
    """It ends with the last action, as nobody answers the closing word."""
    try:
        seen = episode.reset()
        messages: Messages = [{"role": "system", "content": seen.system}] if seen.system else []
        for _ in range(MOST_DEMONSTRATED_TURNS):
            if seen.done:
                return messages
            action = choose()
            messages += [{"role": "user", "content": seen.text}, {"role": "assistant", "content": action}]
            seen = episode.step(action)
    finally:
        episode.close()
    raise InvalidInputError(f"A demonstration had not ended after {MOST_DEMONSTRATED_TURNS} turns. Make it end.")
