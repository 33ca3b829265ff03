"""A question answered by the engine's own weights: render, lease, generate."""

import contextlib
import random
import time

from ..data.dialects.messages import Messages, Tools
from ..data.rendering import Renderer, with_system_prompt
from ..models.bases import Base
from ..schema.chat import Reply
from ..schema.errors import InvalidInputError
from ..schema.task import Task
from .generation import Generation
from .question import Question
from .router import Router, stop_tokens
from .routes import Route
from .text import TextStream

# No tokenizer fits more text than this into a token, on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


def generate(router: Router, route: Route, question: Question, task: Task) -> Reply:
    task.check()
    started, settings, sampling = time.perf_counter(), router.settings(), question.sampling
    base, renderer = router.prepare(route, task)
    prompt = _render(renderer, with_system_prompt(question.messages, route.system_prompt), question.tools, base)
    limit = min(len(prompt) + (sampling.max_tokens or settings.max_tokens), base.context)
    text, arrivals = TextStream(renderer.tokenizer, prompt), []
    # After the seat, since loading waits for the trainer.
    claim = router.right_of_way.claim() if question.interactive else contextlib.nullcontext(lambda: None)
    with router.seat(route, base, limit, task) as (resident, batcher), claim as release:
        generation = Generation(
            tokens=list(prompt),
            limit=limit,
            adapter=route.snapshot.adapter if route.snapshot else resident.adapter,
            stop_tokens=stop_tokens(renderer, resident.stage),
            temperature=settings.temperature if sampling.temperature is None else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            rng=random.Random(sampling.seed),
            interactive=question.interactive,
            stop=task.stop,
        )
        batcher.submit(generation)
        for token in generation.stream():
            arrivals.append(time.perf_counter())
            release()
            router.tokens_generated += 1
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
        cached_tokens=generation.cached,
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
