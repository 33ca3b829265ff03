"""Tells the user that a run has ended, wherever they are looking."""

import shutil
from collections.abc import Callable

from PySide6.QtCore import QObject, QProcess, QTimer
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QApplication, QSystemTrayIcon, QWidget

from greenroom.core.client import Run

from .context import Context
from .theme import LOGO
from .widgets.notices import Notice

SHOWN_MS = 15_000
# For desktops that have notifications but no tray, such as GNOME.
SENDER = "notify-send"


class Notifier(QObject):
    """`watching` says whether the window already shows a run."""

    def __init__(self, window: QWidget, context: Context, watching: Callable[[int], bool]) -> None:
        super().__init__(window)
        self._window, self._context, self._watching = window, context, watching
        self._active: set[int] = set()
        self._told: int | None = None
        self.notice = Notice()
        self._tray: QSystemTrayIcon | None = None
        context.store.runs.changed.connect(self._compare)

    def _compare(self) -> None:
        runs = self._context.store.runs.value
        before, self._active = self._active, {run.run for run in runs if run.active}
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
        if QSystemTrayIcon.isSystemTrayAvailable() and QSystemTrayIcon.supportsMessages():
            self._pop_up(title, detail)
        elif sender := shutil.which(SENDER):
            QProcess.startDetached(sender, ["--app-name=Greenroom", f"--icon={LOGO}", "--", title, detail])
        # Also with a tray, whose message is soon gone.
        if not self._watching(run.run):
            self.notice.say(f"{title}. {detail}", "danger" if failed else "accent", ("Show the run", self._show_run))

    def _pop_up(self, title: str, detail: str) -> None:
        if self._tray is None:
            self._tray = QSystemTrayIcon(QIcon(str(LOGO)), self)
            self._tray.messageClicked.connect(self._show_run)
            self._tray.activated.connect(self._show_run)
            self._linger = QTimer(self, singleShot=True, interval=SHOWN_MS)
            self._linger.timeout.connect(self._tray.hide)
        # A message needs an icon in the tray, which has no other use here.
        self._tray.show()
        self._tray.showMessage(title, detail, self._tray.icon(), SHOWN_MS)
        self._linger.start()

    def _show_run(self) -> None:
        self.notice.hide()
        self._context.go("Training", self._told)
        if self._window.isMinimized():
            self._window.showNormal()
        self._window.raise_()
        self._window.activateWindow()
