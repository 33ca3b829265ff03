"""Parses text with a chat template's markup back into messages."""

import re
from dataclasses import dataclass
from functools import cached_property

from .messages import Messages

_ROLE = "(?P<role>system|developer|user|assistant|model|tool|ipython)"
_START = re.compile(
    r"\s*(?:(?:<s>|<bos>|<BOS_TOKEN>|\[gMASK\]|<sop>|<\|(?:begin_of_text|startoftext|endoftext)\|>"
    r"|<\uff5cbegin\u2581of\u2581sentence\uff5c>)\s*)*"
)
_DOCUMENT_END = r"</s>|<eos>|<\|endoftext\|>|<\|end_of_text\|>"
_LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>(.*)", re.DOTALL)
_NO_THOUGHT = re.compile(r"\A<think>\s*</think>\s*")
_SPELLINGS = {"model": "assistant", "chatbot": "assistant", "/inst": "assistant", "inst": "user"}


@dataclass(frozen=True)
class TemplateMarkup:
    """A family of templates, as patterns for what opens a turn and what ends one."""

    opening: str
    ending: str

    @cached_property
    def opens(self) -> re.Pattern[str]:
        return re.compile(self.opening)

    @cached_property
    def _ends(self) -> re.Pattern[str]:
        return re.compile(f"{self.ending}|{_DOCUMENT_END}")

    def body(self, turn: str) -> tuple[str, bool]:
        """Return a turn's text without the tokens that end it, and whether it had any."""
        text = turn = turn.rstrip()
        for end in reversed(list(self._ends.finditer(turn))):
            if end.end() < len(text):
                break
            text = text[: end.start()].rstrip()
        return text.strip(), text != turn

    def messages(self, text: str) -> Messages:
        """Parse a text that starts with a turn's opening tokens. An open reply at its end has no content."""
        pieces = self.opens.split(text)[1:]
        messages: Messages = []
        for name, turn in zip(pieces[::2], pieces[1::2], strict=True):
            role, said = _SPELLINGS.get(name.lower(), name.lower()), self.body(turn)[0]
            if role == "user" and (both := _LLAMA_2_SYSTEM.match(said)):
                messages.append({"role": "system", "content": both[1].strip()})
                said = both[2].strip()
            messages.append({"role": role, "content": _NO_THOUGHT.sub("", said) if role == "assistant" else said})
        return messages

    def replies(self, text: str) -> Messages:
        """Parse what follows a prompt: a reply, with or without its opening tokens, and any further turns."""
        first = self.opens.search(text)
        said = _NO_THOUGHT.sub("", self.body(text[: first.start()] if first else text)[0])
        later = self.messages(text[first.start() :]) if first else []
        return later if later and not said else [{"role": "assistant", "content": said}, *later]


_LAYOUTS = (
    # ChatML, and Phi-4's.
    TemplateMarkup(rf"<\|im_start\|>\s?{_ROLE}(?:[ \t]*\n|<\|im_sep\|>)", r"<\|im_end\|>"),
    # Llama 3 and 4.
    TemplateMarkup(
        rf"<\|(?:start_header_id|header_start)\|>{_ROLE}<\|(?:end_header_id|header_end)\|>", r"<\|eo[tm](?:_id)?\|>"
    ),
    # Gemma.
    TemplateMarkup(rf"(?:<start_of_turn>|<\|turn>){_ROLE}(?:[ \t]*\n|\Z)", r"<end_of_turn>|<turn\|>"),
    # Mistral and Llama 2.
    TemplateMarkup(r"\[(?P<role>/?INST|SYSTEM)(?:_PROMPT)?\]", r"\[/SYSTEM_PROMPT\]|<s>"),
    # Phi-3, Zephyr, Tulu and GLM.
    TemplateMarkup(rf"<\|{_ROLE}\|>", r"<\|end\|>"),
    # DeepSeek.
    TemplateMarkup(r"<\uff5c(?P<role>System|User|Assistant)\uff5c>", r"<\uff5cend\u2581of\u2581sentence\uff5c>"),
    # Granite.
    TemplateMarkup(rf"<\|start_of_role\|>{_ROLE}<\|end_of_role\|>", r"<\|end_of_text\|>"),
    # Command R.
    TemplateMarkup(r"<\|START_OF_TURN_TOKEN\|><\|(?P<role>SYSTEM|USER|CHATBOT)_TOKEN\|>", r"<\|END_OF_TURN_TOKEN\|>"),
    # gpt-oss.
    TemplateMarkup(rf"<\|start\|>{_ROLE}(?:(?:<\|channel\|>final)?<\|message\|>|\Z)", r"<\|(?:end|return)\|>"),
)


def unwrap(value: object) -> tuple[TemplateMarkup, Messages] | None:
    """Parse a text that is all turns, with a closed user turn. Return None for any other, even if it has tokens."""
    if not isinstance(value, str) or not value.lstrip().startswith(("<", "[")):
        return None
    start = _START.match(value)
    text = value[start.end() if start else 0 :]
    # A file's last line end is often trimmed from an open reply.
    text += "\n" if text.endswith("<|im_start|>assistant") else ""
    if not (layout := next((layout for layout in _LAYOUTS if layout.opens.match(text)), None)):
        return None
    messages = layout.messages(text)
    roles = [message["role"] for message in messages]
    return (layout, messages) if "user" in roles and (roles[-1] != "user" or layout.body(text)[1]) else None
