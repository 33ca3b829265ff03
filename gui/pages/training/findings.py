"""The findings of the check before a run, most severe first."""

from collections.abc import Sequence

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Finding

from ...widgets.layout import clear, column
from ...widgets.notices import Notice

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
