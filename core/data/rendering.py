"""Renders rows and conversations as tokens and labels. Chat and training both use it, so they cannot disagree."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from ..common.errors import InvalidInputError
from ..schema.chat import Thinking
from ..schema.data import Content
from .control_tokens import ControlTokens
from .dialects.messages import Message, Messages, Tools, trained_turns
from .index import conversation_of, is_text
from .reply_frames import THINK_TAGS, frame_of
from .template_switches import is_switched_off, thinking_switches, with_date, with_switches, with_thinking_closed
from .templates import TemplateFeatures, plain_template, with_calls_as_text

IGNORED = -100
"""The label of a token that is not trained on."""

_REASONING_TOKENS = 1024
_MARK = "greenroomreplymark"
_ASK: Message = {"role": "user", "content": "?"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": _MARK}}}
# Llama 3.2's and gpt-oss's templates would write today's date, so tomorrow's prompt would not be the one trained on.
_FIXED_DATE = date(2024, 7, 26)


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
        self.frame = frame_of(self.template)
        self.features = TemplateFeatures.of(lambda messages, tools: self._apply(messages, tools, False), self.frame)
        self._switched_off = is_switched_off(self.template)
        self._controls = ControlTokens(tokenizer, f"{self.template}{tokenizer.chat_template}")
        self._controls.allow_in_replies(self._find_reply_tokens())
        self.end_of_turn: int | None = self._find_end_of_turn()
        self.end_of_call: int | None = self._find_end_of_call()
        """The token that ends a reply with tool calls."""

    def _set_thinking(self, thinking: Thinking) -> None:
        own = self.template
        self.template = with_switches(own, thinking_switches(own, thinking))
        if thinking == "off" and THINK_TAGS.is_opened(self._apply([_ASK], None, True)):
            self.template = with_switches(with_thinking_closed(own), {"enable_thinking": False})

    @functools.cached_property
    def may_think(self) -> bool:
        """Tell whether the model has tags for reasoning, and the prompt leaves it free to use them."""
        has_tags = self.frame is not THINK_TAGS or THINK_TAGS.opening in self.template
        return has_tags and not self.answers_at_once(self._text([_ASK], None, awaiting_reply=True))

    @property
    def room_to_think(self) -> int:
        """The tokens that a reply which is scored may spend before its answer."""
        return _REASONING_TOKENS if self.may_think else 0

    def answers_at_once(self, prompt: str) -> bool:
        """Tell whether thinking is off for the reply to a prompt."""
        return self.frame.is_closed(prompt) or (self._switched_off and not self.frame.is_opened(prompt))

    def _apply(self, messages: Messages, tools: Tools | None, awaiting_reply: bool) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=with_date(self.template, _FIXED_DATE),
                tokenize=False,
                add_generation_prompt=awaiting_reply,
                date_string=_FIXED_DATE.strftime("%d %b %Y"),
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
        return list(map(self._controls.escape_message, self.features.turns(messages))), self._controls.escape(tools)

    def _find_reply_tokens(self) -> set[str]:
        """Find the control tokens that the template writes only for calls, such as [TOOL_CALLS]."""

        def written(*messages: Message) -> list[str]:
            ids = self.encode(self._text(list(messages), None, awaiting_reply=False))
            return [self._controls.by_id[token] for token in ids if token in self._controls.by_id]

        reply = {"role": "assistant", "content": "."}
        extras: list[Message] = [{"content": "", "tool_calls": [_CALL]}]
        # Reasoning in another frame has been moved to its own field, so its tags are only being talked about.
        extras += [{"reasoning_content": "?"}] if self.frame is THINK_TAGS else []
        found: set[str] = set()
        for extra in extras:
            with contextlib.suppress(InvalidInputError):
                # The last one ends the turn.
                found |= {*written(_ASK, reply | extra)[:-1]} - {*written(_ASK, reply, _ASK, reply)}
        return found

    def _tokens_after(self, reply: Message, *then: Message) -> list[int]:
        """Return the added tokens that follow the mark in a reply."""
        text = self._text([_ASK, {"role": "assistant", "content": ""} | reply, *then], None, awaiting_reply=False)
        added = self.tokenizer.added_tokens_decoder
        after = self.encode(text.rpartition(_MARK)[2])
        return [token for token in after if token in added and added[token].content.strip()]

    def _find_end_of_turn(self) -> int | None:
        """Find the first special token after a reply. It is often not the tokenizer's EOS."""
        # GLM has none of its own: it ends its turn by opening the next.
        after = self._tokens_after({"content": _MARK}) or self._tokens_after({"content": _MARK}, _ASK)
        return after[0] if after else self.tokenizer.eos_token_id

    def _find_end_of_call(self) -> int | None:
        if not self.features.calls:
            return self.end_of_turn
        calling: Message = {"tool_calls": [_CALL]}
        after = self._tokens_after(calling)
        if not self._tokens_after({"content": _MARK}):
            result = {"role": "tool", "content": "?", "name": "probe", "tool_call_id": _CALL["id"]}
            after = self._tokens_after(calling, result)[len(after) :][:1]
        return after[-1] if after and self.end_of_turn not in after else self.end_of_turn

    def stop_tokens(self, declared: int | list[int] | None) -> list[int]:
        """Return the stop tokens of the template and the tokenizer, then those that the model's config declares."""
        tokens = [self.end_of_turn, self.end_of_call, self.tokenizer.eos_token_id]
        tokens += declared if isinstance(declared, list) else [declared]
        return list(dict.fromkeys(token for token in tokens if token is not None))

    def prompt(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        return self.encode(self._text(*self._escape(messages, tools), awaiting_reply=True))

    def continuing(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """Return the prompt from which the model goes on with the last message, which is its own."""
        (*before, last), tools = self._escape(messages, tools)
        prompt = self._text(before, tools, awaiting_reply=True)
        return self.encode(prompt + self._begun(prompt, self._as_answered(prompt, last)))

    def after_reply(self, before: Messages, then: Message) -> list[int]:
        """Return the tokens between a reply to `before` and the reply to `then`, from the first's end-of-turn token."""
        messages = [*before, {"role": "assistant", "content": _MARK}, then]
        text = self._text(*self._escape(messages, None), awaiting_reply=True)
        marks = sum(message["content"].count(_MARK) for message in before)
        ids = self.encode(text.split(_MARK, marks + 1)[-1])
        # gpt-oss ends a reply with one token, and its template an earlier reply with another.
        return [self.end_of_turn, *ids[1:]] if self.frame.answer and self.end_of_turn is not None else ids

    def _as_answered(self, prompt: str, reply: Message) -> Message:
        """Remove a reply's reasoning if thinking is off, or the model would learn to think all the same."""
        return _without_reasoning(THINK_TAGS.lifted(reply)) if self.answers_at_once(prompt) else reply

    def _begun(self, prompt: str, reply: Message) -> str:
        """Write a reply without the template, and leave it open."""
        text, reasoning = with_calls_as_text(reply)["content"], reply.get("reasoning_content", "")
        if self.frame.is_opened(prompt) and text.startswith(self.frame.opening) and not reasoning:
            return str(text.removeprefix(self.frame.opening).lstrip("\n"))
        return f"{self.frame.thought(prompt, reasoning)}{self.frame.answer}{text}"

    def _written_out(self, prompt: str, reply: Message) -> str:
        """Write a reply that the template would not put after `prompt` as it is, as when the prompt opens <think>."""
        frame = self.frame
        if not (self.features.calls and reply.get("tool_calls")):
            return self._begun(prompt, reply)
        # The template still knows best how calls are written.
        reply, start = frame.lifted(reply), frame.before_thought(self._text([_ASK], None, awaiting_reply=True))
        alone = self._text([_ASK, _without_reasoning(reply)], None, awaiting_reply=False)
        if not alone.startswith(start):
            return self._begun(prompt, reply)
        return frame.thought(prompt, reply.get("reasoning_content", "")) + frame.after_thought(alone[len(start) :])

    def _reply(self, prompt: str, messages: Messages, tools: Tools | None) -> list[int]:
        """Tokenize the last message as the model should write it after `prompt`, through the token that ends it."""
        reply = self._as_answered(prompt, messages[-1])
        whole = self._text([*messages[:-1], reply], tools, awaiting_reply=False)
        text = whole[len(prompt) :]
        # Some templates of Gemma 4 and Mistral never write reasoning.
        has_own_tags = reply.get("reasoning_content") and self.frame is not THINK_TAGS
        if not whole.startswith(prompt) or (has_own_tags and self.frame.closing not in text):
            text = self._written_out(prompt, reply)
        ids = self.encode(text)
        end = self.end_of_call if reply.get("tool_calls") else self.end_of_turn
        for token in (end, self.end_of_turn):
            if token is not None and token in ids:
                return ids[: len(ids) - ids[::-1].index(token)]
        return ids if end is None else [*ids, end]

    def examples(self, messages: Messages, tools: Tools | None = None) -> list[Example]:
        """Tokenize and label each reply, after exactly the prompt that chat would send for it.

        That is one sequence, unless the template rewrites earlier turns, as Qwen3's does to drop their reasoning.
        """
        messages, segments = _join_segments(self.features.turns(messages))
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


def _without_reasoning(reply: Message) -> Message:
    return {key: value for key, value in reply.items() if key != "reasoning_content"}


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
