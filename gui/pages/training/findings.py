"""The findings of the check before a run, and the input that answers one: Tinker's key."""

from collections.abc import Sequence

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.client import Finding, TrainingPlan
from greenroom.core.schema.launching import NO_TINKER_KEY

from ...context import Context
from ...theme import TIGHT
from ...widgets.basics import Button, Label, line_edit
from ...widgets.layout import clear, column, row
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

    def refresh(self, plan: TrainingPlan) -> None:
        self.setVisible(any(finding.code == NO_TINKER_KEY for finding in plan.findings))

    def _store(self) -> None:
        key = self._key.text()
        self._context.bridge.call(lambda client: client.set_tinker_key(key), self._kept, self._notice.error)

    def _kept(self, _: None) -> None:
        self._key.clear()
        self._notice.hide()
        self.stored.emit()


ROWS_NAMED = 12
# Severity -> its word and its tone.
_LOOKS = {"error": ("Error", "danger"), "warning": ("Warning", "warning"), "info": ("Note", "muted")}


def told(finding: Finding) -> tuple[str, str]:
    """Return a finding's text for a notice, and its tone."""
    rows = ", ".join(map(str, finding.rows[:ROWS_NAMED])) + (", …" if len(finding.rows) > ROWS_NAMED else ".")
    place = f" {'Row' if len(finding.rows) == 1 else 'Rows'} {rows}" if finding.rows else ""
    word, tone = _LOOKS[finding.severity]
    return f"{word}: {finding.message}{place}\n{finding.fix}".strip(), tone


class Findings(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._shown: list[Finding] = []
        self._list = column()
        self.setLayout(self._list)
        self.hide()

    def set(self, findings: Sequence[Finding]) -> None:
        ordered = sorted(findings, key=lambda finding: list(_LOOKS).index(finding.severity))
        if ordered != self._shown:
            self._shown = ordered
            clear(self._list)
            for finding in ordered:
                notice = Notice(dismissable=False)
                self._list.addWidget(notice)
                notice.say(*told(finding))
        self.setVisible(bool(ordered))
