"""The system tray's icon, shown while there is a run, a message or a hidden window, and its run menu."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QEvent, QObject, QRectF, Qt, QTimer
from PySide6.QtGui import QColor, QIcon, QPainter, QPixmap
from PySide6.QtWidgets import QMainWindow, QMenu, QSystemTrayIcon

from greenroom.core.client import Client, Run
from greenroom.core.schema.training import RESUMABLE_STATUSES

from ..context import Context
from ..theme import LOGO, theme
from ..wording import run_progress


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
            source.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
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


MESSAGE_MS = 15_000
CHECK_MS = 2000
# The icon goes to the desktop whole at each change, and a tray has about this many pixels to show.
_MARKS = 20
_SIDE = 64
# Of the bar, so that its colour shows from the first step.
_STUB = 8


def available() -> bool:
    """Return whether there is a system tray now; a desktop's panel can come and go."""
    return QSystemTrayIcon.isSystemTrayAvailable()


def progress_icon(share: float, tone: str) -> QIcon:
    """Draw the logo above a progress bar. The bar has its own background, as a panel may be of any colour."""
    pixmap = QPixmap(_SIDE, _SIDE)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        QIcon(str(LOGO)).paint(painter, 9, 0, 46, 46)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        for color, width in ((QColor("gray").lighter(110), _SIDE), (theme().color(tone), max(_SIDE * share, _STUB))):
            painter.setBrush(color)
            painter.drawRoundedRect(QRectF(0, 50, width, 14), 4, 4)
    return QIcon(pixmap)


class TrayWindow(QMainWindow):
    """A main window that can hide in the tray and be brought back."""

    in_tray = False

    def come_forward(self) -> None:
        self.in_tray = False
        self.setWindowState(self.windowState() & ~Qt.WindowState.WindowMinimized)
        self.show()
        self.raise_()
        self.activateWindow()

    def show_run(self, context: Context, run: int | None) -> None:
        context.go("Training", run)
        self.come_forward()


class Tray(QSystemTrayIcon):
    def __init__(self, owner: QObject, window: TrayWindow, context: Context) -> None:
        super().__init__(owner)
        self._window, self._context = window, context
        self._look: tuple[int, str] | None = None
        self._menu = QMenu(window)
        self.destroyed.connect(self._menu.deleteLater)
        self._menu.addAction("Open Greenroom", window.come_forward)
        self._menu.addSeparator()
        self._entries = RunEntries(self._menu, context, partial(window.show_run, context))
        self._menu.addSeparator()
        self._menu.addAction("Quit", self._quit)
        self.setContextMenu(self._menu)
        self.setIcon(QIcon(str(LOGO)))
        self.activated.connect(self._clicked)
        self._linger = QTimer(self, singleShot=True, interval=MESSAGE_MS)
        self._check = QTimer(self, interval=CHECK_MS)
        self._check.timeout.connect(self._keep_in_reach)
        for signal in (self._linger.timeout, context.store.runs.changed, context.bridge.link.changed):
            signal.connect(self._draw)
        window.installEventFilter(self)
        self._draw()

    def say(self, title: str, detail: str) -> None:
        self._linger.start()
        self._draw()
        self.showMessage(title, detail, QIcon(str(LOGO)), MESSAGE_MS)

    def _draw(self) -> None:
        run, reachable = self._entries.run, self._context.bridge.connected
        look, tip = None, "Greenroom" if reachable else "Greenroom has no contact with the engine"
        if run and reachable:
            look = (_MARKS * run.step // max(run.total_steps, run.step, 1), "accent" if run.active else "warning")
            tip = f"Run {run.run} of {run.archetype}\n{run_progress(run)}"
        if look != self._look:
            self._look = look
            self.setIcon(progress_icon(look[0] / _MARKS, look[1]) if look else QIcon(str(LOGO)))
        if tip != self.toolTip():
            self.setToolTip(tip)
        self.setVisible(run is not None or self._linger.isActive() or self._window.in_tray)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Show, QEvent.Type.Hide):
            if self._window.in_tray:
                self._check.start()
            else:
                self._check.stop()
            self._draw()
        return False

    def _keep_in_reach(self) -> None:
        # With the tray gone, nothing else would lead back to the window.
        if not available():
            self._window.come_forward()

    def _clicked(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason != QSystemTrayIcon.ActivationReason.Context:
            self._window.come_forward()

    def _quit(self) -> None:
        # It may have a question to ask.
        self._window.come_forward()
        self._window.close()
