"""A question answered by the engine's own weights: render, lease, generate."""

import contextlib
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext, TokenChance
from ...data.rendering import Renderer, with_system_prompt
from ...inference.logits_processor import LogitsProcessor, TokenLogprobs
from ...inference.sequence import ChildStopEvent, Sequence
from ...models import runtime
from ...models.bases import Base
from ...schema.chat import Reply
from ..output.detokenizer import Detokenizer
from ..output.structured_output import constraint_of, mark_tokens
from ..output.tool_calls import ToolCallParser
from ..request import GenerationRequest
from ..resolve import ResolvedModel
from .local import LocalBackend, stop_tokens

# No tokenizer fits more text than this into a token, on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


def render(question: GenerationRequest, system_prompt: str, renderer: Renderer, base: Base) -> list[int]:
    given = question.prompt
    param = "messages" if given is None else "prompt"
    messages = with_system_prompt(question.messages, system_prompt) if given is None else []
    if len(given or "") + sum(len(turn["content"]) for turn in messages) > _MOST_CHARACTERS_IN_A_TOKEN * base.context:
        raise _too_long("far too long", base).about(param)
    if given is None:
        prompt = renderer.prompt(messages, question.tools if question.callable_tools else None)
    elif isinstance(given, str):
        prompt = renderer.opening(given)
    else:
        prompt = given
        check_tokens(prompt, renderer, base, param)
    if not prompt:
        raise InvalidInputError("The prompt is empty. Give some text to continue.").about(param)
    if len(prompt) >= base.context:
        raise _too_long(f"{len(prompt):,} tokens long", base).about(param)
    return prompt


def check_tokens(tokens: Iterable[int], renderer: Renderer, base: Base, param: str) -> None:
    """A number beyond the weights would fail the whole batch, and on a GPU the process."""
    count = min(len(renderer.tokenizer), base.folder.shape.vocabulary)
    if (stray := next((token for token in tokens if not 0 <= token < count), None)) is not None:
        message = f"{param}: {stray} is not one of this model's tokens, which run from 0 to {count - 1}."
        raise InvalidInputError(message).about(param)


def _too_long(size: str, base: Base) -> InvalidInputError:
    return InvalidInputError(
        f"The prompt is {size}, and the context of {base.context:,} tokens must hold the reply too. "
        "Shorten it, start a new conversation, or raise the archetype's context length."
    )


def generate(
    local_backend: LocalBackend, route: ResolvedModel, question: GenerationRequest, task: OperationContext
) -> Reply:
    task.check()
    started, settings, sampling = time.perf_counter(), local_backend.settings(), question.sampling
    base, renderer = local_backend.prepare(route, task)
    prompt = render(question, route.system_prompt, renderer, base)
    limit = min(len(prompt) + (sampling.max_tokens or settings.max_tokens), base.context)
    processor = _processor(question, renderer, base, prompt)
    spell = _speller(renderer.tokenizer) if question.top_logprobs is not None else None
    reader = ToolCallParser(question.callable_tools) if question.callable_tools else None
    text = Detokenizer(
        renderer.tokenizer,
        prompt,
        verbatim=question.prompt is not None,
        stop=sampling.stop,
        calls=reader,
        marks=mark_tokens(renderer.tokenizer),
    )
    heading = _heading(route, base, prompt)
    first: float | None = None

    def on_token(token: int) -> bool:
        nonlocal first
        if first is None:
            first = time.perf_counter()
            on_first_token()
            # Not sooner: until the engine has taken the request, another backend may have to.
            question.on_start(heading)
        local_backend.tokens_generated += 1
        if delta := text.add(token, spell(processor.newest) if spell and processor and processor.newest else None):
            task.emit(delta)
        return text.stopped

    # After the seat, since loading waits for the trainer.
    claim = local_backend.priority.claim() if question.interactive else contextlib.nullcontext(lambda: None)
    # A cache takes only what is used, so a limit far beyond the usual reply is no reason to refuse a load.
    usual = min(limit, len(prompt) + settings.max_tokens)
    with local_backend.seat(route, base, usual, task, brief=True) as (resident, engine), claim as on_first_token:
        sequence = Sequence(
            tokens=list(prompt),
            limit=limit,
            adapter=(route.snapshot and route.snapshot.adapter) or resident.adapter,
            stop_tokens=stop_tokens(renderer, resident.stage),
            temperature=settings.temperature if sampling.temperature is None else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            rng=random.Random(sampling.seed),
            interactive=question.interactive,
            stop=ChildStopEvent(task.stop),
            processor=processor,
            logprobs=[] if question.on_tokens else None,
            on_token=on_token,
        )
        if not route.snapshot:
            # From the adapter that generates, not from the record of the one that should.
            heading.adapter_sha256 = sequence.adapter.sha256 if sequence.adapter else None
        engine.submit(sequence)
        try:
            sequence.result()
        finally:
            # The base may be unloaded as soon as the lease ends.
            sequence.stop.set()
            sequence.wait()
        ended, count = time.perf_counter(), len(sequence.tokens) - len(prompt)
        # The pass that gave the end-of-turn token counts, so that a one-word reply has a speed too.
        steps = count - (sequence.stop_token is None)
        speed = steps / (ended - first) if first and steps > 0 else None
        resident.requests += 1
        resident.tokens_per_second = speed or resident.tokens_per_second
    if first is None:
        question.on_start(heading)
    if delta := text.finish():
        task.emit(delta)
    if question.on_tokens:
        question.on_tokens(list(zip(sequence.completion(len(prompt)), sequence.logprobs or (), strict=True)))
    calls = reader.calls if reader else []
    finish = "stop" if text.stopped else sequence.finish or "stop"
    return heading.model_copy(
        update={
            "text": text.text,
            "reasoning": text.reasoning,
            "tool_calls": calls,
            "logprobs": None if question.top_logprobs is None else text.logprobs,
            "tokens": count,
            "cached_tokens": sequence.num_cached_tokens or 0,
            "latency_ms": 1000 * (ended - started),
            "first_token_ms": 1000 * (first - started) if first else None,
            "tokens_per_second": speed,
            "finish_reason": "tool_calls" if calls and finish == "stop" else finish,
        }
    )


def _heading(route: ResolvedModel, base: Base, prompt: list[int]) -> Reply:
    return Reply(
        archetype=route.role.archetype,
        version=route.role.version,
        run=route.snapshot.run if route.snapshot else None,
        step=route.snapshot.step if route.snapshot else None,
        model=base.key.model,
        adapter_sha256=route.role.sha256,
        prompt_tokens=len(prompt),
        fallback=route.fallback,
    )


def _processor(
    question: GenerationRequest, renderer: Renderer, base: Base, prompt: list[int]
) -> LogitsProcessor | None:
    """Make what the request adds to plain sampling. This is before the lease, so a bad schema evicts nothing."""
    sampling, shape = question.sampling, constraint_of(question, renderer, prompt)
    penalties = sampling.presence_penalty, sampling.frequency_penalty
    if not (shape or question.logit_bias or any(penalties) or question.top_logprobs is not None):
        return None
    with runtime.importing():
        from ..output.grammar import Grammar
    if question.logit_bias:
        check_tokens(question.logit_bias, renderer, base, "logit_bias")
    grammar = Grammar(shape.lark, renderer.tokenizer, shape.param) if shape else None
    return LogitsProcessor(question.logit_bias, *penalties, grammar, question.top_logprobs)


def _speller(tokenizer: Any) -> Callable[[TokenLogprobs], TokenChance]:
    """Return a function that gives log-probabilities their tokens' text and bytes."""
    with runtime.importing():
        from ..output.grammar import token_table
    table = token_table(tokenizer)

    def spell(token: int, logprob: float, top: list[TokenChance]) -> TokenChance:
        # llguidance drops the byte 0xFF, with which it marks special tokens.
        spelling = (table.decode_bytes([token]) or b"\xff") if token < table.vocab_size else b""
        name = spelling.decode(errors="backslashreplace")
        return TokenChance(token=name, logprob=logprob, bytes=list(spelling), top_logprobs=top)

    return lambda found: spell(found.token, found.logprob, [spell(*other, []) for other in found.top_logprobs])
