"""Goes on with a reply that was cut off, on the weights that began it, and joins the two parts."""

from dataclasses import replace

from ..common.errors import ConflictError, InvalidInputError
from ..common.operation import OperationContext, OperationEvent, TextDelta
from ..schema.chat import Reply, SideDelta
from ..schema.names import Target
from .dispatcher import Dispatcher
from .request import GenerationRequest

_AUTHOR = {"backend", "version", "model", "adapter_sha256", "run", "step"}


def finish_reply(dispatcher: Dispatcher, cut: Reply, asked: GenerationRequest, task: OperationContext) -> Reply:
    """Return `cut` with the rest of it. `asked` has the messages that it answers. Only the new text is streamed."""
    if cause := cut.why_not_continued():
        raise InvalidInputError(cause)
    changed = False

    def on_start(header: Reply) -> None:
        nonlocal changed
        if changed := header.model_dump(include=_AUTHOR) != cut.model_dump(include=_AUTHOR):
            task.stop.set()
        else:
            task.emit(SideDelta(side=0, reply=header))

    def relay(event: OperationEvent) -> None:
        if not changed:
            task.emit(SideDelta(side=0, **event._asdict()) if isinstance(event, TextDelta) else event)

    part = task.silent()
    part.emit = relay
    request = replace(_continuation(cut, asked), on_start=on_start)
    rest = dispatcher.reply(Target(cut.archetype, cut.version), request, part)
    if changed:
        raise ConflictError(f"The weights that began this reply no longer answer for {cut.archetype}. Regenerate it.")
    whole = cut if rest.finish_reason == "cancelled" and not rest.text else _joined(cut, rest)
    task.emit(SideDelta(side=0, reply=whole, ended=True))
    return whole


def _continuation(cut: Reply, asked: GenerationRequest) -> GenerationRequest:
    begun, thinking = {"role": "assistant", "content": cut.text_to_continue}, asked.sampling.thinking
    # The prompt must be the one that the reply began on, whatever is asked for now.
    if cut.reasoning.strip():
        begun["reasoning_content"] = cut.reasoning
        thinking = "on" if thinking == "off" else thinking
    else:
        thinking = "off"
    sampling = asked.sampling.model_copy(update={"thinking": thinking})
    return replace(asked, sampling=sampling, messages=[*asked.messages, begun], continues=True, backend=cut.backend)


def _joined(cut: Reply, rest: Reply) -> Reply:
    return cut.model_copy(
        update={
            "text": cut.text_to_continue + rest.text,
            "reasoning": cut.reasoning + rest.reasoning,
            "tokens": cut.tokens + rest.tokens,
            # The first part was in the second's prompt.
            "prompt_tokens": max(rest.prompt_tokens - cut.tokens, 0),
            "context_length": rest.context_length,
            "latency_ms": cut.latency_ms + rest.latency_ms,
            "tokens_per_second": rest.tokens_per_second or cut.tokens_per_second,
            "finish_reason": rest.finish_reason,
        }
    )
