"""The diagnostics, shown in full before they are copied."""

from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Diagnostics
from greenroom.core.client.calls.diagnostics import diagnostics_on_disk

from ...context import Context
from ...widgets.basics import Button, Label
from ...widgets.notices import Notice
from .sheet import Sheet, listing

_ABOUT = (
    "A report to pass on when something is wrong. Tokens, keys, passwords, the queries of links and your user folder "
    "are removed. The log may still name your files and archetypes, or quote data, so read it first."
)


class DiagnosticsDialog(Sheet):
    def __init__(self, parent: QWidget, context: Context) -> None:
        super().__init__(parent, "Diagnostics", 860, 620)
        self._bridge = context.bridge
        self._view, self._notice = listing("Report"), Notice(dismissable=False)
        self._copy = Button("Copy", self._copy_report, icon="copy", kind="primary")
        self.fill([Label(_ABOUT, tone="muted", wrap=True), self._notice, (self._view, 1)], self._copy)

    def showEvent(self, event: QShowEvent) -> None:
        if event.spontaneous():
            return
        self._view.clear()
        self.remark.clear()
        self._copy.setEnabled(False)
        self._notice.say("Gathering…")
        # First without the checks, which take seconds, and which an engine in trouble may not survive.
        self._bridge.call(partial(Client.diagnostics, checks=False), self._add_checks, self._from_disk, key=self)

    def _add_checks(self, report: Diagnostics) -> None:
        self._show(report)
        self._notice.say("Running the set-up checks. They are added when they finish.")
        self._bridge.call(Client.diagnostics, self._show, self._notice.error, key=self)

    def _from_disk(self, message: str) -> None:
        gather = partial(diagnostics_on_disk, self._bridge.home, self._bridge.link.value.cause or message)
        self._bridge.run(gather, self._show, self._notice.error, key=self)

    def _show(self, report: Diagnostics) -> None:
        bar = self._view.verticalScrollBar()
        place = bar.value()
        self._view.setPlainText(report.text)
        bar.setValue(place)
        self._copy.setEnabled(True)
        self._notice.hide()

    def _copy_report(self) -> None:
        self.copy(self._view.toPlainText(), "the report")
