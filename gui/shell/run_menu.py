"""Menu entries for the active run, which the menu bar and the tray share."""

from collections.abc import Callable

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QMenu

from greenroom.core.client import Client, Run
from greenroom.core.schema.training import RESUMABLE_STATUSES

from ..context import Context


class RunEntries(QObject):
    """Show, Pause and Resume entries. They stay with a paused run until another begins, so it can be resumed."""

    def __init__(self, menu: QMenu, context: Context, show: Callable[[int], object]) -> None:
        super().__init__(menu)
        self._context = context
        self.run: Run | None = None
        self._show, self._pause, self._resume = (menu.addAction("") for _ in range(3))
        self._show.triggered.connect(lambda: self.run and show(self.run.run))
        self._pause.triggered.connect(lambda: self._control(Client.pause_run))
        self._resume.triggered.connect(lambda: self._control(Client.resume_run))
        # Not only as the menu opens: a desktop may draw a tray's menu without telling.
        for source in (context.store.runs, context.bridge.link):
            source.changed.connect(self._suit)
        self._suit()

    def _suit(self) -> None:
        store, reachable = self._context.store, self._context.bridge.connected
        last = store.run(self.run.run) if self.run else None
        if active := store.active_runs():
            self.run = active[-1]
        else:
            self.run = last if last and (last.active or last.status in RESUMABLE_STATUSES) else None
        name = f"run {self.run.run}" if self.run else "the run"
        for entry, verb, possible in (
            (self._show, "Show", self.run is not None),
            (self._pause, "Pause", bool(active)),
            (self._resume, "Resume", reachable and self.run is not None and self.run.resumable),
        ):
            entry.setText(f"{verb} {name}")
            entry.setEnabled(possible)

    def _control(self, method: Callable[[Client, int], Run]) -> None:
        if run := self.run:
            self._context.bridge.call(lambda client: method(client, run.run))
