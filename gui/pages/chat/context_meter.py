"""Shows how much of a model's context the conversation fills."""

from collections.abc import Sequence

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Turn

from ...widgets.basics import Label
from ...widgets.layout import row
from ...widgets.notices import Bar
from ...wording import tooltip

_NEARLY_FULL = 0.9


class ContextMeter(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._bar, self._figures = Bar("Context used"), Label(kind="small")
        self._bar.setFixedWidth(44)
        self.setLayout(row(self._bar, self._figures, gap=6))
        self.hide()

    def draw(self, turns: Sequence[Turn], targets: Sequence[str]) -> None:
        """Show the counts of the last reply, if one of `targets` wrote it; of several side by side, the fullest's."""
        sides = (turns[-1].sides or turns[-1:]) if turns else []
        replies = (side.reply for side in sides if side.reply and side.target in targets)
        readings = [(*reply.context_use, reply) for reply in replies if reply.context_use]
        self.setVisible(bool(readings))
        if readings:
            used, length, reply = max(readings, key=lambda reading: reading[0] / reading[1])
            self._bar.set(used, length)
            self._figures.say(f"{used:,} / {length:,} tokens", "warning" if used >= _NEARLY_FULL * length else "")
            parts = f"{reply.prompt_tokens:,} tokens of prompt and {reply.tokens:,} of reply"
            self.setToolTip(tooltip(f"The context of {reply.archetype} at its last reply: {parts}"))
