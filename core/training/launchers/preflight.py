"""What a launcher needs, found out before a run starts."""

import importlib.util
from collections.abc import Iterator

from ...common.errors import InvalidInputError
from ...common.extras import missing_extra
from ...common.units import MB, format_bytes, plural
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.training import Finding
from ..findings import refusal, warning
from ..services import TrainingServices
from .liger import why_not

_PROCESS_BYTES = 700 * MB
"""A CUDA context, or on the processor the libraries."""


def with_workers(services: TrainingServices, recipe: Recipe) -> Recipe:
    """Settled when a run is queued, since the steps depend on it."""
    if recipe.launcher != "torchrun":
        return recipe
    gpus = sum(reading.kind == "gpu" for reading in services.pool.devices.roomiest_first())
    if gpus and recipe.team > gpus:
        raise InvalidInputError(
            f"Each of {recipe.team} workers needs a GPU, and Greenroom can use {plural(gpus, 'GPU')}. Lower workers."
        )
    return recipe.model_copy(update={"workers": recipe.workers or gpus or 1})


def worker_bytes(working: MemoryEstimate) -> MemoryEstimate:
    return lambda width: working(width) + _PROCESS_BYTES


def fit_apart(
    services: TrainingServices, what: str, recipe: Recipe, working: MemoryEstimate, guests: MemoryEstimate
) -> Fit:
    """`working` is for one worker, with its own copy of the base. `guests` answer in the engine."""
    if recipe.trains_here:
        each = worker_bytes(working)
        return services.pool.fit_workers(what, lambda width: each(width) + guests(width) // recipe.team, recipe.team)
    size = worker_bytes(working)(2)
    reason = f"Each worker needs about {format_bytes(size)}. None of it is on this machine, so that is not checked."
    if recipe.launcher == "tinker":
        size, reason = 0, "Tinker trains it, so it takes none of this machine's memory."
    if here := guests(2):
        reason += f" The models that it asks take about {format_bytes(here)} here."
    return Fit(
        fits=True,
        device=recipe.launcher,
        weight_bytes=0,
        working_bytes=size,
        needed_bytes=0,
        free_bytes=0,
        evicts=[],
        reason=reason,
    )


def launch_findings(services: TrainingServices, recipe: Recipe) -> Iterator[Finding]:
    if recipe.team > 1 and recipe.plays and recipe.task_selector == "signal":
        message = "The task selector signal needs every score in one place, and each worker has its own explorer."
        yield refusal("launcher", message, "Set task_selector to shuffle, or workers to 1.")
    if recipe.launcher == "torchrun" and recipe.kernels == "liger" and (reason := why_not(recipe)):
        fix = str(missing_extra("It", "liger")) if "not installed" in reason else ""
        yield warning("kernels", f"Liger will be off, as {reason}.", fix)
    if recipe.launcher == "ray":
        if importlib.util.find_spec("ray") is None:
            yield refusal("missing_extra", str(missing_extra("The launcher ray", "ray")), "")
        if not services.store.settings.current.ray_address:
            fix = "Run `greenroom settings set ray_address ray://HOST:10001`."
            yield refusal("launcher", "The launcher ray needs a cluster, and Greenroom starts none.", fix)
