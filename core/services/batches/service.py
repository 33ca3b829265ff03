"""Batch inference over a file: making a batch, and who may run it."""

import time

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...data.manager import DatasetManager
from ...schema.batches import Batch, BatchTarget, NewBatch
from ...schema.chat import Sampling
from ...schema.names import TRAINING, Target
from ...serving.dispatcher import Dispatcher
from ...serving.resolve import resolve
from ...store.in_use import of_batch
from ...store.store import Store
from ..active_jobs import ActiveJobs
from .prompts import PromptFile
from .run import BatchRun, fingerprint

SKIPS_KEPT = 100


class Batches:
    def __init__(self, store: Store, library: DatasetManager, dispatcher: Dispatcher) -> None:
        self._store = store
        self._library = library
        self._dispatcher = dispatcher
        self._stored, self._running = store.batches, ActiveJobs()

    def all(self) -> list[Batch]:
        return list(map(self._with_status, self._stored.all()))

    def get(self, batch: int) -> Batch:
        return self._with_status(self._stored.get(batch))

    def _with_status(self, batch: Batch) -> Batch:
        if batch.id in self._running:
            batch.status = "running"
        return batch

    def add(self, request: NewBatch, task: OperationContext) -> Batch:
        """Fix the prompts, the versions and the options. Nothing is answered until it is run."""
        asked = Sampling(**request.model_dump(include=set(Sampling.model_fields)))
        targets = [self._pin(name, asked) for name in request.targets]
        names = [pinned.target for pinned in targets]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InvalidInputError(f"{twice} is named twice. Name each version once.")
        sampling = targets[0].sampling or asked
        for pinned in targets:
            pinned.sampling = None if pinned.sampling == sampling else pinned.sampling
        file = PromptFile(self._library, request.dataset, request.map, task)
        report = file.table.report()
        draft = Batch(
            id=0,
            dataset=request.dataset,
            dataset_name=file.table.dataset.name,
            map=file.roles,
            targets=targets,
            sampling=sampling,
            skipped=report.skipped[:SKIPS_KEPT],
            skipped_rows=report.skipped_rows,
            warnings=[*file.table.dataset.warnings, *(f"{t.target}: {t.fallback}" for t in targets if t.fallback)],
            created_at=time.time(),
        )
        return self._stored.add(draft, file.prompts(task))

    def _pin(self, name: str, asked: Sampling) -> BatchTarget:
        target = Target.parse(name)
        if target.version == TRAINING:
            raise InvalidInputError(
                f"The weights of {target.name}@{TRAINING} change at every step, and a batch is answered by one "
                "version. Name a version, or wait for the run to make one."
            )
        route = resolve(self._store, target)
        pinned = f"{target.name}@{route.role.version}"
        settings = self._store.settings.current
        sampling = route.sampling_for(asked, settings).model_copy()
        sampling.max_tokens = sampling.max_tokens or settings.max_tokens
        sampling.temperature = settings.temperature if sampling.temperature is None else sampling.temperature
        return BatchTarget(target=pinned, fingerprint=fingerprint(route), fallback=route.fallback, sampling=sampling)

    def run(self, batch: int, task: OperationContext) -> Batch:
        """Answer the items that wait or have failed, until all are done or the task is stopped."""
        try:
            with self._running.claim(batch, task, _busy(batch, "Wait for it, or stop it")):
                found = self._stored.get(batch)
                # One whose failed items are tried again is stored as completed.
                with self._store.in_use.holding(of_batch(found)):
                    BatchRun(self._store, self._dispatcher, found, task).run()
                return self._stored.get(batch)
        finally:
            self._store.feed.changed("batches")

    def stop(self, batch: int) -> Batch:
        self._running.stop(batch)
        return self.get(batch)

    def remove(self, batch: int) -> None:
        with self._running.idle(batch, _busy(batch, "Stop it first,")):
            self._stored.unlist(batch)
        self._stored.erase(batch)


def _busy(batch: int, advice: str) -> str:
    return f"Batch {batch} is running. {advice} with `greenroom batch stop {batch}`."
