"""Where the form takes Tinker's key, when the check finds none that works."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.client import TrainingPlan
from greenroom.core.schema.launching import NO_TINKER_KEY

from ...context import Context
from ...theme import TIGHT
from ...widgets.basics import Button, Label, line_edit
from ...widgets.layout import column, row
from ...widgets.notices import Notice


class TinkerKey(QWidget):
    stored = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._notice = context, Notice()
        self._key = line_edit("Tinker key", "Paste Tinker’s key here: tml-…")
        self._key.setEchoMode(QLineEdit.EchoMode.Password)
        self._key.returnPressed.connect(self._store)
        about = Label("It is kept in the system keyring of the engine’s machine, and never shown again.", "small")
        entry = row((self._key, 1), Button("Store the key", self._store))
        self.setLayout(column(entry, about, self._notice, gap=TIGHT))
        self.hide()

    def suit(self, plan: TrainingPlan) -> None:
        self.setVisible(any(finding.code == NO_TINKER_KEY for finding in plan.findings))

    def _store(self) -> None:
        key = self._key.text()
        self._context.bridge.call(lambda client: client.set_tinker_key(key), self._kept, self._notice.error)

    def _kept(self, _: None) -> None:
        self._key.clear()
        self._notice.hide()
        self.stored.emit()
