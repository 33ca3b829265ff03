"""A dialog with a title, a body, a notice for errors, and one primary button."""

from PySide6.QtWidgets import QWidget

from ..theme import MARGIN, PAD
from .basics import Button, Line
from .layout import Fitted, Item, column, row
from .notices import Notice


class Dialog(Fitted):
    def __init__(self, parent: QWidget, title: str, verb: str, icon: str = "") -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.title, self.notice = Line(title, "title"), Notice()
        self.submit = Button(verb, self.proceed, icon=icon, kind="primary")
        self.submit.setDefault(True)
        self.cancel = Button("Cancel", self.reject)

    def fill(self, *body: Item) -> None:
        buttons = row(None, self.cancel, self.submit)
        self.setLayout(column(self.title, *body, self.notice, buttons, gap=PAD, margin=MARGIN))

    def proceed(self) -> None:
        """Handle the primary button."""
        self.accept()
