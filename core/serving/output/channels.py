"""Separate reasoning from the reply, as the text streams, for models that have other tags than <think>."""

import functools
import json
from typing import Any

from ...data import reply_frames
from ...data.rendering import Renderer
from ...data.reply_frames import THINK_TAGS, ReplyFrame
from ...models import runtime
from .reasoning import ReasoningParser
from .response_templates import Family, ResponseTemplate, compiled, family_templates, own_template

_FAMILIES: dict[ReplyFrame, Family] = {
    reply_frames.GEMMA: "gemma",
    reply_frames.HARMONY: "harmony",
    reply_frames.MISTRAL: "mistral",
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


def _for_streaming(template: ResponseTemplate) -> Any:
    """Reduce a response template to reasoning and text. Calls stay in the text, since a malformed one would raise."""
    given, whole = template["fields"], compiled(template)
    fields: dict[str, dict[str, Any]] = {"text": {}}
    for name in _REASONING_FIELDS:
        if name in given:
            fields[name] = {key: given[name][key] for key in _DELIMITERS if key in given[name]}
    if (content := whole.fields.get("content")) and content.open_re:
        # Only the headers are dropped, where transformers would drop all text that has none.
        headers = (content.open_re, content.close_re, whole.start_anchor_re)
        fields["text"] = {"close_pattern": "|".join(f"(?:{header.pattern})" for header in headers if header)}
        if (calls := whole.fields.get("tool_calls")) and calls.open_re:
            fields["calls"] = {"open_pattern": f"(?={calls.open_re.pattern})"}
    # A field whose patterns have named groups must have a transform.
    return compiled(template | {"fields": {name: its | {"transform": "{content}"} for name, its in fields.items()}})


@functools.lru_cache(maxsize=16)
def streaming_template(renderer: Renderer) -> Any:
    """Return the template for a `ChannelParser`, or None if `ReasoningParser` reads this model's replies."""
    own, family = own_template(renderer.tokenizer), _FAMILIES.get(renderer.frame)
    # A stored template may be the plain one, on a tokenizer whose response template describes another.
    if own and (family or renderer.template.endswith(str(renderer.tokenizer.chat_template))):
        fields = own["fields"]
        has_channels = {"open", "open_pattern"} & fields.get("content", {}).keys()
        has_reasoning = fields.keys() & set(_REASONING_FIELDS)
        if has_channels or (has_reasoning and THINK_TAGS.closing not in json.dumps(fields)):
            return _for_streaming(own)
    return _for_streaming(family_templates()[family]) if family else None


class ChannelParser:
    """Splits streamed text into reasoning and reply with transformers' parser, dropping the white space between."""

    def __init__(self, template: Any, prompt_ending: str) -> None:
        with runtime.importing():
            from transformers.utils.chat_parsing import ResponseParser
        anchored = template.start_anchor_re.search(prompt_ending)
        self._parser = ResponseParser(template, prefix=prompt_ending if anchored else "")
        # A model may have been taught <think> as text too.
        self._tags = ReasoningParser(opened=False)
        self._has_thought = False
        self._space = self._unparsed = ""

    @property
    def held(self) -> str:
        return self._tags.held + self._unparsed

    def feed(self, piece: str, final: bool) -> tuple[str, str]:
        """Take more text, and return the new reasoning and the new reply."""
        events, thought, text = self._parser.feed(piece), "", ""
        self._unparsed += piece
        for event in events + self._parser.finalize()[1] if final else events:
            if chunk := event.get("text"):
                self._unparsed = self._unparsed.rpartition(chunk)[2]
                if event["field"] in _REASONING_FIELDS:
                    thought += chunk
                else:
                    text += chunk
        if thought:
            spaced = self._space + thought if self._has_thought else thought.lstrip()
            thought = spaced.rstrip()
            self._space = spaced[len(thought) :]
            self._has_thought |= bool(thought)
        tagged, text = self._tags.feed(text, final)
        return thought + tagged, text
