"""The models that Greenroom offers, and which of them suits a machine."""

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from ..common.units import GB, format_bytes
from ..schema.models import Suggestion, Tier
from .memory.dims import ModelDims

YARN_FACTOR = 4
_ROOM_FOR_TRAINING = 0.5


@dataclass(frozen=True)
class CatalogueEntry:
    model: str
    description: str
    shape: ModelDims
    download_bytes: int
    tier: Tier | None = None
    gated: bool = False
    yarn_from: int | None = None

    @property
    def max_context(self) -> int:
        return self.yarn_from * YARN_FACTOR if self.yarn_from else self.shape.context


def _entry(item: dict[str, Any]) -> CatalogueEntry:
    item["shape"] = ModelDims(**item.pop("counted")) if "counted" in item else ModelDims.from_config(item["shape"])
    item.setdefault("download_bytes", item["shape"].weight_bytes("none", 2))
    return CatalogueEntry(**item)


@functools.cache
def entries() -> dict[str, CatalogueEntry]:
    """Return the catalogue by model id: the starters and the tiers, smallest first, and then the other families."""
    text = (resources.files("greenroom.resources") / "catalogue.toml").read_text(encoding="utf-8")
    listed = map(_entry, tomllib.loads(text)["models"])
    return {entry.model: entry for entry in listed}


def tiers() -> dict[str, str]:
    return {entry.tier: entry.model for entry in entries().values() if entry.tier}


def resident_models(memory: int) -> int:
    # Rounded, since a 16 GB card reports a little under 16.
    return next((count for gigabytes, count in ((16, 4), (12, 3), (8, 2)) if round(memory / GB) >= gigabytes), 1)


def suggest(budget: int, memory: int, on_gpu: bool) -> Suggestion:
    """Choose among the models that take the fastest path, in serving and in training."""
    offered = [entry for entry in entries().values() if entry.shape.is_known_family and not entry.gated]
    roomy = [entry for entry in offered if entry.shape.weight_bytes("4bit", 2) <= budget * _ROOM_FOR_TRAINING]
    if not on_gpu:
        chosen, reason = offered[0], "No GPU is in use, and on a processor only the smallest models train in minutes."
    elif roomy:
        chosen = roomy[-1]
        reason = f"The largest that leaves half of the {format_bytes(budget)} budget for context and training."
    else:
        chosen, reason = offered[0], f"The smallest on offer, as the budget is only {format_bytes(budget)}."
    return Suggestion(model=chosen.model, quantization="4bit", resident_models=resident_models(memory), reason=reason)
