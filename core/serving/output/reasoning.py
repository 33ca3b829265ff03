"""Separate a leading <think> block from the reply as the text streams."""

from typing import Any, Literal

from .stop_strings import undecided_from

OPEN, CLOSE = "<think>", "</think>"


def prompt_ends_with(mark: str, tokenizer: Any, prompt: list[int]) -> bool:
    """Say whether a prompt ends with a tag. Some templates open the block themselves, and some close it too."""
    ending: str = tokenizer.decode(prompt[-16:], skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return ending.rstrip().endswith(mark)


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
