"""Checkpoints of a Tinker run. The weights and the optimizer stay at Tinker, and a checkpoint here says where."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.folder import read_json
from ...training.best_step import BEST_WEIGHTS, BestStep
from ...training.checkpoints import PREFIX, is_whole
from ...training.protocols import StageContext
from .service import Check, TinkerSession

FILE = "tinker.json"
KEPT_DAYS = 30
"""Tinker charges for storage, and an abandoned run must not do so for good."""


def state_in(folder: Path) -> str:
    return str(read_json(folder / FILE)["state"])


def note_state(path: str, folder: Path) -> None:
    (folder / FILE).write_text(json.dumps({"state": path}), encoding="utf-8")


@dataclass
class TinkerCheckpointer:
    session: TinkerSession
    context: StageContext
    best: BestStep

    def save(self, trainer: Any, step: int, check: Check) -> str:
        with self._deleting_unused(check), self.context.store.staging.folder() as scratch:
            state = self._save(trainer, f"step-{step}", check)
            (staged := scratch / f"{PREFIX}{step}").mkdir()
            note_state(state, staged)
            self.best.write(staged)
            self.context.checkpoints.add(staged)
        return state

    def save_best(self, trainer: Any, step: int, file: Path, check: Check) -> None:
        with self._deleting_unused(check):
            file.write_text(self._save(trainer, f"best-{step}", check), encoding="utf-8")

    def _save(self, trainer: Any, name: str, check: Check) -> str:
        return str(self.session.ask(lambda: trainer.save_state(name, ttl_seconds=KEPT_DAYS * 24 * 3600), check).path)

    @contextlib.contextmanager
    def _deleting_unused(self, check: Check) -> Iterator[None]:
        before = self._kept()
        yield
        for dropped in before - self._kept():
            self.session.delete(dropped, check)

    def _kept(self) -> set[str]:
        folders = [folder for folder in self.context.folder.glob(f"{PREFIX}*") if is_whole(folder)]
        bests = [self.best.weights, *(folder / BEST_WEIGHTS for folder in folders)]
        return {*map(state_in, folders), *(file.read_text(encoding="utf-8") for file in bests if file.exists())}
