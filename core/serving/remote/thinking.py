"""For servers that leave a leading <think> block in the text."""

from typing import Literal

_OPEN, _CLOSE = "<think>", "</think>"


class Thinking:
    """Divides each piece of text into reasoning and reply, holding back what may yet turn out to be a tag."""

    def __init__(self) -> None:
        self._part: Literal["opening", "reasoning", "between", "reply"] = "opening"
        self._held = ""
        self._reasoned = False

    def add(self, piece: str) -> tuple[str, str]:
        text, self._held, reasoning = self._held + piece, "", ""
        if self._part == "opening":
            if text.lstrip().startswith(_OPEN):
                self._part, text = "reasoning", text.lstrip().removeprefix(_OPEN)
            elif _OPEN.startswith(text.lstrip()):
                self._held = text
                return "", ""
            else:
                self._part = "between"
        if self._part == "reasoning":
            inside, closed, text = (text if self._reasoned else text.lstrip()).partition(_CLOSE)
            half_tag = 0 if closed else max(n for n in range(len(_CLOSE)) if inside.endswith(_CLOSE[:n]))
            reasoning = inside[: len(inside) - half_tag].rstrip()
            self._reasoned |= bool(reasoning)
            if closed:
                self._part = "between"
            else:
                self._held = inside[len(reasoning) :]
        if self._part == "between" and (text := text.lstrip()):
            self._part = "reply"
        return reasoning, text

    def finish(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held.rstrip(), "") if self._part == "reasoning" else ("", held.lstrip())
