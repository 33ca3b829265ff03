"""Separate a leading <think> block from the reply as the text streams."""

from typing import Any, Literal

from ...data.reply_frames import THINK_TAGS
from .stop_strings import undecided_from

OPEN, CLOSE = THINK_TAGS.opening, THINK_TAGS.closing


def prompt_ending(tokenizer: Any, prompt: list[int]) -> str:
    """Return the text that a prompt ends with. Some templates open the reasoning there, and some close it too."""
    ending: str = tokenizer.decode(prompt[-32:], skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return ending


class ReasoningParser:
    """Splits streamed text into reasoning and reply, dropping the white space around the block."""

    def __init__(self, *, opened: bool) -> None:
        self._at: Literal["start", "opened", "thought", "closed", "reply"] = "opened" if opened else "start"
        self.held = ""

    def feed(self, piece: str, final: bool) -> tuple[str, str]:
        """Take more text, and return the new reasoning and the new reply."""
        if self._at == "reply":
            return "", piece
        held, thought = self.held + piece, ""
        if self._at == "start":
            held = held.lstrip()
            if held.startswith(OPEN):
                self._at, held = "opened", held.removeprefix(OPEN)
            elif final or not OPEN.startswith(held):
                self._at = "closed"
        if self._at == "opened" and (held := held.lstrip()):
            self._at = "thought"
        if self._at == "thought":
            thought, closed, rest = held.partition(CLOSE)
            if closed or final:
                self._at, thought, held = "closed", thought.rstrip(), rest
            else:
                thought = held[: undecided_from(held, CLOSE)].rstrip()
                held = held[len(thought) :]
        if self._at == "closed" and (held := held.lstrip()):
            self._at, self.held = "reply", ""
            return thought, held
        self.held = held
        return thought, ""
