"""A question as the tokens that the model reads."""

from collections.abc import Iterable

from ..data.rendering import Renderer, with_system_prompt
from ..models.bases import Base
from ..schema.errors import InvalidInputError
from .question import Question

# No tokenizer fits more text than this into a token, on average.
_MOST_CHARACTERS_IN_A_TOKEN = 64


def render(question: Question, system_prompt: str, renderer: Renderer, base: Base) -> list[int]:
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
