"""Keeps the adapters of a run's best and newest evaluated steps, to be asked in chat or kept as versions."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..schema.training import Checkpoint, Run
from ..store.files import put_in_place, remove_tree, sha256_of
from ..store.store import Store
from ..store.tables.versions import WEIGHTS
from .best_step import Evaluation

RUNS_KEPT = 3
"""Of an archetype's ended runs, so many of the newest keep these adapters."""


@dataclass(frozen=True)
class SavedSteps:
    """One stage's. A worker calls it by RPC. Steps are the run's."""

    store: Store
    run: int
    stage: int
    best_kept: int

    def add(self, step: int, evaluation: Evaluation, files: Mapping[str, bytes]) -> None:
        runs = self.store.runs
        run = runs.get(self.run)
        # A resumed run makes these steps again.
        _keep_only(self.store, run, [one for one in run.checkpoints if one.step < step])
        with self.store.staging.folder() as staged:
            for name, content in files.items():
                (staged / name).write_bytes(content)
            sha256 = sha256_of(staged / WEIGHTS)
            put_in_place(staged, runs.weights_folder(self.run, step))
        new = Checkpoint(
            step=step, eval_loss=evaluation.loss, score=evaluation.reported, stage=self.stage, sha256=sha256
        )
        found = [*runs.get(self.run).checkpoints, new]
        own = sorted((one for one in found if one.stage == self.stage), key=_rank, reverse=True)
        _keep_only(self.store, run, [one for one in found if one is new or one not in own[self.best_kept :]])


def _rank(checkpoint: Checkpoint) -> tuple[float, float, int]:
    # A stage with no score of its own reports its loss as one.
    score = 0 if checkpoint.score == checkpoint.eval_loss else checkpoint.score or 0
    return score, -(checkpoint.eval_loss or 0), checkpoint.step


def _keep_only(store: Store, run: Run, kept: list[Checkpoint]) -> None:
    """List only these checkpoints, and then delete the files of any other."""
    if kept != store.runs.get(run.run).checkpoints:
        store.runs.update(run.run, checkpoints=kept)
    root, names = store.runs.weights_folder(run.run), {str(one.step) for one in kept}
    for folder in [folder for folder in root.glob("*") if folder.name not in names] if kept else [root]:
        store.database.after_commit(lambda folder=folder: remove_tree(folder, ignore_errors=True))  # type: ignore[misc]


def forget(store: Store, run: Run) -> None:
    _keep_only(store, run, [])


def forget_old(store: Store, archetype: str) -> None:
    """Delete the adapters of an archetype's ended runs, but for the newest few."""
    runs = (run for run in store.runs.all() if run.archetype == archetype and run.checkpoints)
    for run in [run for run in runs if not run.active and not run.resumable][RUNS_KEPT:]:
        forget(store, run)
