"""Renders rows and conversations as tokens and labels. Chat and training both use it, so they cannot disagree."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from ..common.errors import InvalidInputError
from ..schema.chat import Thinking
from ..schema.data import Content
from .control_tokens import ControlTokens
from .dialects.messages import Message, Messages, Tools, trained_turns
from .index import conversation_of, is_text
from .template_switches import thinking_switches, with_switches, with_thinking_closed
from .templates import NO_FEATURES, TemplateFeatures, plain_template

IGNORED = -100
"""The label of a token that is not trained on."""

_OPEN, _CLOSE = "<think>", "</think>"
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
    """Return the length of two token sequences' common prefix."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def shared_prefix(rows: Sequence[list[int]]) -> list[int]:
    """Return the tokens that all of these rows begin with."""
    return functools.reduce(lambda prefix, ids: prefix[: shared_length(prefix, ids)], rows)


def with_system_prompt(messages: Messages, system_prompt: str) -> Messages:
    """Prepend a system prompt, unless the conversation has its own."""
    if not system_prompt or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


class Renderer:
    """Applies a chat template and tokenizes. Only the template writes control tokens: in users' text they are text."""

    def __init__(self, tokenizer: Any, template: str | None = None, thinking: Thinking | None = None) -> None:
        self.tokenizer = tokenizer
        self.has_own_template = bool(tokenizer.chat_template)
        self.template: str = template or (tokenizer.get_chat_template() if self.has_own_template else plain_template())
        if thinking:
            self._set_thinking(thinking)
        self.features = TemplateFeatures.of(lambda messages, tools: self._apply(messages, tools, False))
        self._controls = ControlTokens(tokenizer, f"{self.template}{tokenizer.chat_template}")
        self._controls.allow_in_replies(self._find_reply_tokens())
        self.end_of_turn: int | None = self._find_end_of_turn()

    def _set_thinking(self, thinking: Thinking) -> None:
        own = self.template
        self.template = with_switches(own, thinking_switches(own, thinking))
        if thinking == "off" and self._apply([{"role": "user", "content": "?"}], None, True).rstrip().endswith(_OPEN):
            self.template = with_switches(with_thinking_closed(own), {"enable_thinking": False})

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
        """Find the control tokens that the template writes only for reasoning and calls, such as [TOOL_CALLS]."""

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
        """Find the first special token after a reply. It is often not the tokenizer's EOS."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        after = self.encode(self._text(probe, None, awaiting_reply=False).rpartition(_MARK)[2])
        added = self.tokenizer.added_tokens_decoder
        special = (token for token in after if token in added and added[token].content.strip())
        return next(special, self.tokenizer.eos_token_id)

    def prompt(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        return self.encode(self._text(*self._escape(messages, tools), awaiting_reply=True))

    def continuing(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """Return the prompt from which the model goes on with the last message, which is its own."""
        (*before, last), tools = self._escape(messages, tools)
        prompt = self._text(before, tools, awaiting_reply=True)
        return self.encode(prompt + _written_out(prompt, _as_answered(prompt, last)))

    def after_reply(self, before: Messages, then: Message) -> list[int]:
        """Return the tokens between a reply to `before` and the reply to `then`, from the first's end-of-turn token."""
        messages = [*before, {"role": "assistant", "content": _MARK}, then]
        text = self._text(*self._escape(messages, None), awaiting_reply=True)
        marks = sum(message["content"].count(_MARK) for message in before)
        return self.encode(text.split(_MARK, marks + 1)[-1])

    def _reply(self, prompt: str, messages: Messages, tools: Tools | None) -> list[int]:
        """Tokenize the last message as the model should write it after `prompt`, through its end-of-turn token."""
        messages = [*messages[:-1], _as_answered(prompt, messages[-1])]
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
        """Tokenize and label each reply, after exactly the prompt that chat would send for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does to drop their reasoning.
        """
        messages, segments = _join_segments(messages)
        examples: list[Example] = []
        messages, tools = self._escape(messages, tools)
        for place in trained_turns(messages):
            text = self._text(messages[:place], tools, awaiting_reply=True)
            prompt, reply = self.encode(text), self._reply(text, messages[: place + 1], tools)
            labels = [IGNORED] * len(prompt)
            if examples and prompt[: len(examples[-1].input_ids)] == examples[-1].input_ids:
                earlier = examples.pop().labels
                labels[: len(earlier)] = earlier
            masked = _masked_tokens(reply, segments.get(place, []), self.tokenizer.decode)
            labels += [IGNORED if at in masked else token for at, token in enumerate(reply)]
            examples.append(Example(prompt + reply, labels))
        return examples

    def row(self, content: Content, system_prompt: str) -> list[Example]:
        """Tokenize a row in full, however long. A prompt with no reply has no labels."""
        if is_text(content):
            return [self._document(content["text"])]
        messages = conversation_of(content)
        # Replies inside a pair's prompt were not judged, and an opening greeting answers nothing.
        given = len(content["prompt"]) if "prompt" in content else 1
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:given]]
        messages = with_system_prompt(context + messages[given:], system_prompt)
        if examples := self.examples(messages, content.get("tools")):
            return examples
        prompt = self.prompt(messages, content.get("tools"))
        return [Example(prompt, [IGNORED] * len(prompt))]

    @functools.cached_property
    def _start(self) -> list[int]:
        """Return [BOS] for a model whose documents start with it, else an empty list."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("")[:1] == [bos] else []

    def opening(self, text: str) -> list[int]:
        """Tokenize a raw prompt, with no template. The caller lays out the turns, so its control tokens count."""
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


def _as_answered(prompt: str, reply: Message) -> Message:
    """Remove a reply's reasoning if the prompt has closed the thinking, or the model would learn to open it again."""
    if not prompt.rstrip().endswith(_CLOSE):
        return reply
    content = reply["content"]
    if content.lstrip().startswith(_OPEN) and _CLOSE in content:
        content = content.partition(_CLOSE)[2].lstrip()
    return {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": content}


def _written_out(prompt: str, reply: Message) -> str:
    """Write a reply by hand, for a template whose prompt is no prefix of the whole, as when it opens <think>."""
    text: str = NO_FEATURES.reply(reply, is_target=True)["content"]
    if not prompt.rstrip().endswith(_OPEN):
        return text
    return text.removeprefix(_OPEN).lstrip("\n") if text.startswith(_OPEN) else f"\n{_CLOSE}\n\n{text}"


def _join_segments(messages: Messages) -> tuple[Messages, dict[int, Messages]]:
    """Join partly masked replies, which are stored in segments. Also return the segments, by their reply's index."""
    whole: Messages = []
    segments: dict[int, Messages] = {}
    for message in messages:
        if not (message.get("continues") and whole and whole[-1]["role"] == "assistant"):
            whole.append(message)
            continue
        parts = segments.setdefault(len(whole) - 1, [whole[-1]])
        parts.append(message)
        weight = max(part.get("weight", 1) for part in parts)
        whole[-1] = whole[-1] | message | {"content": whole[-1]["content"] + message["content"], "weight": weight}
    return whole, segments


def _masked_tokens(reply: list[int], segments: Messages, decode: Callable[[list[int]], str]) -> set[int]:
    """Return the indexes of the tokens that overlap a segment with a weight of 0."""
    if not segments:
        return set()

    def token_at(character: int) -> int:
        return bisect.bisect_right(range(len(reply)), character, key=lambda place: len(decode(reply[: place + 1])))

    text, masked = decode(reply), set[int]()
    # The reasoning comes first, and may quote the reply.
    end = max(0, text.rfind("".join(segment["content"] for segment in segments).strip()))
    for segment in segments:
        said = segment["content"].strip()
        if (start := text.find(said, end)) < 0:
            # The template has rewritten it, so nothing that is left can be told to be safe.
            return masked | set(range(token_at(end), len(reply)))
        end = start + len(said)
        if not segment.get("weight", 1):
            masked |= set(range(token_at(start), token_at(end - 1) + 1))
    return masked
