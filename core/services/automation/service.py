"""The improvement loop: begins cycles when they are due, and sees each to its end across restarts.

A cycle's record is the only state. A step is recorded once its effect holds, and a step that is done again finds
its earlier effect, so the engine may stop anywhere.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...common.errors import CancelledError, ConflictError, GreenroomError, NotFoundError, explain
from ...common.operation import OperationContext, OperationEvent, Progress
from ...rollouts.judge import warning_about
from ...schema.automation import STEPS, TOPIC, AutomationSettings, Cycle, CycleStep
from ...schema.events import ChangedEvent, Event, LogEvent, RunEvent
from ...training.queue import JobQueue
from ...training.services import TrainingServices
from ..evaluation.gate import Gate
from ..releases.service import Releases
from .steps import RunPausedError, StepOutcome, Steps

log = logging.getLogger(__name__)
STOP_SECONDS = 30
LONGEST_DELAY = 60
"""The clock may jump, as it does when a laptop wakes."""
MOST_CRASHES = 3
_STEPS_IN_A_RUN = 10**10


class _Worker:
    def __init__(self, work: Callable[[OperationContext], None]) -> None:
        self.progress: Progress | None = None
        self.task = OperationContext(self._on_event)
        self.thread = threading.Thread(target=work, args=(self.task,), name="cycle", daemon=True)

    def _on_event(self, event: OperationEvent) -> None:
        if isinstance(event, Progress):
            self.progress = event


class Automation:
    def __init__(
        self,
        training_services: TrainingServices,
        jobs: JobQueue,
        gate: Gate,
        releases: Releases,
        on_error: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        self._store, self._jobs, self._on_error = training_services.store, jobs, on_error
        self._cycles = self._store.cycles
        self.steps = Steps(training_services, jobs, gate, releases)
        self._workers: dict[int, _Worker] = {}
        self._last_heard: dict[int, float] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._schedule, name="automation", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop, leaving each cycle where it is for the next start. Call it before closing the job queue."""
        with self._lock:
            self._closed, workers = True, list(self._workers.values())
        self._wake.set()
        for worker in workers:
            worker.task.stop.set()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in (self._thread, *(worker.thread for worker in workers)):
            thread.join(max(0, deadline - time.monotonic()))

    def is_working(self) -> bool:
        return any(cycle.status == "running" for cycle in self._cycles.under_way())

    def progress(self, number: int) -> Progress | None:
        worker = self._workers.get(number)
        return worker.progress if worker else None

    def silence(self, run: int) -> float | None:
        """Return the seconds since a run last changed or logged anything."""
        return None if (heard := self._last_heard.get(run)) is None else time.monotonic() - heard

    def configure(self, name: str, changes: Mapping[str, Any]) -> AutomationSettings:
        with self._store.database.transaction():
            self._store.archetypes.get(name)
            before = self._cycles.settings(name)
            after = AutomationSettings.parse(before.model_dump() | dict(changes)).checked()
            if after.judge_model not in (None, before.judge_model):
                warning_about(self._store, after.judge_model or "")
            self._cycles.save_settings(name, after)
            if after.enabled != before.enabled:
                self._store.events.note("cycle", f"Automation is {'on' if after.enabled else 'off'} for {name}.")
        return after

    def begin(self, name: str, *, force: bool = False) -> Cycle:
        """Start a cycle, or join the one under way and resume its run if that was paused."""
        with self._store.database.transaction():
            self._store.archetypes.get(name)
            if (cycle := self._cycles.latest(name)) is None or cycle.ended:
                return self._cycles.add(name, trigger="manual", forced=force)
            if force and len(cycle.steps) <= STEPS.index("readiness"):
                cycle = self._cycles.update(cycle.cycle, forced=True)
        if cycle.status == "paused" and cycle.run:
            with contextlib.suppress(ConflictError):
                self._jobs.resume(cycle.run)
            self._tend()
        return self._cycles.get(cycle.cycle)

    def cancel(self, number: int) -> Cycle:
        """Cancel a cycle. That is stored first, so it holds if the engine stops before the cycle has."""
        with self._store.database.transaction():
            if (cycle := self._cycles.get(number)).ended:
                raise ConflictError(f"Cycle {number} has ended, so it cannot be cancelled.")
            cycle = self._cycles.update(number, cancelling=True, status="running")
        if worker := self._workers.get(number):
            worker.task.stop.set()
        return cycle

    def wait(self, number: int, task: OperationContext) -> Cycle:
        told = None
        while (cycle := self._cycles.get(number)).status == "running":
            if self._closed:
                raise ConflictError(f"The engine is stopping. Cycle {number} goes on when it next starts.")
            if (progress := self.progress(number)) and progress is not told:
                task.emit(told := progress)
            task.stop.wait(0.1)
            task.check()
        return cycle

    def _schedule(self) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, RunEvent | LogEvent):
                self._last_heard[event.run if isinstance(event, LogEvent) else event.run.run] = time.monotonic()
            unpaused = isinstance(event, RunEvent) and event.run.status in ("queued", "cancelled")
            if unpaused or (isinstance(event, ChangedEvent) and event.topic == TOPIC):
                self._wake.set()

        with self._store.events.listening(on_event):
            while not self._closed:
                try:
                    delay = self._tend()
                except Exception:
                    # On a full disk even the database cannot be written, and this thread must outlive that.
                    log.exception("Automation could not look at its cycles")
                    delay = LONGEST_DELAY
                self._wake.wait(delay)
                self._wake.clear()

    def _tend(self) -> float:
        """Start the cycles that are due or unpaused, and return the seconds until the next look."""
        with self._lock:
            if self._closed:
                return 0
            with self._store.database.transaction():
                due, now = self._cycles.due(), time.time()
                for name in [name for name, moment in due.items() if moment <= now]:
                    self._cycles.add(name, trigger="interval")
                idle = [cycle for cycle in self._cycles.under_way() if cycle.cycle not in self._workers]
                going = [cycle for cycle in idle if self._unpause(cycle)]
            for cycle in going:
                worker = self._workers[cycle.cycle] = _Worker(partial(self._work, cycle.cycle))
                worker.thread.start()
        return min([LONGEST_DELAY, *(moment - now for moment in due.values() if moment > now)])

    def _unpause(self, cycle: Cycle) -> bool:
        if cycle.status == "paused" and cycle.run:
            if self._store.runs.get(cycle.run).status == "paused":
                return False
            self._cycles.update(cycle.cycle, status="running", reason="")
        return True

    def _work(self, number: int, task: OperationContext) -> None:
        stored = False
        try:
            self._run_cycle(number, task)
            self._cycles.forget_tries(number)
            stored = True
        except NotFoundError:
            log.info("Cycle %d went with its archetype.", number)
        except Exception:
            log.exception("Cycle %d could not be stored", number)
        with self._lock:
            del self._workers[number]
        # Its run may have been resumed as it left. A failure to store is tried again only after a delay.
        if stored:
            self._wake.set()

    def _run_cycle(self, number: int, task: OperationContext) -> None:
        cycle = self._cycles.get(number)
        reached = len(cycle.steps) * _STEPS_IN_A_RUN + (self._store.runs.get(cycle.run).step if cycle.run else 0)
        if self._cycles.count_try(number, reached) > MOST_CRASHES:
            reason = f"The engine crashed {MOST_CRASHES} times at this point. logs/engine.log in its home may say why."
            self._record(cycle, StepOutcome(reason, ends="failed"))
        while (cycle := self._cycles.get(number)).status == "running" and not self._closed:
            try:
                self._record(cycle, self._attempt(cycle, task))
            except RunPausedError as pause:
                with self._store.database.transaction():
                    if not self._cycles.get(number).cancelling:
                        self._cycles.update(number, status="paused", reason=str(pause))
            except CancelledError:
                # Either the engine is stopping, or the next pass finds the cycle cancelled.
                pass
            # A step may have stopped its own threads this way. A real stop is in the flags, which are read next.
            task.stop.clear()

    def _attempt(self, cycle: Cycle, task: OperationContext) -> StepOutcome:
        try:
            return self.steps.take(cycle, task)
        except Exception as error:
            asked = isinstance(error, CancelledError) and (self._closed or self._cycles.get(cycle.cycle).cancelling)
            if asked or isinstance(error, RunPausedError):
                raise
            if not isinstance(error, GreenroomError):
                log.exception("Cycle %d failed", cycle.cycle)
                self._on_error(error)
            return StepOutcome(str(explain(error)), ends="failed")

    def _record(self, before: Cycle, outcome: StepOutcome) -> None:
        with self._store.database.transaction():
            cycle, now = self._cycles.get(before.cycle), time.time()
            if outcome.ends == "not_ready" and cycle.forced != before.forced:
                return
            step = CycleStep(
                name=STEPS[len(cycle.steps)],
                outcome="skipped" if outcome.skipped else "done" if outcome.ends in (None, "deployed") else "stopped",
                reason=outcome.reason,
                warnings=list(outcome.warnings),
                finished_at=now,
            )
            end = {"status": outcome.ends, "reason": outcome.reason, "finished_at": now} if outcome.ends else {}
            self._cycles.update(cycle.cycle, steps=[*cycle.steps, step], **outcome.learned, **end)
            if outcome.ends and (outcome.ends, cycle.trigger) != ("not_ready", "interval"):
                self._store.events.note("cycle", f"Cycle {cycle.cycle} of {cycle.archetype} ended. {outcome.reason}")
