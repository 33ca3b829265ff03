"""Conversations as tokens. Chat and training both come through here, so they cannot disagree."""

from dataclasses import dataclass
from importlib import resources
from typing import Any

from jinja2 import TemplateError

from ..schema.errors import InvalidInputError
from .dialects import Messages

IGNORED = -100
"""The label of a token that is not trained on."""

_MARK = "greenroomreplymark"


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]


def with_system_prompt(messages: Messages, system_prompt: str) -> Messages:
    """A conversation's own system message wins."""
    if not system_prompt or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def plain_template() -> str:
    return (resources.files("greenroom.resources") / "templates" / "plain.jinja").read_text(encoding="utf-8")


class Renderer:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template: str = template or (
            tokenizer.get_chat_template() if tokenizer.chat_template else plain_template()
        )
        self.end_of_turn: int | None = self._find_end_of_turn()

    def _text(self, messages: Messages, *, awaiting_reply: bool) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, tokenize=False, add_generation_prompt=awaiting_reply
            )
        except TemplateError as error:
            raise InvalidInputError(f"The model's chat template refuses this conversation: {error}") from None
        return text

    def encode(self, text: str) -> list[int]:
        # The template writes its own BOS.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _find_end_of_turn(self) -> int | None:
        """The first special token after a reply. It is often not the tokenizer's EOS."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.encode(self._text(probe, awaiting_reply=False).rpartition(_MARK)[2])
        added = self.tokenizer.added_tokens_decoder
        special = (token for token in after if token in added and added[token].content.strip())
        return next(special, self.tokenizer.eos_token_id)

    def prompt(self, messages: Messages) -> list[int]:
        return self.encode(self._text(messages, awaiting_reply=True))

    def _reply(self, messages: Messages) -> list[int]:
        """The last message as the model should write it, through its end-of-turn token."""
        prompt, whole = self._text(messages[:-1], awaiting_reply=True), self._text(messages, awaiting_reply=False)
        # Some templates prompt with text that they leave out of a finished turn.
        ids = self.encode(whole[len(prompt) :] if whole.startswith(prompt) else messages[-1]["content"])
        if self.end_of_turn is None:
            return ids
        if self.end_of_turn not in ids:
            return [*ids, self.end_of_turn]
        return ids[: len(ids) - ids[::-1].index(self.end_of_turn)]

    def examples(self, messages: Messages) -> list[Example]:
        """Each reply after exactly the prompt that chat would send for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does to drop their reasoning.
        """
        examples: list[Example] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt, reply = self.prompt(messages[:index]), self._reply(messages[: index + 1])
            labels = [IGNORED] * len(prompt)
            if examples and prompt[: len(examples[-1].input_ids)] == examples[-1].input_ids:
                earlier = examples.pop().labels
                labels[: len(earlier)] = earlier
            examples.append(Example(prompt + reply, labels + reply))
        return examples
