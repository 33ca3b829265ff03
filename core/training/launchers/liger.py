"""Whether the isolated mode tries Liger's kernels. It is not imported here, as it patches whatever process it is in."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

from packaging.requirements import Requirement

from ...hardware.system import CPU
from ...models import runtime
from ...schema.recipe import Recipe

_PACKAGE = "liger-kernel"
_PATCHED = ("torch", "transformers", "trl", "peft")


class Liger(NamedTuple):
    is_tried: bool
    why_not: str | None = None
    """None too where it is not an option."""


def choose_liger(recipe: Recipe, devices: Sequence[str], failure: str | None) -> Liger:
    """`failure` is how it failed earlier in this run, if it did."""
    if recipe.launcher != "torchrun" or (recipe.team > 1 and not recipe.kernels):
        return Liger(False)
    reason = "the recipe says so" if recipe.kernels == "none" else failure or why_not(recipe) or _why_not_on(devices)
    return Liger(not reason, reason)


def why_not(recipe: Recipe) -> str | None:
    """Say what is known against it before the run."""
    if recipe.team > 1:
        return "it is only for one worker"
    if importlib.util.find_spec("liger_kernel") is None:
        return f"{_PACKAGE} is not installed"
    try:
        wanted = [Requirement(line) for line in importlib.metadata.requires(_PACKAGE) or []]
    except importlib.metadata.PackageNotFoundError:
        wanted = []
    for one in wanted:
        if one.name in _PATCHED and (not one.marker or one.marker.evaluate({"extra": ""})):
            here = importlib.metadata.version(one.name)
            if not one.specifier.contains(here, prereleases=True):
                return f"it does not support {one.name} {here}"
    return None


def _why_not_on(devices: Sequence[str]) -> str | None:
    return "its kernels need a CUDA device" if CPU in devices else runtime.why_no_triton()
