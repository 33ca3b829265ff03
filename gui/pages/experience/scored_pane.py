"""A conversation under its score and the reason for it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...theme import GAP, PAD
from ...widgets.basics import Label
from ...widgets.layout import Card, clear, column, frame, scrolling
from ...widgets.markdown import Prose

MESSAGES_SHOWN = 200


def _words(message: Mapping[str, Any]) -> str:
    calls = (call.get("function", call) for call in message.get("tool_calls") or [])
    made = (f"→ {call.get('name')} {json.dumps(call.get('arguments'), ensure_ascii=False)}" for call in calls)
    return "\n".join(filter(None, [str(message.get("content") or ""), *made]))


class ScoredPane(Card):
    def __init__(self) -> None:
        super().__init__()
        self._parts = column(gap=GAP)
        self.setLayout(column(scrolling(column(self._parts, None, margin=PAD)), margin=1))
        self.hide()

    def draw(self, heading: str, explanation: str | None, messages: Sequence[Mapping[str, Any]]) -> None:
        clear(self._parts)
        self._parts.addWidget(Label(heading, "heading", wrap=True))
        if explanation:
            self._add("why", explanation)
        for message in messages[:MESSAGES_SHOWN]:
            self._add(" ".join(str(message[key]) for key in ("role", "name") if message.get(key)), _words(message))
        if (rest := len(messages) - MESSAGES_SHOWN) > 0:
            self._parts.addWidget(Label(f"{rest:,} more messages are not shown.", "small"))
        self.show()

    def _add(self, caption: str, text: str) -> None:
        self._parts.addWidget(frame(column(Label(caption, "small", wrap=True), Prose(caption, text), gap=0)))
