"""Has torchrun or Ray train a stage, and watches over it."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ...hardware.system import CPU
from ...inference import failed_trials
from ...schema.errors import GreenroomError, TooLargeError
from ...schema.training import Run
from ...schema.units import MB, format_bytes, plural
from ..assignment import Assignment
from ..company import Company, company_for
from ..control import Control, HaltedError
from ..preparation import Prepared
from ..progress import Recorder
from ..workshop import Workshop
from . import link, tether
from .desk import Desk
from .kernels import choose_liger
from .orders import Brief, Files, files_in, read_files

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 15
_MOST_PLUGIN_BYTES = 100 * MB
_WORKERS_SETTINGS = {"device", "dtype", "tuned_path", "trusted_models", "max_batch_size", "prefix_cache_gb"}


@dataclass
class Foreman:
    shop: Workshop
    run: Run
    prepared: Prepared
    control: Control
    devices: list[str]
    """For each worker on this machine."""
    liger_failure: str | None = None

    def train(self, number: int, start: Path | None, folder: Path, out: Path) -> bool:
        shop, run = self.shop, self.run
        recorder = Recorder(shop.store.runs, run, number)
        company = company_for(shop, run, self.prepared.stages[number - 1].layout)
        folder.mkdir(parents=True, exist_ok=True)
        output = folder / "workers.log"
        with contextlib.ExitStack() as held:
            scratch = held.enter_context(shop.store.staging.folder())
            brief = self._brief(number, start, folder, scratch, company)
            desk = Desk(brief, self.control, recorder, scratch / "snapshots", out)
            others = {"consultant": company.consultant, "judge": company.judge} if company else {}
            board = link.Switchboard({"desk": desk, "recorder": recorder, **others})
            for closing in (board.close, desk.close, *([company.task.stop.set] if company else [])):
                held.callback(closing)
            shop.router.in_training[run.archetype] = desk.route
            held.callback(shop.router.in_training.pop, run.archetype, None)
            module, arguments, environment = self._command(brief, scratch)
            workers = plural(run.recipe.team, "worker")
            recorder.log(f"Starting {workers} with {run.recipe.launcher}. Their output goes to {output}.")
            environment[link.VARIABLE] = board.address
            held.callback(self._forget_interrupted_trials, time.time())
            process = held.enter_context(tether.tethered(f"{__package__}.{module}", arguments, environment, output))
            self._watch(process, desk)
        if desk.is_patching:
            self.liger_failure = str(desk.failure or "its process died")
            recorder.log(f"Liger is dropped, as {self.liger_failure}. The worker starts again.")
            return self.train(number, start, folder, out)
        if desk.finished is None:
            raise desk.failure or GreenroomError(
                f"The workers were lost more often than max_restarts allows, or {run.recipe.launcher} itself was. "
                f"See {output}, then resume the run."
            )
        if not desk.finished:
            self.control.task.check()
            # The workers pause by themselves at a cap.
            self.control.halt_as = self.control.halt_as or "paused"
        return desk.finished

    def _forget_interrupted_trials(self, since: float) -> None:
        """A halt kills workers that have no weights yet, and would look like a crash of the kernels on trial."""
        if self.control.halt_as or self.control.task.stop.is_set():
            failed_trials.forget_interrupted(since)

    def _watch(self, process: "subprocess.Popen[bytes]", desk: Desk) -> None:
        while process.poll() is None and desk.failure is None and desk.finished is None:
            self.control.task.stop.wait(_POLL_SECONDS)
            self.control.task.check()
            if self.control.halt_as and not desk.has_weights:
                raise HaltedError
        if desk.finished is not None:
            # Ray records that its run has ended.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PARTING_SECONDS)

    def _brief(self, number: int, start: Path | None, folder: Path, scratch: Path, company: Company | None) -> Brief:
        store, recipe = self.shop.store, self.run.recipe
        settings, plugins = store.settings.current.model_dump(include=_WORKERS_SETTINGS), []
        storage = str(folder)
        if recipe.trains_here:
            settings["plugin_folders"] = list(map(str, store.plugins.folders()))
            settings["available_vram_gb"] = store.settings.current.available_vram_gb
        else:
            plugins = self._plugins() if company else []
            if recipe.storage_path:
                storage = f"{recipe.storage_path.rstrip('/')}/{self.run.unique_name}/stage-{number}"
        buffer = (company.buffer_folder or folder / "buffer") if company else None
        return Brief(
            Assignment.of(self.run, self.prepared, number),
            settings,
            read_files(start, "adapter_*") if start else None,
            company is not None,
            plugins,
            storage,
            scratch if recipe.trains_here else None,
            buffer if recipe.trains_here else None,
            choose_liger(recipe, self.devices, self.liger_failure),
        )

    def _plugins(self) -> list[Files]:
        """With whatever lies beside them, which they may import or read."""
        folders = self.shop.store.plugins.folders()
        files = [file for folder in folders for file in files_in(folder, "**/*")]
        size = sum(file.stat().st_size for file in files)
        amount = f"{plural(len(files), 'file')} of {format_bytes(size)} in {self.shop.store.plugins}"
        if size > _MOST_PLUGIN_BYTES:
            raise TooLargeError(f"The plug-ins travel with the job, and there are {amount}. Move the large ones out.")
        if files:
            self.shop.store.runs.log(self.run.run, f"The cluster is sent the {amount}.")
        return [read_files(folder, "**/*") for folder in folders]

    def _command(self, brief: Brief, scratch: Path) -> tuple[str, list[str], dict[str, str]]:
        recipe, settings = self.run.recipe, self.shop.store.settings.current
        counts = [str(recipe.team), str(recipe.max_restarts)]
        if recipe.launcher == "ray":
            return (
                "ray_driver",
                [
                    *counts,
                    str(settings.ray_address),
                    brief.storage,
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
