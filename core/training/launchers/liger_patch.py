"""Liger's kernels, put into a worker's model and proved. Never for the engine's own process.

What it patches cannot be undone, so any failure here ends the worker, and the engine starts one without it.
"""

import importlib
from typing import Any

from ...common.errors import GreenroomError
from ..control import HaltedError
from ..ops.parity import GradientParityCheck


def apply_liger(model: Any, parity: GradientParityCheck) -> None:
    """Patch a PEFT model that a trainer has taken. An error's text says why not, and follows 'as'."""
    tree = model.get_base_model()
    try:
        liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
        if tree.config.model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
            raise GreenroomError(f"it has no kernels for {tree.config.model_type} models")
        # Its loss would replace the forward pass that TRL calls.
        liger._apply_liger_kernel_to_instance(model=tree, fused_linear_cross_entropy=False, cross_entropy=False)
        reason = parity.why_not(parity.plain)
    except (GreenroomError, HaltedError):
        raise
    except (Exception, SystemExit) as error:
        reason = f"it failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    if reason:
        raise GreenroomError(reason)
