"""A row of large numbers, each under its caption."""

from PySide6.QtWidgets import QWidget

from ..wording import DASH
from .basics import Label, Line
from .layout import column, row


class Figures(QWidget):
    def __init__(self, *captions: str) -> None:
        super().__init__()
        self.labels = {caption: Label(DASH, "figure") for caption in captions}
        cells = ((column(Line(caption, "small"), label, gap=2), 1) for caption, label in self.labels.items())
        self.setLayout(row(*cells))

    def set(self, *values: str | None) -> None:
        for label, value in zip(self.labels.values(), values, strict=True):
            label.setText(value or DASH)
