"""Tells the user how a run goes and that it has ended, wherever they are looking."""

import shutil
from collections.abc import Callable

from PySide6.QtCore import QObject, QProcess
from PySide6.QtWidgets import QApplication, QSystemTrayIcon

from greenroom.core.client import Run

from ..context import Context
from ..theme import LOGO
from ..widgets.notices import Notice
from . import tray

# For desktops that have notifications but no tray, such as GNOME.
SENDER = "notify-send"


class Notifier(QObject):
    """Announces finished runs. `watching` says whether the window already shows a run."""

    def __init__(self, window: tray.TrayWindow, context: Context, watching: Callable[[int], bool]) -> None:
        super().__init__(window)
        self._window, self._context, self._watching = window, context, watching
        self._active: set[int] = set()
        self._told: int | None = None
        self.notice = Notice()
        self.tray: tray.Tray | None = None
        context.store.runs.changed.connect(self._compare)

    def show_tray(self) -> tray.Tray:
        """Return the tray icon, built on first use. From then on it shows and hides itself."""
        if self.tray is None:
            self.tray = tray.Tray(self, self._window, self._context)
            self.tray.messageClicked.connect(self._show_run)
        return self.tray

    def close(self) -> None:
        if self.tray:
            self._window.removeEventFilter(self.tray)
            self.tray.hide()

    def _compare(self) -> None:
        runs = self._context.store.runs.value
        before, self._active = self._active, {run.run for run in runs if run.active}
        if self._active - before and tray.available():
            self.show_tray()
        if self._told in self._active:
            self.notice.hide()
        for run in reversed(runs):
            if run.run in before and run.status in ("completed", "failed"):
                self._tell(run)

    def _tell(self, run: Run) -> None:
        self._told, failed = run.run, run.status == "failed"
        title = f"Run {run.run} of {run.archetype} {'failed' if failed else 'has finished'}"
        # Not the error itself: it may quote the data, and desktops read markup in a notification.
        detail = "Its page gives the cause." if failed else f"It made {run.version}."
        QApplication.alert(self._window)
        if tray.available() and QSystemTrayIcon.supportsMessages():
            self.show_tray().say(title, detail)
        elif sender := shutil.which(SENDER):
            QProcess.startDetached(sender, ["--app-name=Greenroom", f"--icon={LOGO}", "--", title, detail])
        # Also with a tray, whose message is soon gone.
        if not self._watching(run.run):
            self.notice.say(f"{title}. {detail}", "danger" if failed else "accent", ("Show the run", self._show_run))

    def _show_run(self) -> None:
        self.notice.hide()
        self._window.show_run(self._context, self._told)
