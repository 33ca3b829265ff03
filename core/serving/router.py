"""From a request by name to a reply: route, render, lease, generate."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..data.dialects.messages import Messages, Tools
from ..data.rendering import Renderer, with_system_prompt
from ..models import advice, runtime
from ..models.bases import Base, Bases
from ..models.pool import Pool
from ..models.residents import Resident, Stage
from ..schema.chat import ChatRequest, Reply, Sampling
from ..schema.errors import ConflictError, DamagedError, InvalidInputError, NotFoundError
from ..schema.names import TRAINING, Target
from ..schema.task import Task
from ..store.store import Store
from .generation import Generation
from .priority import RightOfWay
from .routes import Route, base_route, resolve
from .text import TextStream

if TYPE_CHECKING:
    from .batcher import Batcher

# No tokenizer fits more text than this into a token, on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


class Router:
    def __init__(self, store: Store, bases: Bases, pool: Pool, on_error: Callable[[BaseException], None]) -> None:
        self._store = store
        self._bases = bases
        self._pool = pool
        self._on_error = on_error
        self._batchers: dict[Stage, Batcher] = {}
        self.tokens_generated = 0
        self.in_training: dict[str, Callable[[], Route]] = {}
        """How to get what answers for NAME@training, while its job runs."""
        self.right_of_way = RightOfWay()

    def resolve(self, target: Target) -> Route:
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

    def drop(self, stage: Stage) -> None:
        if batcher := self._batchers.pop(stage, None):
            batcher.close()

    def close(self) -> None:
        for stage in list(self._batchers):
            self.drop(stage)

    def batcher(self, stage: Stage, base: Base) -> "Batcher":
        if stage not in self._batchers:
            with runtime.importing():
                from .batcher import Batcher
            with stage.seating.turn():
                if stage not in self._batchers:
                    batcher = Batcher(
                        stage.weights,
                        base.folder.shape.cache_bytes(1, stage.weights.dtype.itemsize),
                        lambda: self._pool.reserve(stage, "cache", f"The KV cache of {stage.key.label}"),
                        lambda: self._store.settings.current.max_batch_size,
                        self._on_error,
                    )
                    reason = batcher.why_not_batched
                    stage.weights.notes.append(
                        f"Requests decode one by one, as {reason}."
                        if reason
                        else "Requests decode in one batch, which matched the plain forward pass."
                    )
                    self._batchers[stage] = batcher
        return self._batchers[stage]

    def prepare(self, route: Route, task: Task) -> tuple[Base, Renderer]:
        base = advice.obtain(self._bases, self._pool, route.spec, task)
        if not runtime.libraries_loaded():
            task.report("Starting PyTorch")
        return base, self._bases.renderer(base, route.template)

    @contextlib.contextmanager
    def seat(self, route: Route, base: Base, tokens: int, task: Task) -> Iterator[tuple[Resident, "Batcher"]]:
        """Lease a route, ready to generate. A base is loaded only if a cache of `tokens` fits beside it."""
        shape = base.folder.shape
        with self._pool.lease(base, route.role, lambda width: shape.cache_bytes(tokens, width), task) as resident:
            # Its weights are the job's, so it has nothing to keep loaded.
            resident.retired |= route.snapshot is not None
            yield resident, self.batcher(resident.stage, base)

    def reply(self, request: ChatRequest, messages: Messages, task: Task, *, interactive: bool = True) -> Reply:
        """Answer `messages` with the request's target and sampling."""
        target = Target.parse(request.target)
        route = self.resolve(target)
        try:
            return self.generate(route, request, messages, task, interactive=interactive)
        except DamagedError as error:
            if target.version or not route.role.folder or not self._store.settings.current.rl_fallback_to_base:
                raise
            route = base_route(self._store.archetypes.get(target.name), f"The base answers, because {error}")
            return self.generate(route, request, messages, task, interactive=interactive)

    def generate(
        self,
        route: Route,
        request: Sampling,
        messages: Messages,
        task: Task,
        *,
        interactive: bool,
        tools: Tools | None = None,
    ) -> Reply:
        task.check()
        started, settings = time.perf_counter(), self._store.settings.current
        base, renderer = self.prepare(route, task)
        prompt = _render(renderer, with_system_prompt(messages, route.system_prompt), tools, base)
        limit = min(len(prompt) + (request.max_tokens or settings.max_tokens), base.context)
        text, arrivals = TextStream(renderer.tokenizer, prompt), []
        # After the seat, since loading waits for the trainer.
        claim = self.right_of_way.claim() if interactive else contextlib.nullcontext(lambda: None)
        with self.seat(route, base, limit, task) as (resident, batcher), claim as release:
            generation = Generation(
                tokens=list(prompt),
                limit=limit,
                adapter=route.snapshot.adapter if route.snapshot else resident.adapter,
                stop_tokens=stop_tokens(renderer, resident.stage),
                temperature=settings.temperature if request.temperature is None else request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                rng=random.Random(request.seed),
                interactive=interactive,
                stop=task.stop,
            )
            batcher.submit(generation)
            for token in generation.stream():
                arrivals.append(time.perf_counter())
                release()
                self.tokens_generated += 1
                if delta := text.add(token):
                    task.tell(delta)
            if delta := text.finish():
                task.tell(delta)
            ended = time.perf_counter()
            # The pass that gave the end-of-turn token counts, so that a one-word reply has a speed too.
            steps = len(arrivals) - (generation.finish != "stop")
            speed = steps / (ended - arrivals[0]) if steps > 0 else None
            resident.requests += 1
            resident.tokens_per_second = speed or resident.tokens_per_second
        return Reply(
            archetype=route.role.archetype,
            text=text.text,
            reasoning=text.reasoning,
            version=route.role.version,
            run=route.snapshot.run if route.snapshot else None,
            step=route.snapshot.step if route.snapshot else None,
            model=base.key.model,
            adapter_sha256=route.role.sha256,
            tokens=len(arrivals),
            prompt_tokens=len(prompt),
            latency_ms=1000 * (ended - started),
            first_token_ms=1000 * (arrivals[0] - started) if arrivals else None,
            tokens_per_second=speed,
            finish_reason=generation.finish or "stop",
            fallback=route.fallback,
        )


def _render(renderer: Renderer, messages: Messages, tools: Tools | None, base: Base) -> list[int]:
    hopeless = sum(len(message["content"]) for message in messages) > _MOST_CHARACTERS_IN_A_TOKEN * base.context
    prompt = [] if hopeless else renderer.prompt(messages, tools)
    if hopeless or len(prompt) >= base.context:
        size = "far too long" if hopeless else f"{len(prompt):,} tokens long"
        raise InvalidInputError(
            f"The prompt is {size}, and the context of {base.context:,} tokens must hold the reply too. "
            "Shorten it, start a new conversation, or raise the archetype's context length."
        )
    return prompt


def stop_tokens(renderer: Renderer, stage: Stage) -> frozenset[int]:
    declared = stage.weights.model.generation_config.eos_token_id
    tokens = [renderer.end_of_turn, renderer.tokenizer.eos_token_id]
    tokens += declared if isinstance(declared, list) else [declared]
    return frozenset(token for token in tokens if token is not None)
