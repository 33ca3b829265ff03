"""What is on offer, and what it would take on this machine."""

from typing import get_args

from ..hardware.system import has_fast_bf16
from ..schema.errors import DoesNotFitError
from ..schema.models import Catalogue, CatalogueModel, EstimateRequest, Fit, Quantization
from ..schema.settings import Settings
from ..schema.task import Task
from . import catalogue
from .bases import Base, Bases, BaseSpec
from .pool import Pool, Working
from .sizing import Shape, float_bytes

USUAL_CONTEXT = 2048


def list_catalogue(bases: Bases, pool: Pool, settings: Settings) -> Catalogue:
    device = max(pool.devices.read(), key=pool.devices.budget)
    width, budget = float_bytes(settings.dtype, device.id), pool.devices.budget(device)
    memory = budget if settings.available_vram_gb else device.total_bytes or 0
    return Catalogue(
        models=[
            CatalogueModel(
                model=entry.model,
                tier=entry.tier,
                description=entry.description,
                parameters=entry.shape.parameters,
                max_context=entry.max_context,
                gated=entry.gated,
                downloaded=bases.hub.cached(entry.model) is not None,
                download_bytes=entry.shape.weight_bytes("none", 2),
                weight_bytes={bits: entry.shape.weight_bytes(bits, width) for bits in get_args(Quantization)},
            )
            for entry in catalogue.entries().values()
        ],
        suggestion=catalogue.suggest(budget, memory, device.kind == "gpu"),
        default_model=settings.base_model or catalogue.tiers()[settings.model_tier],
        default_quantization=settings.model_quantization,
    )


def fit(bases: Bases, pool: Pool, what: str, spec: BaseSpec, working: Working, *, whole: bool = False) -> Fit:
    base = bases.find(spec)
    return pool.fit(what, base.key if base else None, bases.shape(spec), spec.quantization, working, whole=whole)


def with_unpacking(pool: Pool, shape: Shape, quantization: Quantization, job: Working) -> Working:
    """A job's memory, with its own copy of the 4-bit layers on a processor that packs them for serving."""
    packs = quantization == "4bit" and has_fast_bf16() and pool.devices.roomiest_first()[0].kind == "cpu"
    return lambda width: job(width) + (shape.quantizable // 2 if packs and width == 2 else 0)


def estimate(bases: Bases, pool: Pool, settings: Settings, request: EstimateRequest) -> Fit:
    quantization = request.quantization or settings.model_quantization
    spec = BaseSpec(bases.identify(request.model), quantization, context_length=request.context_length)
    shape = bases.shape(spec)
    tokens = (request.context_length or min(USUAL_CONTEXT, shape.context)) * request.batch
    return fit(bases, pool, spec.model, spec, lambda width: shape.cache_bytes(tokens, width))


def obtain(bases: Bases, pool: Pool, spec: BaseSpec, task: Task) -> Base:
    """The base's files, downloaded if need be; but not gigabytes of a model that could never be loaded."""
    if base := bases.find(spec):
        return base
    if not (verdict := fit(bases, pool, spec.model, spec, lambda _: 0)).fits:
        raise DoesNotFitError(f"{verdict.reason} Nothing was downloaded or evicted.")
    return bases.fetch(spec, task)
