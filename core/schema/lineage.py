"""The lineage of an archetype's versions: which continued which, laid out as a tree."""

from collections.abc import Iterable
from typing import NamedTuple

from ..common.units import plural
from .archetypes import Archetype, Version
from .names import BASE
from .training import Run


def traced(archetype: Archetype, runs: Iterable[Run]) -> list[Version]:
    """Return an archetype's versions, oldest first, filling in any missing provenance from their runs."""
    makers = {(run.run, run.version): run for run in runs if run.archetype == archetype.name}
    versions = list(archetype.versions)
    for index, version in enumerate(versions):
        if run := makers.get((version.run or 0, version.version)):
            versions[index] = version.model_copy(update={"provenance": version.provenance or run.provenance})
    return versions


def made_by(version: Version | None) -> str:
    """Describe how a version was made. None stands for the base model."""
    if version is None:
        return "No adapter"
    if not (made := version.provenance):
        return "Imported" if version.run is None else f"Run {version.run}"
    is_last = made.best_step in (None, made.steps)
    steps = plural(made.steps, "step") if is_last else f"step {made.best_step} of {made.steps}"
    method = str(made.recipe.get("method", "sft")).upper()
    refit = f", refit on {made.refit_rows:,} more" if made.refit_rows else ""
    taught = f", taught by {' and '.join(made.distilled_from)}" if made.distilled_from else ""
    return f"{method}, {steps} on {plural(made.rows, 'row')} of {made.dataset_name}{refit}{taught}"


class LineageRow(NamedTuple):
    """One row of the tree, which grows upwards in lanes. Lane 0 is the base's."""

    name: str
    version: Version | None
    lane: int
    above: frozenset[int]
    """The lanes whose lines come down from the row above."""
    parent_lane: int | None


def branches(versions: list[Version]) -> list[LineageRow]:
    """Lay out the tree, newest first and the base last. A version whose parent was deleted hangs from the base."""
    rows: list[LineageRow] = []
    awaited: dict[str, int] = {}
    earlier = {version.version for version in versions}
    for version in reversed(versions):
        earlier.discard(version.version)
        parent = version.provenance.parent if version.provenance and version.provenance.parent in earlier else BASE
        above = frozenset(awaited.values())
        lane = awaited.pop(version.version, None) or min(set(range(1, len(awaited) + 2)) - set(awaited.values()))
        parent_lane = awaited.setdefault(parent, 0 if parent == BASE else lane)
        rows.append(LineageRow(version.version, version, lane, above, parent_lane))
    return [*rows, LineageRow(BASE, None, 0, frozenset(awaited.values()), None)]
