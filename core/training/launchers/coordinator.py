"""The engine's RPC endpoint for a stage's workers: it hands out the spec and commands, and takes weights back."""

import math
import shutil
import threading
import time
from collections import deque

from ...common.errors import ConflictError, GreenroomError
from ...models.loaded import AdapterRef
from ...schema.names import TRAINING
from ...serving.resolve import ResolvedModel, TrainingSnapshot
from ...store.files import sha256_of
from ...store.tables.versions import CONFIG, WEIGHTS
from ..findings import warning
from ..protocols import StageContext
from .messages import Files, WorkerCommand, WorkerSpec, write_files

_SILENT_SECONDS = 30
_SNAPSHOTS_KEPT = 3


class WorkerCoordinator:
    """Tracks one launch of the workers. It is called from many threads."""

    def __init__(self, spec: WorkerSpec, context: StageContext) -> None:
        self._spec, self._context = spec, context
        self._changed = threading.Condition()
        self._attempts = self._answers = 0
        self._wants_weights = self._closed = False
        self._snapshots: deque[tuple[int, AdapterRef]] = deque()
        self._heard_at = -math.inf
        self.is_patching = False
        """Whether the worker is trying Liger's kernels, which then take the blame for any failure."""
        self.finished: bool | None = None
        self.failure: GreenroomError | None = None

    # For the workers

    def worker_spec(self, rank: int) -> WorkerSpec:
        if self.is_patching:
            self.fail(GreenroomError("its process died"))
        elif rank == 0:
            self._attempts, self._heard_at = self._attempts + 1, -math.inf
            if restarts := self._attempts - 1:
                most = self._spec.stage.recipe.max_restarts
                message = f"A worker was lost, and all start again from the last checkpoint ({restarts} of {most})."
                self._context.logger.restate(warning("lost_worker", message, ""))
        return self._spec

    def patching(self, now: bool) -> None:
        self.is_patching = now

    def command(self, newest_step: int | None) -> WorkerCommand:
        """Return what a polling worker should do. Rank 0 gives its step, once it has weights."""
        with self._changed:
            if newest_step is not None:
                self._heard_at = time.monotonic()
                if self._wants_weights and self._snapshots and self._snapshots[-1][0] == newest_step:
                    self._answer()
            return WorkerCommand(self._context.control.halt_as, self._wants_weights and newest_step is not None)

    def take_weights(self, step: int, files: Files) -> None:
        with self._changed:
            if self._closed:
                return
            folder = self._context.scratch / "snapshots" / str(self._answers)
            write_files({name: files[name] for name in (CONFIG, WEIGHTS)}, folder)
            adapter = AdapterRef(self._spec.stage.run.archetype, TRAINING, folder, sha256_of(folder / WEIGHTS))
            self._snapshots.append((step, adapter))
            # A request may not have loaded the one before yet.
            if len(self._snapshots) > _SNAPSHOTS_KEPT:
                shutil.rmtree(str(self._snapshots.popleft()[1].folder))
            self._answer()

    def end(self, adapter: Files | None) -> None:
        """Take the finished adapter. None means that the workers were halted, and have saved a checkpoint."""
        if adapter:
            write_files({name: adapter[name] for name in (CONFIG, WEIGHTS)}, self._context.out)
        self.finished = adapter is not None

    def fail(self, error: GreenroomError) -> None:
        self.failure = self.failure or error

    # For the engine

    @property
    def has_weights(self) -> bool:
        """False while the workers are starting or restarting, when a halt has nothing to save."""
        return time.monotonic() - self._heard_at < _SILENT_SECONDS

    def _answer(self) -> None:
        self._wants_weights, self._answers = False, self._answers + 1
        self._changed.notify_all()

    def route(self) -> ResolvedModel:
        """Ask rank 0 for its newest weights, and return them as the model that serves NAME@training."""
        stage = self._spec.stage
        with self._changed:
            self._wants_weights, before = True, self._answers
            self._changed.wait_for(lambda: self._answers > before or not self.has_weights, _SILENT_SECONDS)
            if self._answers == before or self._closed:
                raise ConflictError(f"The workers of run {stage.run.run} are starting or ending. Ask again soon.")
            step, adapter = self._snapshots[-1]
        return stage.route(adapter, TrainingSnapshot(stage.run.run, stage.steps_before + step))

    def close(self) -> None:
        with self._changed:
            self._closed, self._heard_at = True, -math.inf
            self._changed.notify_all()
