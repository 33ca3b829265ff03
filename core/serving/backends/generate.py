"""One reply from the local engine: render the prompt, build its sequence, and stream its tokens as text."""

import math
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

from ...common.errors import ContextLengthError, InvalidInputError
from ...common.operation import OperationContext, TokenChance
from ...data.rendering import Renderer, with_system_prompt
from ...inference.logits_processor import LogitsProcessor, Repetition, TokenLogprobs
from ...inference.sequence import ChildStopEvent, Sequence
from ...models import runtime
from ...models.bases import Base
from ...models.loaded import LoadedAdapter
from ...schema.archetypes import ClosedOutput
from ...schema.chat import Reply
from ...schema.settings import Settings
from ..output.detokenizer import Detokenizer
from ..output.structured_output import closed_constraint, constraint_of
from ..output.tool_calls import ToolCallParser, readers_of
from ..request import GenerationRequest
from ..resolve import ResolvedModel
from .base import TokenCounter

# No tokenizer fits more text than this into a token, on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


class Generation:
    """A request on its way through the engine. It is validated before any lease, so a bad one evicts nothing."""

    def __init__(
        self, resolved: ResolvedModel, request: GenerationRequest, base: Base, renderer: Renderer, settings: Settings
    ) -> None:
        self._resolved, self._request, self._settings = resolved, request, settings
        self._prompt = prompt = _render(request, resolved.system_prompt, renderer, base)
        self._limit = min(len(prompt) + (request.sampling.max_tokens or settings.max_tokens), base.context)
        self.usual_length = min(self._limit, len(prompt) + settings.max_tokens)
        """The tokens to make room for. A cache takes only what is used, so a huge limit is no reason to refuse."""
        closed = resolved.closed if request.leaves_format_open else None
        closed = ClosedOutput(labels=list(request.labels)) if request.labels else closed
        self._processor = _processor(request, closed, renderer, base, prompt)
        self._label_logprobs: list[float] | None = [] if closed and closed.labels else None
        self._spell = _speller(renderer.tokenizer) if request.top_logprobs is not None else None
        self._calls = ToolCallParser(request.callable_tools, readers_of(renderer)) if request.callable_tools else None
        verbatim, stop = request.prompt is not None or request.continues, request.sampling.stop
        self._text = Detokenizer.for_model(renderer, prompt, verbatim=verbatim, stop=stop, calls=self._calls)
        self._header = resolved.reply_header(base.key.model, prompt_tokens=len(prompt))
        self._header.context_length = base.context
        self._first: float | None = None
        self._tokens = self._reasoning_tokens = 0

    def sequence(
        self,
        loaded: LoadedAdapter,
        stop_tokens: frozenset[int],
        task: OperationContext,
        counter: TokenCounter,
        on_first_token: Callable[[], None],
    ) -> Sequence:
        """Build the sequence to submit. The engine's thread streams its text to `task`."""
        request, sampling, snapshot = self._request, self._request.sampling, self._resolved.snapshot
        text, spell, processor = self._text, self._spell, self._processor

        def on_token(token: int) -> bool:
            if self._first is None:
                self._first = time.perf_counter()
                on_first_token()
                # Not sooner: until the engine has taken the request, another backend may have to.
                request.on_start(self._header)
            counter.tokens_generated += 1
            if delta := text.add(token, spell(processor.newest) if spell and processor and processor.newest else None):
                task.emit(delta)
            self._tokens += 1
            if delta and delta.reasoning:
                self._reasoning_tokens = self._tokens
            if text.text or not text.reasoning:
                self._note_logprob()
            elif self._label_logprobs:
                self._label_logprobs.clear()
            return text.stopped

        if not snapshot:
            # From the adapter that generates, not from the record of the one that should.
            self._header.adapter_sha256 = loaded.adapter.sha256 if loaded.adapter else None
        return Sequence(
            tokens=list(self._prompt),
            limit=self._limit,
            adapter=(snapshot and snapshot.adapter) or loaded.adapter,
            stop_tokens=stop_tokens,
            temperature=self._settings.temperature if sampling.temperature is None else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p or 0,
            rng=random.Random(sampling.seed),
            interactive=request.interactive,
            stop=ChildStopEvent(task.stop),
            processor=processor,
            logprobs=[] if request.on_tokens else None,
            on_token=on_token,
        )

    def _note_logprob(self) -> None:
        if self._label_logprobs is not None and self._processor and self._processor.newest:
            self._label_logprobs.append(self._processor.newest.logprob)

    def _confidence(self, sequence: Sequence) -> float | None:
        """Return the probability that the model, left free, would have written this label and ended there."""
        if self._label_logprobs is None or sequence.stop_token is None:
            return None
        self._note_logprob()
        return math.exp(sum(self._label_logprobs))

    def finish(self, sequence: Sequence, task: OperationContext, started: float, ended: float) -> Reply:
        """Stream the text that was held back, and return the whole reply. The times are `perf_counter`'s."""
        request, text, first = self._request, self._text, self._first
        if first is None:
            request.on_start(self._header)
        if delta := text.finish():
            task.emit(delta)
        if request.on_tokens:
            request.on_tokens(list(zip(sequence.completion(len(self._prompt)), sequence.logprobs or (), strict=True)))
        count, calls = len(sequence.tokens) - len(self._prompt), self._calls.calls if self._calls else []
        # The pass that gave the end-of-turn token counts, so that a one-word reply has a speed too.
        steps = count - (sequence.stop_token is None)
        finish = "stop" if text.stopped else sequence.finish or "stop"
        return self._header.model_copy(
            update={
                "text": text.text,
                "reasoning": text.reasoning,
                "tool_calls": calls,
                "logprobs": None if request.top_logprobs is None else text.logprobs,
                "confidence": self._confidence(sequence),
                "tokens": count,
                "reasoning_tokens": self._reasoning_tokens,
                "cached_tokens": sequence.num_cached_tokens or 0,
                "latency_ms": 1000 * (ended - started),
                "first_token_ms": 1000 * (first - started) if first else None,
                "tokens_per_second": steps / (ended - first) if first and steps > 0 else None,
                "finish_reason": "tool_calls" if calls and finish == "stop" else finish,
            }
        )


def _render(request: GenerationRequest, system_prompt: str, renderer: Renderer, base: Base) -> list[int]:
    given = request.prompt
    param = "messages" if given is None else "prompt"
    messages = with_system_prompt(request.messages, system_prompt) if given is None else []
    if len(given or "") + sum(len(turn["content"]) for turn in messages) > _MOST_CHARACTERS_IN_A_TOKEN * base.context:
        raise _too_long("far too long", base).about(param)
    if given is None:
        render = renderer.continuing if request.continues else renderer.prompt
        prompt = render(messages, request.tools if request.callable_tools else None)
    elif isinstance(given, str):
        prompt = renderer.opening(given)
    else:
        prompt = given
        _check_tokens(prompt, renderer, base, param)
    if not prompt:
        raise InvalidInputError("The prompt is empty. Give some text to continue.").about(param)
    if len(prompt) >= base.context:
        raise _too_long(f"{len(prompt):,} tokens long", base).about(param)
    return prompt


def _check_tokens(tokens: Iterable[int], renderer: Renderer, base: Base, param: str) -> None:
    """Refuse token ids outside the vocabulary, which would fail the whole batch, and on a GPU the process."""
    count = min(len(renderer.tokenizer), base.folder.shape.vocabulary)
    if (stray := next((token for token in tokens if not 0 <= token < count), None)) is not None:
        message = f"{param}: {stray} is not one of this model's tokens, which run from 0 to {count - 1}."
        raise InvalidInputError(message).about(param)


def _too_long(size: str, base: Base) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt is {size}, and the context of {base.context:,} tokens must hold the reply too. "
        "Shorten it, start a new conversation, or raise the archetype's context length."
    )


def _processor(
    request: GenerationRequest, closed: ClosedOutput | None, renderer: Renderer, base: Base, prompt: list[int]
) -> LogitsProcessor | None:
    """Build the logits processor for the request's bias, penalties, grammar and logprobs, if it has any."""
    sampling = request.sampling
    shape = closed_constraint(closed, renderer, prompt) if closed else constraint_of(request, renderer, prompt)
    # A label's confidence needs its tokens' log-probabilities.
    top_logprobs = (request.top_logprobs or 0) if closed and closed.labels else request.top_logprobs
    penalties = sampling.presence_penalty, sampling.frequency_penalty
    penalty = sampling.repetition_penalty or 1
    repetition = None if penalty == 1 else Repetition(penalty, prompt)
    if not (shape or request.logit_bias or any(penalties) or repetition or request.top_logprobs is not None):
        return None
    with runtime.importing():
        from ..output.grammar import Grammar
    if request.logit_bias:
        _check_tokens(request.logit_bias, renderer, base, "logit_bias")
    grammar = Grammar(shape.lark, renderer.tokenizer, shape.param) if shape else None
    return LogitsProcessor(request.logit_bias, *penalties, grammar, top_logprobs, repetition)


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
