"""Finds which of a suite's items a version has seen in training."""

from collections.abc import Iterator
from typing import NamedTuple

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext
from ...data.manager import DatasetManager
from ...data.prompt_keys import trainable_keys
from ...schema.archetypes import Archetype
from ...schema.names import BASE
from ...store.store import Store
from .items import Items


class Contamination(NamedTuple):
    items: set[int]
    warnings: list[str]


def _training_data(store: Store, archetype: Archetype, name: str) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the version, dataset and map of everything that it and its ancestors learned from."""
    versions = {version.version: version for version in archetype.versions}
    runs = {run.run: run for run in store.runs.all() if run.archetype == archetype.name}
    # A deleted ancestor is still known by its run.
    made_by = {run.version: run for run in reversed(runs.values())}
    seen = {BASE}
    while name not in seen:
        seen.add(name)
        version = versions.get(name)
        if run := runs.get(version.run or 0) if version else made_by.get(name):
            for stage in run.recipe.in_stages():
                if not stage.recipe.pulls:
                    yield name, stage.data or run.dataset, stage.map or ({} if stage.data else run.map)
            name = run.provenance.parent
        elif version and (made := version.provenance):
            yield name, made.dataset, {}
            name = made.parent


def find_contamination(
    store: Store,
    library: DatasetManager,
    archetype: Archetype,
    version: str,
    suite: str,
    items: Items,
    task: OperationContext,
) -> Contamination:
    found = Contamination(set(), [])
    for made, dataset, columns in _training_data(store, archetype, version):
        whose = version if made == version else f"{made}, which {version} continues"
        try:
            trained = trainable_keys(table := library.open(dataset, columns, task), task)
        except CancelledError:
            raise
        except GreenroomError:
            found.warnings.append(
                f"The training data of {whose} cannot be read here, so {suite} may overlap it unseen."
            )
            continue
        if (shared := {item for item, key in items.keys.items() if key in trained}) - found.items:
            found.items.update(shared)
            found.warnings.append(
                f"The suite {suite} overlaps the training data of {whose}: {len(shared):,} of its {len(items.keys):,} "
                f"prompts are in {table.dataset.name}. They flatter its score, so the gate does not count them."
            )
    return found
