"""A row of large numbers, each under its caption."""

from PySide6.QtWidgets import QWidget

from ..theme import PAD
from ..wording import DASH
from .basics import Label, Line
from .layout import column, row


class StatRow(QWidget):
    def __init__(self, *captions: str) -> None:
        super().__init__()
        self.labels = {caption: Label(DASH, "figure") for caption in captions}
        self._captions = [Line(caption, "small") for caption in captions]
        pairs = zip(self._captions, self.labels.values(), strict=True)
        self.setLayout(row(*((column(*pair, gap=2), 1) for pair in pairs), gap=PAD))

    def recaption(self, *captions: str) -> None:
        self.labels = dict(zip(captions, self.labels.values(), strict=True))
        for line, caption in zip(self._captions, captions, strict=True):
            line.setText(caption)

    def set(self, *values: str | None) -> None:
        for label, value in zip(self.labels.values(), values, strict=True):
            label.setText(value or DASH)
