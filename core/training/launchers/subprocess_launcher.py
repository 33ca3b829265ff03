"""What the torchrun and Ray launchers share: start a driver process, serve its workers' calls, and wait for the end."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from ...common.errors import GreenroomError
from ...common.units import MB, plural
from ...inference import failed_trials
from ...models.pool import MemoryEstimate
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ..control import Control, HaltedError
from ..findings import refusal
from ..planning.base import Planner
from ..protocols import Launcher, StageContext
from . import process_guard, rpc
from .coordinator import WorkerCoordinator
from .messages import WorkerSpec, read_files

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 15
_PROCESS_BYTES = 700 * MB
"""A worker's CUDA context or, on the CPU, its libraries."""
_WORKER_SETTINGS = {"device", "dtype", "tuned_path", "trusted_models", "max_batch_size", "prefix_cache_gb"}
_OUTPUT = "workers.log"


def worker_spec(context: StageContext, **more_settings: Any) -> WorkerSpec:
    settings = context.store.settings.current.model_dump(include=_WORKER_SETTINGS) | more_settings
    start = read_files(context.start, "adapter_*") if context.start else None
    return WorkerSpec(context.spec, settings, start, context.rewards is not None, str(context.folder))


class SubprocessLauncher(Launcher):
    driver: ClassVar[str]
    """The module beside this one that starts the workers. Its first arguments are their number and `max_restarts`."""

    def worker_bytes(self, planner: Planner, working: MemoryEstimate) -> MemoryEstimate:
        """Add a worker's own copy of the base, and its process's overhead."""
        quantization = planner.initial.spec.quantization
        return lambda width: working(width) + planner.shape.weight_bytes(quantization, width) + _PROCESS_BYTES

    def preflight_stage(self, planner: Planner, recipe: Recipe) -> Iterator[Finding]:
        if recipe.team > 1 and recipe.plays and recipe.task_selector == "signal":
            message = "The task selector signal needs every score in one place, and each worker has its own explorer."
            yield refusal("launcher", message, "Set task_selector to shuffle, or workers to 1.")

    def run_workers(
        self, context: StageContext, spec: WorkerSpec, arguments: list[str], environment: dict[str, str]
    ) -> WorkerCoordinator:
        """Run the driver until its workers finish or fail. Returns the coordinator, which knows how they ended."""
        run, logger, output = context.spec.run, context.logger, context.folder / _OUTPUT
        context.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            coordinator = WorkerCoordinator(spec, context)
            targets = {
                "logger": logger,
                "aux_client": context.aux_client,
                "judge": context.judge,
                "saved_steps": context.saved_steps,
            }
            server = held.enter_context(contextlib.closing(rpc.RpcServer({"coordinator": coordinator, **targets})))
            held.callback(coordinator.close)
            context.local_backend.serve_training(run.archetype, coordinator.route)
            held.callback(context.local_backend.serve_training, run.archetype, None)
            workers = plural(run.recipe.team, "worker")
            logger.log(f"Starting {workers} with {run.recipe.launcher}. Their output goes to {output}.")
            held.callback(_forget_interrupted_trials, context.control, time.time())
            arguments = [str(run.recipe.team), str(run.recipe.max_restarts), *arguments]
            environment = environment | {rpc.VARIABLE: server.address}
            process = process_guard.guarded_process(f"{__package__}.{self.driver}", arguments, environment, output)
            _wait(held.enter_context(process), coordinator, context.control)
        return coordinator

    def outcome(self, context: StageContext, coordinator: WorkerCoordinator) -> bool:
        """Return whether the workers finished the stage, or raise their failure."""
        if coordinator.finished is None:
            raise coordinator.failure or GreenroomError(
                f"The workers were lost more often than max_restarts allows, or {context.spec.recipe.launcher} itself "
                f"was. See {context.folder / _OUTPUT}, then resume the run."
            )
        if not coordinator.finished:
            context.control.task.check()
            # The workers pause by themselves at a cap.
            context.control.halt_as = context.control.halt_as or "paused"
        return coordinator.finished


def _forget_interrupted_trials(control: Control, since: float) -> None:
    """Keep a halt, which kills workers that have no weights yet, from counting as a crash of the kernels on trial."""
    if control.halt_as or control.task.stop.is_set():
        failed_trials.forget_interrupted(since)


def _wait(process: "subprocess.Popen[bytes]", coordinator: WorkerCoordinator, control: Control) -> None:
    while process.poll() is None and coordinator.failure is None and coordinator.finished is None:
        control.task.stop.wait(_POLL_SECONDS)
        control.task.check()
        if control.halt_as and not coordinator.has_weights:
            raise HaltedError
    if coordinator.finished is not None:
        # Ray records that its run has ended.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
