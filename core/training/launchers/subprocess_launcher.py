"""Has torchrun or Ray train a stage, and watches over it."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import GreenroomError, TooLargeError
from ...common.units import MB, format_bytes, plural
from ...hardware.system import CPU
from ...inference import failed_trials
from ...schema.training import Run
from ..control import Control, HaltedError
from ..metrics import MetricsLogger
from ..planning.preparation import Prepared
from ..rollout_context import RolloutContext, rollout_context_for
from ..services import TrainingServices
from ..stage_spec import StageSpec
from . import process_guard, rpc
from .coordinator import WorkerCoordinator
from .liger import choose_liger
from .messages import Files, WorkerSpec, files_in, read_files

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 15
_MOST_PLUGIN_BYTES = 100 * MB
_WORKERS_SETTINGS = {"device", "dtype", "tuned_path", "trusted_models", "max_batch_size", "prefix_cache_gb"}


@dataclass
class SubprocessLauncher:
    services: TrainingServices
    run: Run
    prepared: Prepared
    control: Control
    devices: list[str]
    """For each worker on this machine."""
    liger_failure: str | None = None

    def train(self, number: int, start: Path | None, folder: Path, out: Path) -> bool:
        services, run = self.services, self.run
        logger = MetricsLogger(services.store.runs, run, number)
        rollout_context = rollout_context_for(services, run, self.prepared.stages[number - 1].stage_plan)
        folder.mkdir(parents=True, exist_ok=True)
        output = folder / "workers.log"
        with contextlib.ExitStack() as held:
            scratch = held.enter_context(services.store.staging.folder())
            worker_spec = self._worker_spec(number, start, folder, scratch, rollout_context)
            coordinator = WorkerCoordinator(worker_spec, self.control, logger, scratch / "snapshots", out)
            others = (
                {"aux_client": rollout_context.aux_client, "judge": rollout_context.judge} if rollout_context else {}
            )
            board = rpc.RpcServer({"coordinator": coordinator, "logger": logger, **others})
            for closing in (
                board.close,
                coordinator.close,
                *([rollout_context.task.stop.set] if rollout_context else []),
            ):
                held.callback(closing)
            services.local_backend.in_training[run.archetype] = coordinator.route
            held.callback(services.local_backend.in_training.pop, run.archetype, None)
            module, arguments, environment = self._command(worker_spec, scratch)
            workers = plural(run.recipe.team, "worker")
            logger.log(f"Starting {workers} with {run.recipe.launcher}. Their output goes to {output}.")
            environment[rpc.VARIABLE] = board.address
            held.callback(self._forget_interrupted_trials, time.time())
            process = held.enter_context(
                process_guard.guarded_process(f"{__package__}.{module}", arguments, environment, output)
            )
            self._watch(process, coordinator)
        if coordinator.is_patching:
            self.liger_failure = str(coordinator.failure or "its process died")
            logger.log(f"Liger is dropped, as {self.liger_failure}. The worker starts again.")
            return self.train(number, start, folder, out)
        if coordinator.finished is None:
            raise coordinator.failure or GreenroomError(
                f"The workers were lost more often than max_restarts allows, or {run.recipe.launcher} itself was. "
                f"See {output}, then resume the run."
            )
        if not coordinator.finished:
            self.control.task.check()
            # The workers pause by themselves at a cap.
            self.control.halt_as = self.control.halt_as or "paused"
        return coordinator.finished

    def _forget_interrupted_trials(self, since: float) -> None:
        """A halt kills workers that have no weights yet, and would look like a crash of the kernels on trial."""
        if self.control.halt_as or self.control.task.stop.is_set():
            failed_trials.forget_interrupted(since)

    def _watch(self, process: "subprocess.Popen[bytes]", coordinator: WorkerCoordinator) -> None:
        while process.poll() is None and coordinator.failure is None and coordinator.finished is None:
            self.control.task.stop.wait(_POLL_SECONDS)
            self.control.task.check()
            if self.control.halt_as and not coordinator.has_weights:
                raise HaltedError
        if coordinator.finished is not None:
            # Ray records that its run has ended.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PARTING_SECONDS)

    def _worker_spec(
        self, number: int, start: Path | None, folder: Path, scratch: Path, rollout_context: RolloutContext | None
    ) -> WorkerSpec:
        store, recipe = self.services.store, self.run.recipe
        settings, plugins = store.settings.current.model_dump(include=_WORKERS_SETTINGS), []
        storage = str(folder)
        if recipe.trains_here:
            settings["plugin_folders"] = list(map(str, store.plugins.folders()))
            settings["available_vram_gb"] = store.settings.current.available_vram_gb
        else:
            plugins = self._plugins() if rollout_context else []
            if recipe.storage_path:
                storage = f"{recipe.storage_path.rstrip('/')}/{self.run.unique_name}/stage-{number}"
        buffer = (rollout_context.buffer_folder or folder / "buffer") if rollout_context else None
        return WorkerSpec(
            StageSpec.of(self.run, self.prepared, number),
            settings,
            read_files(start, "adapter_*") if start else None,
            rollout_context is not None,
            plugins,
            storage,
            scratch if recipe.trains_here else None,
            buffer if recipe.trains_here else None,
            choose_liger(recipe, self.devices, self.liger_failure),
        )

    def _plugins(self) -> list[Files]:
        """With whatever lies beside them, which they may import or read."""
        folders = self.services.store.plugins.folders()
        files = [file for folder in folders for file in files_in(folder, "**/*")]
        size = sum(file.stat().st_size for file in files)
        amount = f"{plural(len(files), 'file')} of {format_bytes(size)} in {self.services.store.plugins}"
        if size > _MOST_PLUGIN_BYTES:
            raise TooLargeError(f"The plug-ins travel with the job, and there are {amount}. Move the large ones out.")
        if files:
            self.services.store.runs.log(self.run.run, f"The cluster is sent the {amount}.")
        return [read_files(folder, "**/*") for folder in folders]

    def _command(self, worker_spec: WorkerSpec, scratch: Path) -> tuple[str, list[str], dict[str, str]]:
        recipe, settings = self.run.recipe, self.services.store.settings.current
        counts = [str(recipe.team), str(recipe.max_restarts)]
        if recipe.launcher == "ray":
            return (
                "ray_driver",
                [
                    *counts,
                    str(settings.ray_address),
                    worker_spec.storage,
                    "given" if recipe.storage_path else "own",
                    settings.device,
                ],
                {},
            )
        loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
        defaults = (
            {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2 // recipe.team))} if recipe.team > 1 else {}
        )
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
        environment = {name: value for name, value in defaults.items() if name not in os.environ}
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(device for device in self.devices if device != CPU)
        return "torchrun", [*counts, str(scratch)], environment
