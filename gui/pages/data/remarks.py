"""What the engine said of reading a dataset: one line, however much there is, and the rest behind a fold."""

from collections.abc import Sequence

from PySide6.QtWidgets import QWidget

from ...widgets.basics import Button, Label, Line
from ...widgets.layout import column, row


class Remarks(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._remarks: Sequence[str] = ()
        self._unfolded = False
        self._first, self._rest = Line(kind="small", tone="warning"), Label(kind="small", tone="warning", wrap=True)
        self._more = Button("", self._toggle, kind="fold")
        self.setLayout(column(row(self._first, self._more, None), self._rest, gap=0))
        self.hide()

    def set(self, remarks: Sequence[str]) -> None:
        if remarks != self._remarks:
            self._remarks, self._unfolded = remarks, False
            self._draw()

    def _toggle(self) -> None:
        self._unfolded = not self._unfolded
        self._draw()

    def _draw(self) -> None:
        rest = self._remarks[1:]
        self._first.say(next(iter(self._remarks), None))
        self._rest.say("\n".join(rest) if self._unfolded else None)
        self._more.relabel(*(("Fewer", "caret-up") if self._unfolded else (f"{len(rest):,} more", "caret-right")))
        self._more.setVisible(bool(rest))
        self.setVisible(bool(self._remarks))
