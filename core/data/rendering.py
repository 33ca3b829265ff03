"""Rows and conversations as tokens. Chat and training both come through here, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from ..schema.data import Content
from ..schema.errors import InvalidInputError
from .dialects.messages import Message, Messages, Tools, trained_turns
from .index import conversation_of, is_text
from .stretches import masked_tokens, whole_replies
from .templates import NO_ABILITIES, Abilities, plain_template

IGNORED = -100
"""The label of a token that is not trained on."""

_MARK = "greenroomreplymark"
# Llama 3.2's template would write today's date, so tomorrow's prompt would not be the one trained on.
_FIXED_DATE = "26 Jul 2024"


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]

    def part(self, start: int, length: int) -> "Example":
        return Example(self.input_ids[start : start + length], self.labels[start : start + length])


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences open with alike."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def with_system_prompt(messages: Messages, system_prompt: str) -> Messages:
    """A conversation's own system message wins."""
    if not system_prompt or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


class Renderer:
    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        self.template: str = template or (tokenizer.get_chat_template() if self.has_own_template else plain_template())
        self.abilities = Abilities.of(lambda messages, tools: self._apply(messages, tools, False))
        self.end_of_turn: int | None = self._find_end_of_turn()

    def _apply(self, messages: Messages, tools: Tools | None, awaiting_reply: bool) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=awaiting_reply,
                date_string=_FIXED_DATE,
            )
        except (TemplateError, TypeError) as error:
            raise InvalidInputError(f"The model's chat template refuses this conversation ({error}).") from None
        return text

    def _text(self, messages: Messages, tools: Tools | None, *, awaiting_reply: bool) -> str:
        return self._apply(*self.abilities.adapt(messages, tools, awaiting_reply=awaiting_reply), awaiting_reply)

    def encode(self, text: str) -> list[int]:
        # The template writes its own BOS.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _find_end_of_turn(self) -> int | None:
        """The first special token after a reply. It is often not the tokenizer's EOS."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.encode(self._text(probe, None, awaiting_reply=False).rpartition(_MARK)[2])
        added = self.tokenizer.added_tokens_decoder
        special = (token for token in after if token in added and added[token].content.strip())
        return next(special, self.tokenizer.eos_token_id)

    def prompt(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        return self.encode(self._text(messages, tools, awaiting_reply=True))

    def after_reply(self, before: Messages, then: Message) -> list[int]:
        """What stands between a reply to `before` and the reply to `then`, from the first one's end-of-turn token."""
        text = self._text([*before, {"role": "assistant", "content": _MARK}, then], None, awaiting_reply=True)
        marks = sum(message["content"].count(_MARK) for message in before)
        return self.encode(text.split(_MARK, marks + 1)[-1])

    def _reply(self, prompt: str, messages: Messages, tools: Tools | None) -> list[int]:
        """The last message as the model should write it after `prompt`, through its end-of-turn token."""
        whole = self._text(messages, tools, awaiting_reply=False)
        if not whole.startswith(prompt):
            whole = prompt + _written_out(prompt, messages[-1])
        ids = self.encode(whole[len(prompt) :])
        if self.end_of_turn is None:
            return ids
        if self.end_of_turn in ids:
            return ids[: len(ids) - ids[::-1].index(self.end_of_turn)]
        return [*ids, self.end_of_turn]

    def examples(self, messages: Messages, tools: Tools | None = None) -> list[Example]:
        """Each reply after exactly the prompt that chat would send for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does to drop their reasoning.
        """
        messages, stretches = whole_replies(messages)
        examples: list[Example] = []
        for place in trained_turns(messages):
            text = self._text(messages[:place], tools, awaiting_reply=True)
            prompt, reply = self.encode(text), self._reply(text, messages[: place + 1], tools)
            labels = [IGNORED] * len(prompt)
            if examples and prompt[: len(examples[-1].input_ids)] == examples[-1].input_ids:
                earlier = examples.pop().labels
                labels[: len(earlier)] = earlier
            masked = masked_tokens(reply, stretches.get(place, []), self.tokenizer.decode)
            labels += [IGNORED if at in masked else token for at, token in enumerate(reply)]
            examples.append(Example(prompt + reply, labels))
        return examples

    def row(self, content: Content, system_prompt: str) -> list[Example]:
        """Whole, however long. A prompt with no reply has nothing labelled."""
        if is_text(content):
            return [self._document(content["text"])]
        messages = conversation_of(content)
        # Replies inside a pair's prompt were not judged, and an opening greeting answers nothing.
        given = len(content["prompt"]) if "prompt" in content else 1
        messages = [
            turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:given]
        ] + messages[given:]
        messages = with_system_prompt(messages, system_prompt)
        if examples := self.examples(messages, content.get("tools")):
            return examples
        prompt = self.prompt(messages, content.get("tools"))
        return [Example(prompt, [IGNORED] * len(prompt))]

    def opening(self, text: str) -> list[int]:
        """Plain text as the start of a document, with no template."""
        ids, bos = self.encode(text), self.tokenizer.bos_token_id
        if bos is not None and ids[:1] != [bos] and self.tokenizer.encode("")[:1] == [bos]:
            return [bos, *ids]
        return ids

    def _document(self, text: str) -> Example:
        ids, eos = self.opening(text), self.tokenizer.eos_token_id
        if eos is not None and ids[-1:] != [eos]:
            ids = [*ids, eos]
        # Nothing comes before the first token to predict it from.
        return Example(ids, [IGNORED, *ids[1:]])


def _written_out(prompt: str, reply: Message) -> str:
    """For a template whose prompt is not the start of its finished conversation, such as one that opens <think>."""
    text: str = NO_ABILITIES.reply(reply, is_target=True)["content"]
    if not prompt.rstrip().endswith("<think>"):
        return text
    return text.removeprefix("<think>").lstrip("\n") if text.startswith("<think>") else f"\n</think>\n\n{text}"
