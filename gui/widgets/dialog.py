"""A dialog with a title, a body, a notice for errors, and one primary button."""

from collections.abc import Callable

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client

from ..context import Context
from ..theme import MARGIN, PAD
from .basics import Button, Line
from .layout import Fitted, Item, column, row
from .notices import JobStarter, Notice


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


class JobDialog(Dialog):
    """A dialog whose button starts a background job. Its own Cancel stops the job."""

    def __init__(self, context: Context, parent: QWidget, title: str, verb: str, icon: str = "") -> None:
        super().__init__(parent, title, verb, icon)
        self._context, self._job = context, JobStarter(context.bridge, self.notice, self._enable)
        self._job.cancel.hide()
        self.rejected.connect(self._job.stop)

    def _enable(self) -> None:
        """Update the controls that depend on whether the job is running."""


class SavingDialog(Dialog):
    """A single-use dialog that stays open until the engine has accepted the change, or has said why not."""

    saved = Signal(object)

    def __init__(self, context: Context, parent: QWidget, title: str, verb: str, icon: str = "") -> None:
        super().__init__(parent, title, verb, icon)
        self._context, self._busy = context, False
        self.finished.connect(self._discard)

    def ready(self) -> bool:
        return True

    def enable(self) -> None:
        self.submit.setEnabled(self.ready() and not self._busy)

    def save(self, change: Callable[[Client], object]) -> None:
        self._busy = True
        self.enable()
        self._context.bridge.call(change, self._kept, self._refused, key=self)

    def _kept(self, result: object) -> None:
        self.saved.emit(result)
        self.accept()

    def _refused(self, problem: str) -> None:
        self._busy = False
        self.enable()
        self.notice.error(problem)

    def _discard(self) -> None:
        self._context.bridge.forget(self)
        self.deleteLater()
