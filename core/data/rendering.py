"""Rows and conversations as tokens. Chat and training both come through here, so they cannot disagree."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from ..common.errors import InvalidInputError
from ..schema.data import Content
from .control_tokens import ControlTokens
from .dialects.messages import Message, Messages, Tools, trained_turns
from .index import conversation_of, is_text
from .stretches import masked_tokens, whole_replies
from .templates import NO_FEATURES, TemplateFeatures, plain_template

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
    """Only the template writes control tokens. In a message, a tool or a document, what spells one is text."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        self.template: str = template or (tokenizer.get_chat_template() if self.has_own_template else plain_template())
        self.features = TemplateFeatures.of(lambda messages, tools: self._apply(messages, tools, False))
        self._controls = ControlTokens(tokenizer, f"{self.template}{tokenizer.chat_template}")
        self._controls.allow_in_replies(self._find_reply_tokens())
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
        return self._apply(*self.features.adapt(messages, tools, awaiting_reply=awaiting_reply), awaiting_reply)

    def encode(self, text: str) -> list[int]:
        """Tokenize what a template or the model wrote, control tokens included."""
        return self._controls.encode(text)

    def encode_text(self, text: str) -> list[int]:
        """Tokenize a user's text by itself."""
        return self.encode(self._controls.escape(text))

    def _escape(self, messages: Messages, tools: Tools | None) -> tuple[Messages, Tools | None]:
        return list(map(self._controls.escape_message, messages)), self._controls.escape(tools)

    def _find_reply_tokens(self) -> set[str]:
        """The control tokens that the template writes only for reasoning and calls, such as Mistral's [TOOL_CALLS]."""

        def written(*messages: Message) -> list[str]:
            ids = self.encode(self._text(list(messages), None, awaiting_reply=False))
            return [self._controls.by_id[token] for token in ids if token in self._controls.by_id]

        ask, reply = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
        call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
        found: set[str] = set()
        for extra in ({"reasoning_content": "?"}, {"content": "", "tool_calls": [call]}):
            with contextlib.suppress(InvalidInputError):
                # The last one ends the turn.
                found |= {*written(ask, reply | extra)[:-1]} - {*written(ask, reply, ask, reply)}
        return found

    def _find_end_of_turn(self) -> int | None:
        """The first special token after a reply. It is often not the tokenizer's EOS."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.encode(self._text(probe, None, awaiting_reply=False).rpartition(_MARK)[2])
        added = self.tokenizer.added_tokens_decoder
        special = (token for token in after if token in added and added[token].content.strip())
        return next(special, self.tokenizer.eos_token_id)

    def prompt(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        return self.encode(self._text(*self._escape(messages, tools), awaiting_reply=True))

    def after_reply(self, before: Messages, then: Message) -> list[int]:
        """What stands between a reply to `before` and the reply to `then`, from the first one's end-of-turn token."""
        messages = [*before, {"role": "assistant", "content": _MARK}, then]
        text = self._text(*self._escape(messages, None), awaiting_reply=True)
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
        messages, tools = self._escape(messages, tools)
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

    @functools.cached_property
    def _start(self) -> list[int]:
        """BOS, for a model whose documents open with it."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("")[:1] == [bos] else []

    def opening(self, text: str) -> list[int]:
        """A prompt with no template. Its writer lays out the turns, so its control tokens count."""
        ids = self.encode(text)
        return ids if ids[:1] == self._start else [*self._start, *ids]

    def _document(self, text: str) -> Example:
        # A document that was saved with its own BOS and EOS gets each once.
        text = text.removeprefix(self.tokenizer.bos_token if self._start else "")
        ids = [*self._start, *self.encode_text(text.removesuffix(self.tokenizer.eos_token or ""))]
        if self.tokenizer.eos_token_id is not None:
            ids.append(self.tokenizer.eos_token_id)
        # Nothing comes before the first token to predict it from.
        return Example(ids, [IGNORED, *ids[1:]])


def _written_out(prompt: str, reply: Message) -> str:
    """For a template whose prompt is not the start of its finished conversation, such as one that opens <think>."""
    text: str = NO_FEATURES.reply(reply, is_target=True)["content"]
    if not prompt.rstrip().endswith("<think>"):
        return text
    return text.removeprefix("<think>").lstrip("\n") if text.startswith("<think>") else f"\n</think>\n\n{text}"
