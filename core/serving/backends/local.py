"""The local backend: it resolves names, leases weights from the pool, and owns an engine for each loaded base."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ...common.errors import ConflictError, GreenroomError, NotFoundError
from ...common.operation import OperationContext
from ...common.units import GB
from ...data.rendering import Renderer
from ...data.template_switches import with_switches
from ...kernels import BLOCK_SIZE
from ...models import runtime
from ...models.bases import Base, Bases
from ...models.loaded import LoadedAdapter, LoadedModel
from ...models.memory import estimate
from ...models.pool import ModelPool
from ...schema.backends import LOCAL, BackendTerms
from ...schema.chat import Reply
from ...schema.names import TRAINING, Target
from ...schema.settings import Settings
from ...schema.status import LoadedArchetype
from ...store.store import Store
from ..inference_priority import InferencePriority
from ..metering import MeteredCall, Tokens
from ..request import GenerationRequest
from ..resolve import ResolvedModel, resolve, resolve_checkpoint
from .base import InferenceBackend
from .generate import Generation

if TYPE_CHECKING:
    from ...inference.engine import LLMEngine

_MAX_BATCH_SIZE = 256
"""Memory is the real limit. Beyond this many rows a step's time grows as fast as they do."""
_MODEST_CONCURRENCY = 32
"""More gains nothing on a processor, and would crowd someone else's server."""


class LocalBackend(InferenceBackend):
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
        if target.checkpoint:
            return resolve_checkpoint(self._store, target.name, *target.checkpoint)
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

    def load(self, resolved: ResolvedModel, task: OperationContext, pin: bool | None = None) -> LoadedArchetype:
        base, _ = self.prepare(resolved, task)
        with self.acquire(resolved, base, 0, task, brief=True) as (loaded, _):
            loaded.retired = False
            if pin is not None and pin != loaded.allocation.pinned:
                loaded.allocation.pinned = pin
                self._store.events.note("load", f"{'Pinned' if pin else 'Unpinned'} {resolved.role.label}.")
        return loaded.describe()

    def reply(self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext) -> Reply:
        prompt = (resolved.system_prompt, request.messages, request.prompt, request.tools)
        most = Tokens.at_most(prompt, request.sampling.max_tokens or self.settings().max_tokens)
        with request.meter(call := MeteredCall(most, BackendTerms())):
            reply = self._generate(resolved, request, task)
            call.sent, call.used = True, Tokens(reply.prompt_tokens, reply.tokens)
        return reply

    def _generate(self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext) -> Reply:
        task.check()
        started = time.perf_counter()
        base, renderer = self.prepare(replace(resolved, thinking=request.sampling.thinking or resolved.thinking), task)
        if request.template_switches:
            renderer = self._bases.renderer(base, with_switches(renderer.template, request.template_switches))
        generation = Generation(resolved, request, base, renderer, self.settings())
        # Entered after the lease, since loading waits for the trainer.
        claim = self.priority.claim() if request.interactive else contextlib.nullcontext(lambda: None)
        with (
            self.acquire(resolved, base, generation.usual_length, task, brief=True) as (loaded, engine),
            claim as begun,
        ):
            sequence = generation.sequence(loaded, stop_tokens(renderer, loaded.stage), task, self, begun)
            engine.submit(sequence)
            try:
                sequence.result()
            finally:
                # The base may be unloaded as soon as the lease ends.
                sequence.stop.set()
                sequence.wait()
            ended = time.perf_counter()
            loaded.requests += 1
        reply = generation.finish(sequence, task, started, ended)
        loaded.tokens_per_second = reply.tokens_per_second or loaded.tokens_per_second
        return reply

    def drop(self, model: LoadedModel) -> None:
        if engine := self._engines.pop(model, None):
            engine.close()

    def close(self) -> None:
        for model in list(self._engines):
            self.drop(model)

    def engine(self, model: LoadedModel, base: Base, task: OperationContext) -> "LLMEngine":
        """Return a leased base's engine, choosing its runner at the first call."""
        if model not in self._engines:
            with model.setup_lock.held(task):
                if model not in self._engines:
                    self._engines[model] = self._new_engine(model, base, task)
        return self._engines[model]

    def _new_engine(self, model: LoadedModel, base: Base, task: OperationContext) -> "LLMEngine":
        with runtime.importing():
            from ...inference.engine import LLMEngine, Resources
            from ...inference.runners.select import select_runner
        label, selection = model.key.label, select_runner(model.weights, task)
        for warning in selection.warnings:
            self._store.events.note("warning", f"{label} answers more slowly than it could: {warning}.")
        self._pool.add_to_base(model, selection.main.reserved_bytes)
        resources = Resources(
            base.folder.shape.cache_bytes(BLOCK_SIZE, model.weights.dtype.itemsize),
            partial(self._pool.allowance, model, (f"The KV cache of {label}", f"The prompt cache of {label}")),
            lambda: int(self.settings().prefix_cache_gb * GB),
            lambda: self.settings().max_batch_size or _MAX_BATCH_SIZE,
            partial(self._others_running, model),
        )
        return LLMEngine(selection, resources, self._on_error)

    def _others_running(self, model: LoadedModel) -> bool:
        engines = self._engines.copy().items()
        return any(
            engine.will_free_memory for other, engine in engines if other is not model and other.ledger is model.ledger
        )

    def prepare(self, resolved: ResolvedModel, task: OperationContext) -> tuple[Base, Renderer]:
        base = estimate.obtain(self._bases, self._pool, resolved.spec, task)
        if not runtime.libraries_loaded():
            task.report("Starting PyTorch")
        return base, self._bases.renderer(base, resolved.template, resolved.thinking)

    @contextlib.contextmanager
    def acquire(
        self, resolved: ResolvedModel, base: Base, tokens: int, task: OperationContext, *, brief: bool = False
    ) -> Iterator[tuple[LoadedAdapter, "LLMEngine"]]:
        """Lease a model and its engine, ready to generate. A base is loaded only if a cache of `tokens` fits beside it.

        Others wait for a `brief` lease, which must therefore end without waiting for another.
        """
        cache = partial(base.folder.shape.sequence_bytes, tokens)
        with self._pool.lease(base, resolved.role, cache, task, brief=brief) as loaded:
            # Its weights are the job's, so it has nothing to keep loaded.
            loaded.retired |= resolved.snapshot is not None
            yield loaded, self.engine(loaded.stage, base, task)


def stop_tokens(renderer: Renderer, model: LoadedModel) -> frozenset[int]:
    return frozenset(renderer.stop_tokens(model.weights.model.generation_config.eos_token_id))
