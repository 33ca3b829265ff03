"""Keeps a tag that a model spells out in ordinary tokens from being read as the control token of that name."""

import re
from collections.abc import Collection

BREAK = "\ufdd2"
"""A noncharacter, which no text should hold."""


class SpelledTags:
    """Puts `BREAK` before the last character of each such tag, so that no text need be held back."""

    def __init__(self, tags: Collection[str]) -> None:
        self._pattern = re.compile("|".join(f"(?<={re.escape(tag[:-1])})(?={re.escape(tag[-1])})" for tag in tags))
        self._last_characters = {tag[-1] for tag in tags}
        self._longest = max(map(len, tags))
        self._before = ""

    def broken(self, piece: str) -> str:
        text, start = self._before + piece, len(self._before)
        self._before = text[-self._longest :]
        if self._last_characters.isdisjoint(piece):
            return piece
        for found in reversed(list(self._pattern.finditer(text, start))):
            text = f"{text[: found.start()]}{BREAK}{text[found.start() :]}"
        return text[start:]
