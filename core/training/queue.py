"""The job queue: runs train one at a time, in a worker thread."""

import logging
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from ..common.errors import CancelledError, ConflictError, DoesNotFitError, InvalidInputError, explain
from ..common.operation import OperationContext
from ..common.units import format_duration
from ..models import runtime
from ..models.memory import estimate
from ..schema.events import Event, RunEvent
from ..schema.sweeps import Sweep, SweepRequest
from ..schema.training import RESUMABLE_STATUSES, Run, RunStatus, TrainingPlan, TrainRequest
from . import sweeps
from .checkpoints import remove_all
from .control import HaltedError
from .findings import raise_first_error
from .job import Job
from .planning.aux_models import aux_model_bytes
from .planning.dry_run import plan_run
from .planning.environment_data import with_data
from .planning.initial_model import InitialModel, find_initial_model
from .planning.teacher import pin_teachers, spec_of
from .protocols import Implementations
from .saved_steps import forget_old
from .services import TrainingServices

log = logging.getLogger(__name__)
STOP_SECONDS = 30
RETRY_SECONDS = 2
T = TypeVar("T")


class JobQueue:
    def __init__(
        self, services: TrainingServices, implementations: Implementations, on_error: Callable[[BaseException], None]
    ) -> None:
        self._implementations = implementations
        self._services = services
        self._store = services.store
        self._runs = services.store.runs
        self._on_error = on_error
        self._changed = threading.Condition()
        self._job: Job | None = None
        self._closed = False
        # Queued ones too: a job should not start merely because some command started the engine.
        for run in self._runs.active():
            self._finish(run.run, "interrupted")
        self._thread = threading.Thread(target=self._work, name="trainer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the queue, giving a running job a while to save a checkpoint."""
        with self._changed:
            self._closed = True
            if self._job:
                self._job.halt("interrupted")
            self._changed.notify()
        self._thread.join(STOP_SECONDS)

    def plan(self, request: TrainRequest) -> TrainingPlan:
        return plan_run(self._services, self._implementations, *self._completed(request), OperationContext())

    def _completed(self, request: TrainRequest) -> tuple[TrainRequest, InitialModel]:
        recipe = self._implementations.launchers[request.recipe.launcher].complete_recipe(
            self._services, request.recipe
        )
        initial = pin_teachers(self._store, find_initial_model(self._store, request.archetype, recipe))
        return with_data(self._services, self._implementations, request, initial)

    def submit(self, request: TrainRequest, *, automatic: bool = False) -> Run:
        fields = self._checked(request)
        with self._changed:
            self._changed.notify()
            return self._runs.add(**fields, automatic=automatic)

    def submit_sweep(self, request: SweepRequest) -> Sweep:
        """Check and queue a sweep's runs. If the same sweep is paused, it is resumed instead."""
        digest = sweeps.digest_of(request)
        if same := next(
            (one for one in self._store.sweeps.all() if (one.request, one.status) == (digest, "paused")), None
        ):
            return self.resume_sweep(same.sweep)
        rate = cache(lambda: self.plan(request).learning_rate or 0)
        planned = [(settings, self._checked(trial)) for settings, trial in sweeps.trials(request, rate)]
        for _, fields in planned:
            if not all(stage.validation_rows or stage.refit for stage in fields["stages"]):
                raise InvalidInputError(
                    "A sweep compares its runs on held-out rows, and these have none. Leave validation_split out, "
                    "or give more rows."
                )
        with self._changed:
            self._changed.notify()
            return sweeps.begin(self._store, request, planned)

    def _checked(self, request: TrainRequest) -> dict[str, Any]:
        """Check a request. Returns the fields of its `Run`."""
        request, initial = self._completed(request)
        assert request.dataset is not None, "an environment has made it, if none was given"
        plan, spec = plan_run(self._services, self._implementations, request, initial, OperationContext()), initial.spec
        raise_first_error(plan.findings)
        # The job's own size is only a guess until the rows are tokenized; the weights' is not.
        teachers = aux_model_bytes(self._services, map(spec_of, initial.teachers.values()), spec)
        weights = estimate.fit(self._services.bases, self._services.pool, request.archetype, spec, teachers, whole=True)
        if initial.recipe.trains_here and not weights.fits and not self._runs.active():
            raise DoesNotFitError(plan.fit.reason)
        last = initial.recipe.in_stages()[-1]
        shares_data = last.data is None and last.map is None and not last.recipe.pulls
        name = self._store.datasets.get(request.dataset).name if request.dataset else plan.stages[-1].dataset_name
        return {
            "name": request.name,
            "archetype": request.archetype,
            "recipe": initial.recipe,
            "dataset": request.dataset,
            "dataset_name": name,
            "map": plan.data.map if shares_data else request.map,
            "base": spec.model,
            "revision": spec.revision,
            "quantization": spec.quantization,
            "context_length": spec.context_length,
            "system_prompt": initial.system_prompt,
            "teachers": initial.teachers,
            "thinking": initial.thinking,
            "stages": plan.stages,
            "total_steps": plan.total_steps,
            "budget": plan.budget,
            "checkpoint_root": self._store.settings.current.checkpoint_root,
            "validation_dataset": request.validation_dataset,
            "skipped_rows": plan.data.skipped_rows,
            "findings": plan.findings,
            "warnings": plan.warnings,
        }

    def pause(self, number: int) -> Run:
        """Pause a run and, if it is in a sweep, the others."""
        with self._changed:
            run = self._stop(number, "paused")
            for other in self._runs_of(run.sweep):
                if other.active and other.run != number:
                    self._stop(other.run, "paused")
            return run

    def cancel(self, number: int) -> Run:
        """Cancel a run. Its sweep, if it has one, goes on without it."""
        with self._changed:
            run = self._stop(number, "cancelled")
            self._advance(run.sweep)
            return run

    def cancel_sweep(self, number: int) -> Sweep:
        with self._changed:
            if not (runs := [run for run in self._runs_of(number) if run.active or run.resumable]):
                raise ConflictError(f"Sweep {number} is {self._store.sweeps.get(number).status} already.")
            for run in runs:
                self._stop(run.run, "cancelled")
            return self._store.sweeps.get(number)

    def _runs_of(self, sweep: int | None) -> list[Run]:
        return [] if sweep is None else [self._runs.get(one.run) for one in self._store.sweeps.get(sweep).runs]

    def _advance(self, sweep: int | None) -> None:
        if sweep is not None:
            sweeps.advance(self._store, sweep)
            self._changed.notify()

    def _stop(self, number: int, status: RunStatus) -> Run:
        with self._changed:
            run = self._runs.get(number)
            if not run.active and not (status == "cancelled" and run.resumable):
                raise ConflictError(f"Run {number} is {run.status}, so it cannot be {status}.")
            if self._job is None or self._job.run.run != number:
                return self._finish(number, status)
            if status == "cancelled":
                self._job.cancel()
            else:
                self._job.halt(status)
            return run

    def resume(self, number: int) -> Run:
        with self._changed:
            run = self._runs.get(number)
            if not run.resumable:
                raise ConflictError(f"Run {number} is {run.status}. Only a paused, interrupted or failed run resumes.")
            if run.sweep:
                self.resume_sweep(run.sweep)
                return self._runs.get(number)
            return self._requeue(run)

    def resume_sweep(self, number: int) -> Sweep:
        with self._changed:
            if not (runs := [run for run in self._runs_of(number) if run.resumable]):
                raise ConflictError(
                    f"Sweep {number} is {self._store.sweeps.get(number).status}, and has nothing to resume."
                )
            for run in runs:
                if not run.awaits_sweep:
                    self._requeue(run)
            self._advance(number)
            return self._store.sweeps.get(number)

    def _requeue(self, run: Run) -> Run:
        self._store.archetypes.get(run.archetype)
        self._changed.notify()
        return self._runs.update(run.run, status="queued", error=None, finished_at=None)

    def wait(self, number: int, task: OperationContext) -> Run:
        self._wait(lambda: [self._runs.get(number)], task)
        return self._runs.get(number)

    def wait_for_sweep(self, number: int, task: OperationContext) -> Sweep:
        self._wait(partial(self._runs_of, number), task)
        return self._store.sweeps.get(number)

    def _wait(self, read: Callable[[], list[Run]], task: OperationContext) -> None:
        """Report the progress of some runs until none of them is active."""
        changed, numbers = threading.Event(), {run.run for run in read()}

        def listen(event: Event) -> None:
            if isinstance(event, RunEvent) and event.run.run in numbers:
                changed.set()

        def active() -> Run | None:
            # A sweep's last run pauses and its next ones are queued in one transaction.
            with self._store.database.snapshot():
                return next((run for run in read() if run.active), None)

        with self._store.events.listening(listen):
            while run := active():
                task.report(f"{run.title}: " * (len(numbers) > 1) + _describe(run), run.step, run.total_steps or None)
                while not changed.wait(0.25):
                    task.check()
                task.check()
                changed.clear()

    def _next_job(self) -> Job | None:
        with self._changed:
            self._runs.store_late()
            while not self._closed:
                if queued := self._runs.active():
                    run = queued[0]
                    started = self._runs.update(run.run, status="preparing", started_at=run.started_at or time.time())
                    self._job = Job(self._services, self._implementations, started)
                    return self._job
                self._changed.wait()
        return None

    def _work(self) -> None:
        while job := self._patiently(self._next_job):
            problem = self._attempt(job)
            # After the failure has gone out of scope, as its traceback holds the trainer.
            runtime.release_memory()
            self._patiently(partial(self._end, job, problem))

    def _end(self, job: Job, problem: str | None) -> None:
        with self._changed:
            if job.run.status != "completed":
                status = "failed" if problem else job.control.halt_as or "cancelled"
                try:
                    with self._store.database.transaction():
                        self._finish(job.run.run, status, problem)
                        self._advance(None if job.was_halted else job.run.sweep)
                except Exception:
                    # Or the run would seem to go on for as long as the disk is full.
                    log.exception("The end of run %d could not be stored", job.run.run)
                    self._runs.show_unstored(job.run.run, **self._ending(job.run.run, status, problem))
            self._job = None

    def _patiently(self, write: Callable[[], T]) -> T | None:
        """Retry a write until it works. On a full disk the database cannot be written, and this thread must survive."""
        while True:
            try:
                return write()
            except Exception:
                log.exception("A run's status could not be stored")
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, RETRY_SECONDS):
                    return None

    def _attempt(self, job: Job) -> str | None:
        """Run a job. Returns what went wrong, if anything did."""
        try:
            self._store.events.note("run", f"Run {job.run.run} started, training {job.run.archetype}.")
            job.work()
        except (CancelledError, HaltedError):
            pass
        except Exception as error:
            log.exception("Run %d failed", job.run.run)
            self._on_error(error)
            if runtime.is_out_of_memory(error) and not isinstance(error, DoesNotFitError):
                return "The device ran out of memory. Close other programs, or use a smaller model, and resume the run."
            return str(explain(error))
        return None

    def _finish(self, number: int, status: RunStatus, error: str | None = None) -> Run:
        with self._store.database.transaction():
            hint = " It can be resumed." if status in RESUMABLE_STATUSES else ""
            sentence = f"Run {number} failed: {error}" if error else f"Run {number} was {status}.{hint}"
            if status == "paused" and (run := self._runs.get(number)).awaits_sweep:
                sentence = f"Run {number} waits at step {run.step} for the other runs of sweep {run.sweep}."
            self._runs.log(number, sentence)
            self._store.events.note("run", sentence)
            if status == "cancelled":
                self._store.database.after_commit(partial(remove_all, self._runs.folder(number)))
            ended = self._runs.update(number, **self._ending(number, status, error))
            if status == "cancelled":
                forget_old(self._store, ended.archetype)
            return ended

    def _ending(self, number: int, status: RunStatus, error: str | None) -> dict[str, Any]:
        # A crash leaves the roles as they were.
        roles = self._runs.get(number).exploration
        stopped = roles and roles.model_copy(update={"explorer": "stopped", "trainer": "stopped"})
        if stopped and stopped.atropos:
            stopped.atropos = stopped.atropos.model_copy(update={"waiting_for": None})
        ended = {"eta_seconds": None, "finished_at": time.time(), "exploration": stopped}
        return {"status": status, "error": error, **ended}


def _describe(run: Run) -> str:
    if (queue := run.exploration and run.exploration.atropos) and queue.waiting_for and not queue.groups:
        return f"Training · Atropos: waiting for {queue.waiting_for}"
    if run.status != "training" or run.loss is None:
        return run.status.capitalize()
    figure = f"loss {run.loss:.3f}" if run.reward is None else f"reward {run.reward:.3f}"
    return f"Training · {figure} · {format_duration(run.eta_seconds or 0)} left"
