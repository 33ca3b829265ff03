"""The tags with which each family of models sets a reply's reasoning apart from its answer."""

import re
from dataclasses import dataclass

from .dialects.messages import Message


@dataclass(frozen=True)
class ReplyFrame:
    opening: str
    closing: str
    ending: str = ""
    """White space between the reasoning and `closing`."""
    answer: str = ""
    """The header of the answer, for a model that writes every part of a reply to a channel."""
    preamble: str = ""
    """The header of the text that such a model writes before a call."""

    def is_opened(self, prompt: str) -> bool:
        """Tell whether the prompt has opened the reasoning, so that the model only closes it."""
        return prompt.rstrip().endswith(self.opening.rstrip())

    def is_closed(self, prompt: str) -> bool:
        """Tell whether the prompt has closed the reasoning, so that the model answers at once."""
        return not self.answer and prompt.rstrip().endswith(self.closing)

    def thought(self, prompt: str, reasoning: str) -> str:
        """Write what stands between a prompt and the answer's header or the calls."""
        opened = self.is_opened(prompt)
        if not (opened or reasoning):
            return ""
        if self is THINK_TAGS:
            # A template that opens the block with no line end, as GLM's does, has none in it elsewhere.
            gap = "" if prompt.endswith(self.opening) else "\n"
            return f"{'' if opened else self.opening + gap}{reasoning}{gap}{self.closing}{gap}{gap}"
        return f"{'' if opened else self.opening}{reasoning and reasoning + self.ending}{self.closing}"

    def before_thought(self, prompt: str) -> str:
        """Return a prompt without the tags of the reasoning that it ends with."""
        if self.is_closed(prompt):
            prompt = prompt.rstrip().removesuffix(self.closing)
        return prompt.rstrip().removesuffix(self.opening.rstrip()) if self.is_opened(prompt) else prompt

    def after_thought(self, reply: str) -> str:
        """Return a reply without the empty reasoning that it begins with."""
        return re.sub(rf"\A\s*(?:{re.escape(self.opening)})?\s*{re.escape(self.closing)}\s*", "", reply)

    def lifted(self, reply: Message) -> Message:
        """Move the reasoning that a reply's text begins with, in these tags, to its own field."""
        text = reply["content"].lstrip()
        if not text.startswith(self.opening) or self.closing not in text:
            return reply
        reasoning, _, text = text.removeprefix(self.opening).partition(self.closing)
        field = {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
        return field | reply | {"content": text.lstrip().removeprefix(self.answer)}


THINK_TAGS = ReplyFrame("<think>", "</think>")
"""Qwen's, GLM's and DeepSeek's, and those that a model with none is taught."""
GEMMA = ReplyFrame("<|channel>thought\n", "<channel|>", ending="\n")
MISTRAL = ReplyFrame("[THINK]", "[/THINK]")
HARMONY = ReplyFrame(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer="<|channel|>final<|message|>",
    preamble="<|channel|>commentary<|message|>",
)
"""gpt-oss's."""


def frame_of(template: str) -> ReplyFrame:
    signs = {HARMONY.answer: HARMONY, GEMMA.closing: GEMMA, MISTRAL.closing: MISTRAL}
    return next((frame for sign, frame in signs.items() if sign in template), THINK_TAGS)
