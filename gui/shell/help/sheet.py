"""The help windows: About, the keyboard shortcuts and the diagnostics."""

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QDialog, QPlainTextEdit, QWidget

from ...theme import MARGIN, PAD, theme
from ...widgets.basics import Button, Label
from ...widgets.layout import Item, column, row


class Sheet(QDialog):
    """A modeless dialog with something to read, a remark line and a Close button."""

    def __init__(self, parent: QWidget, title: str, width: int, height: int) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.resize(width, height)
        self.remark = Label(kind="small", wrap=True)

    def fill(self, body: list[Item], *buttons: Button) -> None:
        foot = row((self.remark, 1), Button("Close", self.close), *buttons)
        self.setLayout(column(*body, foot, gap=PAD, margin=MARGIN))

    def copy(self, text: str, what: str) -> None:
        QGuiApplication.clipboard().setText(text)
        self.remark.setText(f"Copied {what}.")


def listing(name: str) -> QPlainTextEdit:
    view = QPlainTextEdit(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
    view.setAccessibleName(name)
    view.setFont(theme().code_font())
    return view
