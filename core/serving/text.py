"""Tokens as text, piece by piece."""

from typing import Any

from ..schema.events import Delta

_OPEN, _CLOSE = "<think>", "</think>"


class TextStream:
    """Holds back half a character, and keeps a leading <think> block apart from the reply."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # A token's text can depend on the one before, so a few are decoded together.
        self._window: list[int] = []
        self._decoded = 0
        # Some templates open the block themselves.
        self._all = _OPEN if self._decode(prompt[-12:]).rstrip().endswith(_OPEN) else ""
        self.text = ""
        self.reasoning = ""

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text

    def add(self, token: int) -> Delta | None:
        self._window.append(token)
        return self._advance(final=False)

    def finish(self) -> Delta | None:
        return self._advance(final=True)

    def _advance(self, final: bool) -> Delta | None:
        before, after = self._decode(self._window[: self._decoded]), self._decode(self._window)
        if len(after) > len(before) and (final or not after.endswith("\ufffd")):
            self._all += after[len(before) :]
            self._window = self._window[self._decoded :]
            self._decoded = len(self._window)
        reasoning, text = _split(self._all, final)
        delta = Delta(text=text[len(self.text) :], reasoning=reasoning[len(self.reasoning) :])
        self.reasoning, self.text = reasoning, text
        return delta if delta.text or delta.reasoning else None


def _split(text: str, final: bool) -> tuple[str, str]:
    """Reasoning and reply. Until `final`, each only ever grows."""
    text = text.lstrip()
    if not text.startswith(_OPEN):
        return "", "" if not final and _OPEN.startswith(text) else text
    reasoning, closed, reply = text.removeprefix(_OPEN).partition(_CLOSE)
    if not closed and not final:
        head, bracket, tail = reasoning.rpartition("<")
        if bracket and _CLOSE.startswith(bracket + tail):
            reasoning = head
    return reasoning.strip(), reply.lstrip()
