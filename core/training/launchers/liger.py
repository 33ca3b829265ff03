"""Decides whether a torchrun worker tries Liger's kernels, and applies them.

Liger's patches cannot be undone, so the engine never imports it. A failure ends the worker, and another starts without.
"""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from packaging.requirements import Requirement

from ...common.errors import GreenroomError
from ...hardware.system import CPU
from ...models import runtime
from ...schema.recipe import Recipe
from ..control import HaltedError

if TYPE_CHECKING:
    from ..ops.parity import GradientParityCheck

_PACKAGE = "liger-kernel"
_PATCHED = ("torch", "transformers", "trl", "peft")


class Liger(NamedTuple):
    is_tried: bool
    why_not: str | None = None
    """The reason. It is also None where Liger is not an option."""


def choose_liger(recipe: Recipe, devices: Sequence[str], failure: str | None) -> Liger:
    """Decide whether to try Liger. `failure` is how it failed earlier in this run, if it did."""
    if recipe.team > 1 and not recipe.kernels:
        return Liger(False)
    reason = "the recipe says so" if recipe.kernels == "none" else failure or why_not(recipe) or _why_not_on(devices)
    return Liger(not reason, reason)


def why_not(recipe: Recipe) -> str | None:
    """Return why Liger cannot be used, as far as is known before the run."""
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


def apply_liger(model: Any, parity: "GradientParityCheck") -> None:
    """Patch a PEFT model that a trainer has taken. An error's text says why not, and follows 'as'."""
    base_model = model.get_base_model()
    try:
        liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
        if base_model.config.model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
            raise GreenroomError(f"it has no kernels for {base_model.config.model_type} models")
        # Its loss would replace the forward pass that TRL calls.
        liger._apply_liger_kernel_to_instance(model=base_model, fused_linear_cross_entropy=False, cross_entropy=False)
        reason = parity.why_not(parity.plain)
    except (GreenroomError, HaltedError):
        raise
    except (Exception, SystemExit) as error:
        reason = f"it failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    if reason:
        raise GreenroomError(reason)
