"""Finds which of a suite's items a version has seen in training, and whether it was picked by them."""

from collections.abc import Iterator
from typing import NamedTuple

from ...common.errors import CancelledError, GreenroomError
from ...common.operation import OperationContext
from ...data.manager import DatasetManager
from ...data.prompt_keys import keys_at, trainable_keys
from ...schema.archetypes import Archetype
from ...schema.evaluation import is_contaminated
from ...schema.names import BASE
from ...store.store import Store
from .items import Items


class Contamination(NamedTuple):
    items: set[int]
    warnings: list[str]
    before_refit: bool = False
    """Whether the version is to be scored as it was before its refit, which learned items of this suite."""
    picked_from: int = 1
    """How many candidates the version was picked from by items of this suite."""


class TrainingData(NamedTuple):
    version: str
    dataset: str
    map: dict[str, str]
    untrained: frozenset[int] = frozenset()
    """The positions of the rows that it did not learn, before any refit."""
    validation: frozenset[int] = frozenset()
    """Those of them that it was validated on."""
    validation_dataset: str | None = None


def training_data(store: Store, archetype: Archetype, name: str) -> Iterator[TrainingData]:
    """Yield everything that a version and its ancestors learned from, the latest first."""
    versions = {version.version: version for version in archetype.versions}
    runs = {run.run: run for run in store.runs.all() if run.archetype == archetype.name}
    # A deleted ancestor is still known by its run.
    made_by = {made: run for run in reversed(runs.values()) for made in (run.version, *run.kept_versions)}
    seen = {BASE}
    while name not in seen:
        seen.add(name)
        version = versions.get(name)
        if run := runs.get(version.run or 0) if version else made_by.get(name):
            splits = dict(enumerate(setup.splits)) if (setup := store.runs.setup(run.run)) else {}
            is_refit_only = version and version.before_refit and not store.versions.before_refit(version)
            for number, stage in reversed(list(enumerate(run.recipe.in_stages()))):
                split, own = splits.get(number), bool(stage.data)
                validation = frozenset(split.validation if split and not is_refit_only else ())
                where = stage.data or run.dataset, stage.map or ({} if own else run.map)
                other = stage.validation_data or (None if own else run.validation_dataset)
                if not stage.recipe.pulls:
                    yield TrainingData(
                        name, *where, validation.union(split.left_out if split else ()), validation, other
                    )
            name = run.provenance.parent
        elif version and (made := version.provenance):
            yield TrainingData(name, made.dataset, {})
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
    found, validated = Contamination(set(), []), set[int]()
    own = next((one.provenance for one in archetype.versions if one.version == version), None)
    for data in training_data(store, archetype, version):
        whose = version if data.version == version else f"{data.version}, which {version} continues"
        try:
            trained = trainable_keys(table := library.open(data.dataset, data.map, task), data.untrained, task)
            if data.version == version and own and (own.picked_from > 1 or own.refit_rows):
                validated |= _validated_keys(library, data, task)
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
    if not own or not (shared := {item for item, key in items.keys.items() if key in validated}):
        return found
    if own.refit_rows and not is_contaminated(len(shared), len(items.keys)):
        # A few common prompts are no reason to score other weights than those that are served.
        found.items.update(shared)
        return found
    if own.refit_rows:
        found.warnings.append(f"{version} learned these rows last of all, so it is scored as it was before that refit.")
    return found._replace(before_refit=bool(own.refit_rows), picked_from=own.picked_from)


def _validated_keys(library: DatasetManager, data: TrainingData, task: OperationContext) -> set[int]:
    table = library.open(data.dataset, data.map, task)
    if not data.validation_dataset:
        return keys_at(table, sorted(data.validation or table.held_out.intersection(table.positions())), task)
    table = library.open_like(data.validation_dataset, table, task)
    return keys_at(table, table.positions(), task)
