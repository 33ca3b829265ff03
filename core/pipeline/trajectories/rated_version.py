"""The version that training on feedback from chat should continue."""

from collections.abc import Sequence
from typing import NamedTuple

from ...schema.names import BASE
from ...schema.trajectories import Trajectory
from ...store.store import Store


class Feedback(NamedTuple):
    archetype: str | None
    version: object
    scenario: str
    time: int
    is_correction: bool

    @classmethod
    def of(cls, one: Trajectory) -> "Feedback":
        is_correction = one.trajectory_id.endswith("-correction")
        return cls(one.archetype, one.metadata.get("version"), one.group, one.start_time, is_correction)


def rated_version(store: Store, name: str | None, feedback: Sequence[Feedback]) -> str | None:
    """The version of the latest reply with feedback; of replies side by side, the corrected one or else the newest."""
    archetype = next((one for one in store.archetypes.all() if one.name == name), None)
    own = [one for one in feedback if one.archetype == name and one.version not in (None, BASE)]
    if archetype is None or not own:
        return None
    latest = max(own, key=lambda one: one.time).scenario
    sides = [one for one in own if one.scenario == latest]
    rated = [one.version for one in [one for one in sides if one.is_correction] or sides]
    kept = [version.version for version in archetype.versions if version.version in rated]
    # For one that has been pruned since, the live one is nearer than the base.
    version = kept[-1] if kept else archetype.live_version
    return None if version == BASE else version
