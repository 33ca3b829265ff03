"""Which version continued which, and how to draw that."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..common.units import plural
from .archetypes import Archetype, Version
from .names import BASE
from .training import Run


def traced(archetype: Archetype, runs: Iterable[Run]) -> list[Version]:
    """Its versions, oldest first. One that was stored with no provenance gets its run's."""
    makers = {(run.run, run.version): run for run in runs if run.archetype == archetype.name}
    return [
        version.model_copy(update={"provenance": version.provenance or run.provenance})
        if (run := makers.get((version.run or 0, version.version)))
        else version
        for version in archetype.versions
    ]


def made_by(version: Version | None) -> str:
    """None is the base."""
    if version is None:
        return "No adapter"
    if not (made := version.provenance):
        return "Imported" if version.run is None else f"Run {version.run}"
    rows = f"{plural(made.rows, 'row')} of {made.dataset_name}"
    steps = (
        plural(made.steps, "step") if made.best_step in (None, made.steps) else f"step {made.best_step} of {made.steps}"
    )
    return f"{str(made.recipe.get('method', 'sft')).upper()}, {steps} on {rows}"


class LineageRow(NamedTuple):
    """One row of the tree, which grows upwards in lanes. Lane 0 is the base's."""

    name: str
    version: Version | None
    lane: int
    above: frozenset[int]
    """The lanes whose lines come down from the row above."""
    parent_lane: int | None


def branches(versions: list[Version]) -> list[LineageRow]:
    """Newest first, and the base last. A version whose parent has been deleted hangs on the base."""
    rows: list[LineageRow] = []
    awaited: dict[str, int] = {}
    earlier = {version.version for version in versions}
    for version in reversed(versions):
        earlier.discard(version.version)
        parent = version.provenance.parent if version.provenance and version.provenance.parent in earlier else BASE
        above = frozenset(awaited.values())
        lane = awaited.pop(version.version, None) or _free_lane(awaited)
        rows.append(
            LineageRow(version.version, version, lane, above, awaited.setdefault(parent, lane * (parent != BASE)))
        )
    return [*rows, LineageRow(BASE, None, 0, frozenset(awaited.values()), None)]


def _free_lane(awaited: Mapping[str, int]) -> int:
    return min(set(range(1, len(awaited) + 2)) - set(awaited.values()))
