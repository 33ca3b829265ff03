"""From a name to weights that are leased and ready to generate."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from ...common.errors import ConflictError, GreenroomError, NotFoundError
from ...common.operation import OperationContext
from ...common.units import GB
from ...data.rendering import Renderer
from ...kernels import BLOCK_SIZE
from ...models import runtime
from ...models.bases import Base, Bases
from ...models.loaded import LoadedAdapter, LoadedModel
from ...models.memory import estimate
from ...models.pool import ModelPool
from ...schema.backends import LOCAL
from ...schema.names import TRAINING, Target
from ...schema.settings import Settings
from ...store.store import Store
from ..inference_priority import InferencePriority
from ..resolve import ResolvedModel, resolve

if TYPE_CHECKING:
    from ...inference.engine import LLMEngine

_MAX_BATCH_SIZE = 256
"""Memory is the real limit. Beyond this many rows a step's time grows as fast as they do."""
_MODEST_CONCURRENCY = 32
"""More gains nothing on a processor, and would crowd someone else's server."""


class LocalBackend:
    def __init__(self, store: Store, bases: Bases, pool: ModelPool, on_error: Callable[[BaseException], None]) -> None:
        self._store = store
        self._bases = bases
        self._pool = pool
        self._on_error = on_error
        self._engines: dict[LoadedModel, LLMEngine] = {}
        self.tokens_generated = 0
        self.in_training: Mapping[str, Callable[[], ResolvedModel]] = {}
        self.priority = InferencePriority()

    def settings(self) -> Settings:
        return self._store.settings.current

    def serve_training(self, name: str, newest: Callable[[], ResolvedModel] | None) -> None:
        """Answer for NAME@training with what `newest` returns or, given None, stop. For the trainer's thread."""
        others = {other: route for other, route in self.in_training.items() if other != name}
        self.in_training = others | {name: newest} if newest else others

    def resolve(self, target: Target) -> ResolvedModel:
        if target.version != TRAINING:
            return resolve(self._store, target)
        if newest := self.in_training.get(target.name):
            return newest()
        self._store.archetypes.get(target.name)
        run = next((run for run in self._store.runs.all() if run.archetype == target.name), None)
        if run and run.active:
            raise ConflictError(f"Run {run.run} of {target.name} is {run.status}. Ask again when it is training.")
        made = f"{target.name}@{run.version}" if run and run.version else target.name
        state = f" Run {run.run} is {run.status}." if run else ""
        raise NotFoundError(f"{target.name} is not training.{state} Start or resume a run, or talk to {made}.")

    def concurrency(self, *targets: str) -> int:
        """Return how many requests background work should have under way with these archetypes."""
        if setting := self.settings().max_batch_size:
            return setting
        try:
            firsts = {self._store.archetypes.backends(Target.parse(target).name)[0] for target in targets}
        except GreenroomError:
            return _MODEST_CONCURRENCY
        on_gpu = firsts == {LOCAL} and self._pool.devices.gpu_free() is not None
        return _MAX_BATCH_SIZE if on_gpu else _MODEST_CONCURRENCY

    def drop(self, stage: LoadedModel) -> None:
        if engine := self._engines.pop(stage, None):
            engine.close()

    def close(self) -> None:
        for stage in list(self._engines):
            self.drop(stage)

    def engine(self, stage: LoadedModel, base: Base, task: OperationContext) -> "LLMEngine":
        """Return a leased base's engine, choosing its runner at the first call."""
        if stage not in self._engines:
            with stage.seating.turn(task):
                if stage not in self._engines:
                    self._engines[stage] = self._new_engine(stage, base, task)
        return self._engines[stage]

    def _new_engine(self, stage: LoadedModel, base: Base, task: OperationContext) -> "LLMEngine":
        with runtime.importing():
            from ...inference.engine import LLMEngine, Resources
            from ...inference.runners.select import select_runner
        label, selection = stage.key.label, select_runner(stage.weights, task)
        for warning in selection.warnings:
            self._store.feed.note("warning", f"{label} answers more slowly than it could: {warning}.")
        self._pool.add_to_base(stage, selection.main.reserved_bytes)
        resources = Resources(
            base.folder.shape.cache_bytes(BLOCK_SIZE, stage.weights.dtype.itemsize),
            partial(self._pool.allowance, stage, (f"The KV cache of {label}", f"The prompt cache of {label}")),
            lambda: int(self.settings().prefix_cache_gb * GB),
            lambda: self.settings().max_batch_size or _MAX_BATCH_SIZE,
            partial(self._others_running, stage),
        )
        return LLMEngine(selection, resources, self._on_error)

    def _others_running(self, stage: LoadedModel) -> bool:
        engines = self._engines.copy().items()
        return any(
            engine.will_free_memory for other, engine in engines if other is not stage and other.ledger is stage.ledger
        )

    def prepare(self, route: ResolvedModel, task: OperationContext) -> tuple[Base, Renderer]:
        base = estimate.obtain(self._bases, self._pool, route.spec, task)
        if not runtime.libraries_loaded():
            task.report("Starting PyTorch")
        return base, self._bases.renderer(base, route.template)

    @contextlib.contextmanager
    def seat(
        self, route: ResolvedModel, base: Base, tokens: int, task: OperationContext, *, brief: bool = False
    ) -> Iterator[tuple[LoadedAdapter, "LLMEngine"]]:
        """Lease a route, ready to generate. A base is loaded only if a cache of `tokens` fits beside it.

        Others wait for a `brief` lease, which must therefore end without waiting for another.
        """
        cache = partial(base.folder.shape.cache_bytes, tokens)
        with self._pool.lease(base, route.role, cache, task, brief=brief) as resident:
            # Its weights are the job's, so it has nothing to keep loaded.
            resident.retired |= route.snapshot is not None
            yield resident, self.engine(resident.stage, base, task)


def stop_tokens(renderer: Renderer, stage: LoadedModel) -> frozenset[int]:
    return stop_tokens_with(renderer, stage.weights.model.generation_config.eos_token_id)


def stop_tokens_with(renderer: Renderer, declared: int | list[int] | None) -> frozenset[int]:
    """The template's and the tokenizer's, and those that the model's own configuration declares."""
    tokens = [renderer.end_of_turn, renderer.tokenizer.eos_token_id]
    tokens += declared if isinstance(declared, list) else [declared]
    return frozenset(token for token in tokens if token is not None)
