"""Creates batches, and runs their unanswered items."""

import contextlib
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from ...common.errors import CancelledError, GreenroomError, InvalidInputError
from ...common.operation import OperationContext
from ...data.manager import DatasetManager
from ...schema.batches import Batch, BatchTarget, NewBatch
from ...schema.chat import Reply, Sampling
from ...schema.names import TRAINING, Target
from ...serving.chat import failed_reply
from ...serving.dispatcher import Dispatcher
from ...serving.request import GenerationRequest
from ...serving.resolve import ResolvedModel, resolve
from ...store.in_use import of_batch
from ...store.store import Store
from ...store.tables.batches import BatchPrompt
from ..job_runner import JobRunner
from ..job_service import JobService
from .prompts import PromptFile

# A model that cannot be loaded should not be tried again for each of a million rows.
MOST_FAILURES_IN_A_ROW = 50
_Item = tuple[int, BatchPrompt]


def fingerprint(route: ResolvedModel) -> str:
    """Hash what decides a version's replies, except the context length, which may be raised for a long prompt."""
    spec = route.spec
    parts = [route.role.sha256, spec.model, spec.quantization, spec.revision, route.system_prompt, route.template]
    parts += [json.dumps(route.own_sampling)] if route.own_sampling else []
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class BatchRun:
    """One pass over a batch's unanswered items. Only a page of prompts and the requests in flight are in memory."""

    def __init__(self, store: Store, dispatcher: Dispatcher, batch: Batch, task: OperationContext) -> None:
        self._store, self._stored, self._dispatcher = store, store.batches, dispatcher
        self._batch, self._task = batch, task
        self._targets = [Target.parse(pinned.target) for pinned in batch.targets]
        self._failed = 0
        self._problems: dict[int, str] = {}
        changed = partial(store.events.changed, "batches")
        self._runner = JobRunner(
            task, self._describe, batch.answered, batch.total, MOST_FAILURES_IN_A_ROW, changed, report_seconds=0.1
        )

    def run(self) -> None:
        batch = self._batch
        self._stored.save(batch.model_copy(update={"problems": []}))
        self._runner.advance()
        # A base at a time, or the batch's own first items could hold the memory that its later ones need.
        by_base = defaultdict(list)
        for side in range(len(self._targets)):
            if route := self._unchanged(side):
                by_base[route.spec[:2]].append(side)
        concurrency = self._dispatcher.concurrency(*(target.name for target in self._targets))
        with contextlib.suppress(CancelledError):
            for sides in by_base.values():
                self._runner.run(self._pending(sides), self._ask, self._keep, concurrency)
        self._runner.advance()
        problems = [self._problems[side] for side in sorted(self._problems)]
        self._stored.save(batch.model_copy(update={"problems": problems}))
        now = self._stored.get(batch.id)
        self._store.events.note("batch", f"Batch {now.id} on {now.dataset_name} {now.status}: {now.tally}.")

    def _unchanged(self, side: int) -> ResolvedModel | None:
        """Resolve a target, or note the problem and return None if it has changed since the batch began."""
        pinned = self._batch.targets[side]
        try:
            route = resolve(self._store, self._targets[side])
        except GreenroomError as error:
            self._problems[side] = f"The items of {pinned.target} wait. {error}"
            return None
        if fingerprint(route) == pinned.fingerprint:
            return route
        self._problems[side] = (
            f"The items of {pinned.target} wait, because its weights, base model, quantization or system prompt "
            "have changed since the batch began. Undo the change and resume, or start a new batch."
        )
        return None

    def _pending(self, sides: list[int]) -> Iterator[_Item]:
        for index, prompt in self._stored.unanswered(self._batch, sides):
            if all(side in self._problems for side in sides):
                return
            if (side := index % len(self._targets)) not in self._problems and self._unchanged(side):
                yield index, prompt

    def _keep(self, item: _Item, outcome: tuple[Reply, bool]) -> None:
        (reply, broken), side = outcome, item[0] % len(self._targets)
        # Checked again, as an edit may have come between the check and the request.
        if reply.finish_reason == "cancelled" or not self._unchanged(side):
            return
        self._stored.answer(self._batch.id, item[0], reply)
        self._failed += reply.error is not None
        if self._runner.count_attempt(side, failed=broken):
            self._problems[side] = (
                f"{self._batch.targets[side].target} failed {MOST_FAILURES_IN_A_ROW} times in a row, so any "
                f"other items of it wait for a resume. The last error: {reply.error}"
            )
        self._runner.advance(1)

    def _ask(self, item: _Item) -> tuple[Reply, bool]:
        """Return the reply, and whether it failed through no fault of its prompt."""
        index, prompt = item
        place, side = divmod(index, len(self._targets))
        sampling, target = self._batch.targets[side].sampling or self._batch.sampling, self._targets[side]
        if sampling.seed is not None:
            # Rows draw differently from one another, but the same however often the batch is resumed.
            sampling = sampling.model_copy(update={"seed": (sampling.seed + place) % 2**63})
        request = GenerationRequest(sampling, prompt.messages, tools=prompt.tools, interactive=False)
        try:
            reply = self._dispatcher.reply(target, request, self._task.without_deltas())
        except Exception as error:
            return failed_reply(target.name, error, target.version), not isinstance(error, InvalidInputError)
        reply.fallback = " ".join(filter(None, [self._batch.targets[side].fallback, reply.fallback])) or None
        return reply, False

    def _describe(self, done: int) -> str:
        return f"Answering · {done:,} of {self._batch.total:,}" + f" · {self._failed:,} failed" * bool(self._failed)


class Batches(JobService[Batch]):
    def __init__(self, store: Store, library: DatasetManager, dispatcher: Dispatcher) -> None:
        super().__init__(store.batches.all, store.batches.get)
        self._store, self._stored, self._library, self._dispatcher = store, store.batches, library, dispatcher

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
        draft = Batch(
            id=0,
            dataset=request.dataset,
            map=file.roles,
            targets=targets,
            sampling=sampling,
            warnings=[*file.table.dataset.warnings, *(f"{t.target}: {t.fallback}" for t in targets if t.fallback)],
            created_at=time.time(),
            **file.summary(),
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
            with self._claim(batch, task, _busy(batch, "Wait for it, or stop it")):
                found = self._stored.get(batch)
                # One whose failed items are tried again is stored as completed.
                with self._store.in_use.holding(of_batch(found)):
                    BatchRun(self._store, self._dispatcher, found, task).run()
                return self._stored.get(batch)
        finally:
            self._store.events.changed("batches")

    def remove(self, batch: int) -> None:
        with self._idle(batch, _busy(batch, "Stop it first,")):
            self._stored.unlist(batch)
        self._stored.erase(batch)


def _busy(batch: int, advice: str) -> str:
    return f"Batch {batch} is running. {advice} with `greenroom batch stop {batch}`."
