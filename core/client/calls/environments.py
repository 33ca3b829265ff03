"""The client's calls for environments."""

import re
from collections.abc import Mapping
from typing import Any

from ...common.errors import InvalidInputError
from ...schema.environments import EnvironmentInfo, PlayedEpisode
from ..transport import Cancel
from .base import Calls


class EnvironmentCalls(Calls):
    def environments(self) -> list[EnvironmentInfo]:
        """List the built-in environments, then the plug-ins."""
        return self._transport.many(EnvironmentInfo, "GET", "/environments")

    def start_episode(
        self,
        environment: str,
        task: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        seed: int = 0,
        cancel: Cancel | None = None,
    ) -> PlayedEpisode:
        """Start an episode to play by hand. It is not stored, and closes after 15 minutes with no step."""
        body = {"environment": environment, "task": task, "options": dict(options or {}), "seed": seed}
        return self._transport.long(PlayedEpisode, "/episodes", body, cancel=cancel)

    def step_episode(self, episode: str, text: str, *, cancel: Cancel | None = None) -> PlayedEpisode:
        """Take a step, and return the whole episode so far. A step that fails or is cancelled ends it."""
        return self._transport.long(PlayedEpisode, f"{_path(episode)}/step", {"text": text}, cancel=cancel)

    def end_episode(self, episode: str) -> None:
        """Abandon an episode. One that is over needs no ending."""
        self._transport.call("DELETE", _path(episode))


def _path(episode: str) -> str:
    if not re.fullmatch(r"[0-9a-f]+", episode):
        raise InvalidInputError(f"{episode[:80]!r} is not an episode's id. Use the `id` that start_episode gave.")
    return f"/episodes/{episode}"
