"""The `torchrun` launcher: trains in worker processes on this machine, each with its own copy of the base."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace

from ...common.errors import InvalidInputError
from ...common.extras import missing_extra
from ...common.units import plural
from ...hardware.system import CPU
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.training import Finding, Run
from ..control import Control
from ..findings import warning
from ..planning.base import Planner, Prepared
from ..protocols import StageContext, TrainStage
from ..services import TrainingServices
from . import liger
from .subprocess_launcher import SubprocessLauncher, worker_spec


class TorchrunLauncher(SubprocessLauncher):
    driver = "torchrun_driver"

    def complete_recipe(self, services: TrainingServices, recipe: Recipe) -> Recipe:
        gpus = sum(reading.kind == "gpu" for reading in services.pool.devices.roomiest_first())
        if gpus and recipe.team > gpus:
            raise InvalidInputError(
                f"Each of {recipe.team} workers needs a GPU, and Greenroom can use {plural(gpus, 'GPU')}. "
                "Lower workers."
            )
        return recipe.model_copy(update={"workers": recipe.workers or gpus or 1})

    def fit(self, planner: Planner, working: MemoryEstimate) -> Fit:
        each, aux, count = self.worker_bytes(planner, working), planner.aux_model_bytes(), planner.initial.recipe.team
        return planner.services.pool.fit_workers(planner.title, lambda width: each(width) + aux(width) // count, count)

    def preflight_stage(self, planner: Planner, recipe: Recipe) -> Iterator[Finding]:
        yield from super().preflight_stage(planner, recipe)
        if recipe.kernels == "liger" and (reason := liger.why_not(recipe)):
            fix = str(missing_extra("It", "liger")) if "not installed" in reason else ""
            yield warning("kernels", f"Liger will be off, as {reason}.", fix)

    @contextlib.contextmanager
    def launch(self, run: Run, prepared: Prepared, control: Control) -> Iterator[TrainStage]:
        planner, plans, liger_failure = prepared.planner, prepared.plans, None
        working = planner.with_copies(lambda width: max(plan.working_with_rollouts(width) for plan in plans))
        needed, label = self.worker_bytes(planner, working), f"Training {run.archetype} (run {run.run})"

        def train(context: StageContext) -> bool:
            nonlocal liger_failure
            store, environment = context.store, _environment(run.recipe.team, devices)
            with store.staging.folder() as scratch:
                spec = worker_spec(
                    context,
                    plugin_folders=list(map(str, store.plugins.folders())),
                    available_vram_gb=store.settings.current.available_vram_gb,
                )
                choice = liger.choose_liger(run.recipe, devices, liger_failure)
                spec = replace(spec, scratch=scratch, buffer_folder=context.buffer_folder, liger=choice)
                coordinator = self.run_workers(context, spec, [str(scratch)], environment)
            if not coordinator.is_patching:
                return self.outcome(context, coordinator)
            liger_failure = str(coordinator.failure or "its process died")
            context.logger.log(f"Liger is dropped, as {liger_failure}. The worker starts again.")
            return train(context)

        with planner.services.pool.set_aside(label, needed, run.recipe.team) as devices:
            yield train


def _environment(workers: int, devices: list[str]) -> dict[str, str]:
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2 // workers))} if workers > 1 else {}
    defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    return environment | {"CUDA_VISIBLE_DEVICES": ",".join(device for device in devices if device != CPU)}
