"""Judges and characters that answer on this machine. A run loads them first, and keeps them."""

from collections.abc import Iterable

from ...common.errors import GreenroomError
from ...models.bases import BaseSpec
from ...models.pool import MemoryEstimate
from ...schema.backends import LOCAL
from ...schema.names import Target
from ...serving.resolve import ResolvedModel, resolve
from ..services import TrainingServices

_CACHED_TOKENS = 4096


def local_routes(services: TrainingServices, models: Iterable[str]) -> list[ResolvedModel]:
    """One that cannot be found is left to the budget's check, which names it."""
    routes = []
    for target in map(Target.parse, dict.fromkeys(models)):
        try:
            if services.store.archetypes.backends(target.name)[0] == LOCAL:
                routes.append(resolve(services.store, target))
        except GreenroomError:
            continue
    return routes


def aux_model_bytes(services: TrainingServices, models: Iterable[str], host: BaseSpec | None) -> MemoryEstimate:
    """Of their bases, but for the one that the run shares.

    With several devices they may well go elsewhere, and are not counted.
    """
    specs = {
        route.spec[:2]: route.spec for route in local_routes(services, models) if not host or route.spec[:2] != host[:2]
    }
    alone = len(services.pool.devices.roomiest_first()) == 1
    shapes = [(services.bases.shape(spec), spec.quantization) for spec in specs.values() if alone]
    return lambda width: sum(s.weight_bytes(bits, width) + s.cache_bytes(_CACHED_TOKENS, width) for s, bits in shapes)
