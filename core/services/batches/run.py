"""One pass over the items of a batch that have no reply yet."""

import hashlib
import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ...common.errors import GreenroomError, InvalidInputError
from ...common.operation import OperationContext
from ...schema.batches import Batch
from ...schema.chat import Reply
from ...schema.names import Target
from ...serving.chat import failed_reply
from ...serving.dispatcher import Dispatcher
from ...serving.request import GenerationRequest
from ...serving.resolve import ResolvedModel, resolve
from ...store.store import Store
from ...store.tables.batches import BatchPrompt

# A model that cannot be loaded should not be tried again for each of a million rows.
MOST_FAILURES_IN_A_ROW = 50
_PROGRESS_SECONDS, _EVENT_SECONDS = 0.1, 1.0


def fingerprint(route: ResolvedModel) -> str:
    """Without the context length: raising it is how a prompt that was too long gets its answer."""
    spec = route.spec
    parts = [route.role.sha256, spec.model, spec.quantization, spec.revision, route.system_prompt, route.template]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class BatchRun:
    """Each reply is stored as it comes. Only a page of prompts and the requests in flight are in memory."""

    def __init__(self, store: Store, dispatcher: Dispatcher, batch: Batch, task: OperationContext) -> None:
        self._store, self._stored, self._dispatcher = store, store.batches, dispatcher
        self._batch, self._task = batch, task
        self._targets = [Target.parse(pinned.target) for pinned in batch.targets]
        self._lock = threading.Lock()
        self._done, self._failed = batch.answered, 0
        self._streaks: Counter[int] = Counter()
        self._problems: dict[int, str] = {}
        self._reported = self._announced = 0.0

    def run(self) -> None:
        batch = self._batch
        self._stored.save(batch.model_copy(update={"problems": []}))
        self._report()
        # A base at a time, or the batch's own first items could hold the memory that its later ones need.
        by_base = defaultdict(list)
        for side in range(len(self._targets)):
            if route := self._unchanged(side):
                by_base[route.spec[:2]].append(side)
        width = self._dispatcher.concurrency(*(target.name for target in self._targets))
        with ThreadPoolExecutor(width, "batch") as threads:
            for sides in by_base.values():
                items = self._stored.unanswered(batch, sides)
                for worker in [threads.submit(self._work, items, sides) for _ in range(width)]:
                    worker.result()
        self._report()
        problems = [self._problems[side] for side in sorted(self._problems)]
        self._stored.save(batch.model_copy(update={"problems": problems}))
        now = self._stored.get(batch.id)
        self._store.feed.note("batch", f"Batch {now.id} on {now.dataset_name} {now.status}: {now.tally}.")

    def _unchanged(self, side: int) -> ResolvedModel | None:
        """The target's route, if it is still what began the batch."""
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

    def _work(self, items: Iterator[tuple[int, BatchPrompt]], sides: list[int]) -> None:
        try:
            while not self._task.stop.is_set() and not all(side in self._problems for side in sides):
                with self._lock:
                    item = next(items, None)
                if item is None:
                    return
                self._settle(*item)
        except BaseException:
            # Such as a full disk: further replies could not be kept either.
            self._task.stop.set()
            raise

    def _settle(self, index: int, prompt: BatchPrompt) -> None:
        side = index % len(self._targets)
        if side in self._problems or not self._unchanged(side):
            return
        reply, broken = self._ask(index, prompt)
        # Checked again, as an edit may have come between the check and the request.
        if reply.finish_reason == "cancelled" or not self._unchanged(side):
            return
        self._stored.answer(self._batch.id, index, reply)
        with self._lock:
            self._done += 1
            self._failed += reply.error is not None
            self._streaks[side] = self._streaks[side] + 1 if broken else 0
            if self._streaks[side] == MOST_FAILURES_IN_A_ROW:
                self._problems[side] = (
                    f"{self._batch.targets[side].target} failed {MOST_FAILURES_IN_A_ROW} times in a row, so any "
                    f"other items of it wait for a resume. The last error: {reply.error}"
                )
            if time.monotonic() - self._reported >= _PROGRESS_SECONDS:
                self._report()

    def _ask(self, index: int, prompt: BatchPrompt) -> tuple[Reply, bool]:
        """The reply, and whether it failed through no fault of its prompt."""
        place, side = divmod(index, len(self._targets))
        sampling, target = self._batch.targets[side].sampling or self._batch.sampling, self._targets[side]
        if sampling.seed is not None:
            # Rows draw differently from one another, but the same however often the batch is resumed.
            sampling = sampling.model_copy(update={"seed": (sampling.seed + place) % 2**63})
        question = GenerationRequest(sampling, prompt.messages, tools=prompt.tools, interactive=False)
        try:
            reply = self._dispatcher.reply(target, question, self._task.without_deltas())
        except Exception as error:
            return failed_reply(target.name, error, target.version), not isinstance(error, InvalidInputError)
        reply.fallback = " ".join(filter(None, [self._batch.targets[side].fallback, reply.fallback])) or None
        return reply, False

    def _report(self) -> None:
        self._reported = time.monotonic()
        failed = f" · {self._failed:,} failed" if self._failed else ""
        total = self._batch.total
        self._task.report(f"Answering · {self._done:,} of {total:,}{failed}", self._done, total)
        if self._reported - self._announced >= _EVENT_SECONDS:
            self._announced = self._reported
            self._store.feed.changed("batches")
