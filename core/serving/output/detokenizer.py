"""Streaming detokenization: from tokens to text deltas."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ...common.operation import TextDelta, TokenChance
from ...data.control_tokens import CALL, END_CALL, END_THINK, THINK
from ...data.rendering import Renderer
from ...data.reply_frames import THINK_TAGS
from .channels import ChannelParser, streaming_template
from .reasoning import ReasoningParser, prompt_ending
from .response_templates import mark_tokens
from .spelled_tags import BREAK, SpelledTags
from .stop_strings import StopStrings
from .tool_calls import ToolCallParser

_MOST_TOKENS_IN_A_CHARACTER = 4


def _decoding(tokenizer: Any) -> Callable[[list[int]], str]:
    """Return the quickest function from tokens to text. transformers' wrapper takes ten times as long as its work."""
    if type(tokenizer)._decode.__qualname__ == "TokenizersBackend._decode":
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=True)
    return partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class _Decoder:
    """Decodes tokens one at a time, holding back an incomplete character."""

    def __init__(self, tokenizer: Any, following: list[int]) -> None:
        self._decode = _decoding(tokenizer)
        # A token's text can depend on the one before, so a few are decoded together.
        endings = (following[-count:] for count in range(1, _MOST_TOKENS_IN_A_CHARACTER + 1) if following)
        self._window = next((ending for ending in endings if "\ufffd" not in self._decode(ending)), [])
        self._mark()

    def _mark(self) -> None:
        self._known_tokens, self._known_length = len(self._window), len(self._decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        return self.take(final=False)

    def take(self, final: bool) -> str:
        piece = self._decode(self._window)[self._known_length :]
        if not piece or (piece.endswith("\ufffd") and not final):
            return ""
        del self._window[: self._known_tokens]
        self._mark()
        return piece


class Detokenizer:
    """Decodes, then takes out the reasoning, then the tool calls, and ends what is left at a stop string."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        *,
        verbatim: bool = False,
        stop: Sequence[str] = (),
        calls: ToolCallParser | None = None,
        marks: Mapping[int, str] | None = None,
        channels: Any = None,
    ) -> None:
        """`verbatim` text continues the prompt, with nothing trimmed. `marks` are special tokens to be spelled out.

        `channels` is the `streaming_template` of a model that has one.
        """
        self._decoder = _Decoder(tokenizer, prompt if verbatim else [])
        self._reasoning: ChannelParser | ReasoningParser | None = None
        self._spelled: SpelledTags | None = None
        if not verbatim:
            ending = prompt_ending(tokenizer, prompt)
            opened = THINK_TAGS.is_opened(ending)
            self._reasoning = ChannelParser(channels, ending) if channels else ReasoningParser(opened=opened)
            # Many models write these four as text.
            if tags := sorted({*(marks or {}).values()} - {THINK, END_THINK, CALL, END_CALL}):
                self._spelled = SpelledTags(tags)
        self._calls = calls
        self._stops = StopStrings(stop) if stop else None
        self._marks = marks or {}
        self._length = 0
        self._unsent: deque[tuple[int, TokenChance]] = deque()
        """Each with the place where its token's text begins."""
        self.text = ""
        self.reasoning = ""
        self.logprobs: list[TokenChance] = []

    @classmethod
    def for_model(
        cls,
        renderer: Renderer,
        prompt: list[int],
        *,
        verbatim: bool = False,
        stop: Sequence[str] = (),
        calls: ToolCallParser | None = None,
    ) -> "Detokenizer":
        """Return one that knows the tags of this model and template."""
        marks, channels = mark_tokens(renderer.tokenizer), None if verbatim else streaming_template(renderer)
        return cls(
            renderer.tokenizer, prompt, verbatim=verbatim, stop=stop, calls=calls, marks=marks, channels=channels
        )

    @property
    def stopped(self) -> bool:
        """Say whether a stop string has come, so that no more tokens are wanted."""
        return self._stops is not None and self._stops.found

    def add(self, token: int, chance: TokenChance | None = None) -> TextDelta | None:
        if chance:
            self._unsent.append((self._length, chance))
        if mark := self._marks.get(token):
            return self._advance(self._decoder.take(final=True) + mark, final=False)
        piece = self._decoder.add(token)
        return self._advance(self._spelled.broken(piece) if self._spelled else piece, final=False)

    def finish(self) -> TextDelta | None:
        return None if self.stopped else self._advance(self._decoder.take(final=True), final=True)

    def _advance(self, piece: str, final: bool) -> TextDelta | None:
        self._length += len(piece)
        thought, text = self._reasoning.feed(piece, final) if self._reasoning else ("", piece)
        if self._calls:
            text = self._calls.feed(text, final)
        if self._spelled:
            thought, text = thought.replace(BREAK, ""), text.replace(BREAK, "")
        if self._stops:
            text = self._stops.feed(text, final)
        self.reasoning += thought
        self.text += text
        logprobs = self._logprobs_due(final) if self._unsent else None
        return TextDelta(text, thought, logprobs) if text or thought or logprobs else None

    def _logprobs_due(self, final: bool) -> list[TokenChance] | None:
        """Return the log-probabilities whose text has been sent. Sooner, they would spell out a stop string."""
        passed = self._length - sum(len(part.held) for part in (self._reasoning, self._calls, self._stops) if part)
        due = []
        while self._unsent and (self._unsent[0][0] < passed or (final and not self.stopped)):
            due.append(self._unsent.popleft()[1])
        self.logprobs += due
        return due or None
