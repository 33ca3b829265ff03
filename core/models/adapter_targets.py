"""Choose the layers that a new adapter changes. The check before a run and the job both ask here."""

from collections.abc import Sequence
from typing import Any

from ..common.errors import InvalidInputError, did_you_mean
from .layers import dense_projections


def target_layers(model: Any, names: Sequence[str]) -> list[str]:
    """Return the dense projections whose names end in one of `names`, or all of them if there are none."""
    layers = list(dense_projections(model))
    kinds = sorted({path.rpartition(".")[2] for path in layers})
    # PEFT says nothing of a misspelt name so long as another matches.
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in layers):
            raise InvalidInputError(
                f"lora_target_modules names '{name}', which this model has no trainable layer called."
                f"{did_you_mean(name, kinds)} It has: {', '.join(kinds)}."
            )
    return [path for path in layers if not names or f".{path}".endswith(tuple(f".{name}" for name in names))]
