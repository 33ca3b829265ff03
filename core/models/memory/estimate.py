"""Estimate what the catalogue's models, or any other, would take on this machine."""

import math
from functools import partial
from pathlib import Path
from typing import get_args

from ...common.errors import DoesNotFitError
from ...common.operation import OperationContext
from ...hardware.system import has_fast_bf16
from ...schema.models import Catalogue, CatalogueModel, EstimateRequest, Fit, Quantization
from ...schema.recipe import Recipe
from ...schema.settings import Settings
from ...store.tables.versions import WEIGHTS
from .. import catalogue
from ..adapter_names import changes_experts
from ..architectures import expects_kernels
from ..bases import Base, Bases, BaseSpec
from ..folder import tensor_shapes
from ..pool import MemoryEstimate, ModelPool
from .dims import BYTES_PER_TRAINED_WEIGHT, ModelDims, float_bytes

USUAL_CONTEXT = 2048


def list_catalogue(bases: Bases, pool: ModelPool, settings: Settings) -> Catalogue:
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
                download_bytes=entry.download_bytes,
                weight_bytes={bits: entry.shape.weight_bytes(bits, width) for bits in get_args(Quantization)},
            )
            for entry in catalogue.entries().values()
        ],
        suggestion=catalogue.suggest(budget, memory, device.kind == "gpu"),
        default_model=settings.base_model or catalogue.tiers()[settings.model_tier],
        default_quantization=settings.model_quantization,
    )


def fit(
    bases: Bases, pool: ModelPool, what: str, spec: BaseSpec, working: MemoryEstimate, *, whole: bool = False
) -> Fit:
    base = bases.find(spec)
    return pool.fit(what, base.key if base else None, bases.shape(spec), spec.quantization, working, whole=whole)


def with_unpacking(
    pool: ModelPool,
    settings: Settings,
    base: Base | None,
    shape: ModelDims,
    quantization: Quantization,
    job: MemoryEstimate,
) -> MemoryEstimate:
    """Add to a job's memory its own copy of the 4-bit layers, on a processor that packs them for serving.

    A mixture's experts are never packed.
    """
    may_pack = quantization == "4bit" and has_fast_bf16() and settings.dtype in ("auto", "bfloat16")
    # The kernels read the trainer's layout. A base that is not downloaded is not yet known to suit them.
    has_kernels = settings.tuned_path and base is not None and expects_kernels(base.folder.config)
    packs = may_pack and not has_kernels and pool.devices.roomiest_first()[0].kind == "cpu"
    return lambda width: job(width) + (shape.quantizable // 2 if packs else 0)


def expert_lora_bytes(adapter: Path | None) -> int:
    """Return what it takes to train an adapter's weights on experts, which `ModelDims.job_bytes` does not count."""
    shapes = tensor_shapes(adapter / WEIGHTS) if adapter else {}
    return BYTES_PER_TRAINED_WEIGHT * sum(math.prod(shape) for name, shape in shapes.items() if changes_experts([name]))


def with_expert_lora(shape: ModelDims, quantization: Quantization, lora: int, job: MemoryEstimate) -> MemoryEstimate:
    """Add to a job's memory the `lora` bytes of an adapter on experts and, if there are any, the experts in floats."""
    floats = shape.experts if lora and quantization == "4bit" else 0
    return lambda width: job(width) + lora + floats * width


def chat_fit(pool: ModelPool, spec: BaseSpec, base: Base | None, shape: ModelDims, batch: int = 1) -> Fit:
    """Say whether a base fits with `batch` conversations that fill its context length, or the usual one."""
    tokens, key = spec.context_length or min(USUAL_CONTEXT, shape.context), base.key if base else None
    working = partial(shape.sequence_bytes, tokens, sequences=batch)
    return pool.fit(spec.model, key, shape, spec.quantization, working, whole=False)


def training_fit(
    pool: ModelPool, settings: Settings, spec: BaseSpec, base: Base | None, shape: ModelDims, batch: int = 1
) -> Fit:
    """Say whether a base fits with the smallest LoRA run on `batch` such rows at a time."""
    tokens, key = spec.context_length or min(USUAL_CONTEXT, shape.context), base.key if base else None

    def least_job(width: int) -> int:
        return shape.job_bytes(rank=Recipe().lora_r, tokens=tokens * batch, width=width, checkpointing=True)

    job = with_unpacking(pool, settings, base, shape, spec.quantization, least_job)
    return pool.fit(f"Training {spec.model}", key, shape, spec.quantization, job, whole=True)


def estimate(bases: Bases, pool: ModelPool, settings: Settings, request: EstimateRequest) -> Fit:
    """Estimate from a model's own configuration, or raise with why it cannot be a base."""
    quantization = request.quantization or settings.model_quantization
    spec = BaseSpec(bases.identify(request.model), quantization, context_length=request.context_length)
    shape, base = bases.shape(spec, to_chat=True), bases.find(spec)
    if request.training:
        return training_fit(pool, settings, spec, base, shape, request.batch)
    return chat_fit(pool, spec, base, shape, request.batch)


def obtain(bases: Bases, pool: ModelPool, spec: BaseSpec, task: OperationContext) -> Base:
    """Return a base, downloading it if need be, unless it could never be loaded."""
    if base := bases.find(spec):
        return base
    if not (verdict := fit(bases, pool, spec.model, spec, lambda _: 0)).fits:
        raise DoesNotFitError(f"{verdict.reason} Nothing was downloaded or evicted.")
    return bases.fetch(spec, task)
