"""GRPO's explorer: a thread that turns tasks and published weights into batches of experience."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from ..common.errors import GreenroomError
from ..common.operation import in_background
from .selector import TaskSelector
from .synchronizer import Synchronizer
from .types import Experience, ExperienceBatch, Prompt, why_unscored

if TYPE_CHECKING:
    from ..models.adapters import Adapter

Fetch = Callable[[], "Adapter"]
"""Returns published weights. That may take a while, so the explorer calls it and not the trainer."""
Roll = Callable[["Adapter", Sequence[Prompt], int], list[list[Experience]]]
_BATCHES_AT_ONCE = 2
"""So that one is written while the other waits for its environment, if the schedule has its weights."""
_STEPS_JUDGED = 5
_JOIN_SECONDS = 2


class Failures:
    """Ends a run once too many of its recent episodes have no score."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._recent: deque[list[str | None]] = deque(maxlen=_STEPS_JUDGED)

    def count(self, groups: list[list[Experience]], *, is_last: bool) -> None:
        self._recent.append([why_unscored(one.rollout) for group in groups for one in group])
        # Not at once, as a server that is restarted takes a whole step's episodes with it.
        if len(self._recent) <= 2 and not is_last:
            return
        outcomes = [error for errors in self._recent for error in errors]
        if len(errors := list(filter(None, outcomes))) > self._max_share * len(outcomes):
            raise GreenroomError(
                f"{len(errors):,} of the last {len(outcomes):,} episodes failed or went unjudged, which is more than "
                f"max_failed_share allows. The last one: {errors[-1]}"
            )


class Explorer:
    def __init__(
        self,
        synchronizer: Synchronizer[Fetch],
        selector: TaskSelector[Prompt],
        roll: Roll,
        steps: range,
        max_failed_share: float,
    ) -> None:
        self._synchronizer, self._selector, self._roll, self._steps = synchronizer, selector, roll, steps
        self._failures = Failures(max_failed_share)
        self._thread = threading.Thread(target=self._run, name="explorer", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Wait for the thread, once the synchronizer has closed. A plug-in that never returns is left behind."""
        self._thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        under_way: deque[Future[None]] = deque()
        try:
            for step in self._steps:
                if self._synchronizer.has(step):
                    self._selector.next()
                    continue
                if len(under_way) == _BATCHES_AT_ONCE:
                    under_way.popleft().result()
                version, fetch = self._synchronizer.weights_for(step)
                before = under_way[-1] if under_way else None
                work = partial(self._play, step, version, fetch(), self._selector.next(), before)
                under_way.append(in_background(work, name="explorer"))
                del work, fetch
            for batch in under_way:
                batch.result()
        except BaseException as error:
            self._synchronizer.explorer_ended(error)
        else:
            self._synchronizer.explorer_ended(None)

    def _play(
        self, step: int, version: int, adapter: "Adapter", tasks: list[Prompt], before: Future[None] | None
    ) -> None:
        """Play a step's batch and hand it over in order. A failure waits too, so earlier ones are still trained on."""
        try:
            try:
                groups = self._roll(adapter, tasks, step)
            finally:
                if before:
                    before.result()
            batch = ExperienceBatch(step=step, version=version, groups=groups)
            self._selector.tell(step, batch.rewards)
            self._failures.count(batch.groups, is_last=step == self._steps[-1])
            self._synchronizer.put(batch)
        except BaseException as error:
            self._synchronizer.explorer_ended(error)
            raise
