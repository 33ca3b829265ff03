"""The `ray` launcher: trains on a Ray cluster, through Ray Train."""

import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from ...common.errors import TooLargeError
from ...common.extras import missing_extra
from ...common.units import MB, format_bytes, plural
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.training import Finding, Run
from ..control import Control
from ..findings import refusal
from ..planning.base import Planner, Prepared
from ..protocols import StageContext, TrainStage
from .messages import Files, files_in, read_files
from .subprocess_launcher import SubprocessLauncher, worker_spec

_MOST_PLUGIN_BYTES = 100 * MB


class RayLauncher(SubprocessLauncher):
    driver = "ray_driver"

    def fit(self, planner: Planner, working: MemoryEstimate) -> Fit:
        size = self.worker_bytes(planner, working)(2)
        needs = f"Each worker needs about {format_bytes(size)}."
        return planner.fit_elsewhere(size, f"{needs} None of it is on this machine, so that is not checked.")

    def preflight_stage(self, planner: Planner, recipe: Recipe) -> Iterator[Finding]:
        yield from super().preflight_stage(planner, recipe)
        if importlib.util.find_spec("ray") is None:
            yield refusal("missing_extra", str(missing_extra("The launcher ray", "ray")), "")
        if not planner.services.store.settings.current.ray_address:
            fix = "Run `greenroom settings set ray_address ray://HOST:10001`."
            yield refusal("launcher", "The launcher ray needs a cluster, and Greenroom starts none.", fix)

    def launch(self, run: Run, prepared: Prepared, control: Control) -> AbstractContextManager[TrainStage]:
        return nullcontext(self._train)

    def _train(self, context: StageContext) -> bool:
        run, settings = context.spec.run, context.store.settings.current
        spec = replace(worker_spec(context), plugins=_plugin_files(context) if context.rewards else [])
        if shared := run.recipe.storage_path:
            spec = replace(spec, storage=f"{shared.rstrip('/')}/{run.unique_name}/stage-{context.spec.number}")
        arguments = [str(settings.ray_address), spec.storage, "given" if shared else "own", settings.device]
        return self.outcome(context, self.run_workers(context, spec, arguments, {}))


def _plugin_files(context: StageContext) -> list[Files]:
    """Read the plug-in folders whole, since a plug-in may import or read what lies beside it."""
    folders = context.store.plugins.folders()
    files = [file for folder in folders for file in files_in(folder, "**/*")]
    size = sum(file.stat().st_size for file in files)
    amount = f"{plural(len(files), 'file')} of {format_bytes(size)} in {context.store.plugins}"
    if size > _MOST_PLUGIN_BYTES:
        raise TooLargeError(f"The plug-ins travel with the job, and there are {amount}. Move the large ones out.")
    if files:
        context.logger.log(f"The cluster is sent the {amount}.")
    return [read_files(folder, "**/*") for folder in folders]
