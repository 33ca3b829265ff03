"""The main window: the sidebar, the pages, and what is said when the engine comes and goes."""

import gc
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from PySide6.QtCore import QByteArray, QSettings, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QKeySequence
from PySide6.QtWidgets import QFrame, QStackedWidget

from greenroom.core.client import Client, Run
from greenroom.core.client.remote import RemoteEngine
from greenroom.core.common.home import Home

from ..bridge.calls import Bridge
from ..bridge.store import WindowState
from ..context import Context
from ..pages.page import Page
from ..theme import theme
from ..widgets.archetype_choice import CurrentArchetype
from ..widgets.basics import Button, Label, logo
from ..widgets.files import dropped_documents, dropped_path, holds_archetypes, local_paths
from ..widgets.layout import column, frame, row
from ..widgets.notices import Action, Notice, ask
from ..wording import run_progress
from . import tray
from .menus import MenuBar
from .notifier import Notifier
from .status_bar import StatusBar

if TYPE_CHECKING:
    from ..pages.training.page import TrainingPage

# Name -> the page's class under `pages`, and its icon if it has a place in the sidebar.
PAGES: dict[str, tuple[str, str | None]] = {
    "Dashboard": ("dashboard.page:DashboardPage", "gauge"),
    "Chat": ("chat.page:ChatPage", "chat-circle-text"),
    "Archetypes": ("archetypes.page:ArchetypesPage", "users-three"),
    "Data": ("data.page:DataPage", "database"),
    "Training": ("training.page:TrainingPage", "graduation-cap"),
    "Evaluation": ("evaluation.page:EvaluationPage", "target"),
    "Releases": ("releases.page:ReleasesPage", "rocket-launch"),
    "Experience": ("experience.page:ExperiencePage", "path"),
    "Models": ("models.page:ModelsPage", "stack"),
    "Settings": ("settings.page:SettingsPage", "gear-six"),
    "Welcome": ("welcome:WelcomePage", None),
}


class Window(tray.TrayWindow):
    closed = Signal()

    def __init__(self, home: Home) -> None:
        super().__init__()
        preferences = QSettings(str(home.root / "window.ini"), QSettings.Format.IniFormat)
        theme().choose(str(preferences.value("theme", "system")))
        theme().apply_to(self)
        self._leaving = False
        self.setAcceptDrops(True)
        self.setMinimumSize(1100, 700)
        geometry = preferences.value("geometry")
        if not (isinstance(geometry, QByteArray) and self.restoreGeometry(geometry)):
            self.resize(QSize(1320, 840).boundedTo(self.screen().availableSize()))
        self._fill(Bridge(home, RemoteEngine.chosen(home)), preferences)

    def _fill(self, bridge: Bridge, preferences: QSettings) -> None:
        self.context = Context(bridge, WindowState(bridge), preferences, self.go)
        self.current = ""
        self._pages: dict[str, Page] = {}
        self._links: dict[str, Button] = {}
        self._stack = QStackedWidget()
        self.menus = MenuBar(self, self.context, (name for name, (_, icon) in PAGES.items() if icon), self.page)
        self.banner, self.errors = Notice(), Notice()
        self.notifier = Notifier(self, self.context, self._watching)
        banners = (self.banner, self.errors, self.notifier.notice)
        for notice in banners:
            notice.setObjectName("banner")
        main = column(*banners, (self._stack, 1), gap=0)
        self.setCentralWidget(frame(row(self._sidebar(), (main, 1), gap=0)))
        self.setMenuBar(self.menus)
        self.setStatusBar(StatusBar(self.context, self.menus.show_log))
        self._entitle()
        # Queued, since it deletes the page that asks for it.
        bridge.moved.connect(self._move, Qt.ConnectionType.QueuedConnection)
        bridge.errored.connect(self.errors.error)
        bridge.link.changed.connect(self._tell_link)
        self.context.store.archetypes.changed.connect(self._greet, Qt.ConnectionType.SingleShotConnection)
        self.go("Dashboard")

    def _move(self, remote: RemoteEngine | None) -> None:
        """Rebuild everything for another engine, where a run's number or a conversation's id means something else."""
        old = self.context
        old.bridge.close()
        self.notifier.close()
        self.notifier.deleteLater()
        # Or the old pages' objects might be collected on a worker thread.
        self._stack.destroyed.connect(lambda: QTimer.singleShot(0, gc.collect))
        self._fill(Bridge(old.bridge.home, remote), old.preferences)

    def _entitle(self) -> None:
        bridge = self.context.bridge
        self.setWindowTitle(f"Greenroom on {bridge.place}" if bridge.remote else "Greenroom")

    def _sidebar(self) -> QFrame:
        title = row(logo(24), (Label("Greenroom", "heading"), 1), margin=(8, 8, 0, 16))
        current = CurrentArchetype(self.context.store)
        current.setAccessibleName("Current archetype")
        current.setToolTip("The archetype that every page is about")
        self.context.store.archetypes.changed.connect(lambda: current.setVisible(current.count() > 0))
        current.hide()
        links = column(title, column(current, margin=(0, 0, 0, 8)), gap=2, margin=10)
        for name, (_, icon) in PAGES.items():
            if icon:
                keys = self.menus.pages[name].shortcut().toString(QKeySequence.SequenceFormat.NativeText)
                link = self._links[name] = Button(name, partial(self.go, name), icon=icon, kind="nav", tip=keys)
                link.setCheckable(True)
                link.setIconSize(QSize(18, 18))
                links.addWidget(link)
        # The last link, Settings, sits at the foot.
        links.insertStretch(links.count() - 1)
        sidebar = frame(links, "sidebar")
        sidebar.setFixedWidth(184)
        return sidebar

    def page(self, name: str) -> Page:
        """Return a page, importing and building it on first use so that the window appears sooner."""
        if name not in self._pages:
            self._pages[name] = resolve_name(f"greenroom.gui.pages.{PAGES[name][0]}")(self.context)
            self._stack.addWidget(self._pages[name])
        return self._pages[name]

    def go(self, name: str, subject: object = None) -> None:
        self.current = name
        # Or Qt would hand the focus of the page that is leaving to whatever comes next, ring and all.
        self._stack.setFocus()
        self._stack.setCurrentWidget(self.page(name))
        for title, link in self._links.items():
            link.setChecked(title == name)
        if subject is not None:
            self.page(name).open(subject)

    def _watching(self, run: int) -> bool:
        return self.current == "Training" and cast("TrainingPage", self.page("Training")).shown.value == run

    def _greet(self) -> None:
        """Open the first page. This waits for the engine's answer, so that a slow page does not delay the start."""
        last = str(self.context.preferences.value("page", ""))
        # Used once: after a move to another engine, the Dashboard shows how that one stands.
        self.context.preferences.remove("page")
        if self.context.store.archetype(name := str(self.context.preferences.value("archetype", ""))):
            self.context.store.make_current(name)
        if self.current == "Dashboard":
            if not self.context.store.archetypes.value:
                self.go("Welcome")
            elif last in self._links:
                self.go(last)

    def _tell_link(self) -> None:
        bridge = self.context.bridge
        link = bridge.link.value
        # Calls that the engine's going cut short are explained by the banner.
        self.errors.hide()
        # Without an engine the banner holds the only way to start one.
        self.banner.dismiss.setVisible(link.client is not None)
        self._entitle()
        match link.state:
            case "unreachable":
                text = f"{link.cause}\nThe window keeps trying, and will catch up."
                self.banner.say(text, "danger", ("Change engine", partial(self.go, "Settings")))
            case "stopped":
                self.banner.say("The engine was stopped.", "warning", ("Start", bridge.start_engine))
            case "restarting":
                self.banner.say("The engine stopped unexpectedly, and is being started again.", "warning")
            case "failed":
                self.banner.say(link.cause, "danger", ("Start again", bridge.start_engine))
            case _:
                self.banner.say("\n".join(link.warnings), "warning")

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        for_the_page = self.page(self.current).drop_handler() and local_paths(event.mimeData())
        event.setAccepted(bool(for_the_page or dropped_path(event) or dropped_documents(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        if take := self.page(self.current).drop_handler():
            take(local_paths(event.mimeData()))
        elif path := dropped_path(event):
            self.go("Archetypes" if holds_archetypes(path) else "Data", path)
        elif documents := dropped_documents(event):
            self.go("Data", documents)

    def closeEvent(self, event: QCloseEvent) -> None:
        runs = self.context.store.active_runs()
        # A remote engine's runs may be someone else's, and never depended on this window.
        if runs and not self._leaving and self.context.bridge.remote is None:
            event.ignore()
            self._ask_about(runs)
            return
        self.context.preferences.setValue("geometry", self.saveGeometry())
        self.context.preferences.setValue("page", self.current)
        self.context.preferences.setValue("archetype", self.context.store.current.value or "")
        self.context.preferences.sync()
        self.menus.close_dialogs()
        self.notifier.close()
        self.context.bridge.close()
        self.closed.emit()

    def _ask_about(self, runs: list[Run]) -> None:
        def halt(method: Callable[[Client, int], Run]) -> None:
            # Newest first, so that none in the queue starts when the one at work ends.
            numbers = [run.run for run in self.context.store.active_runs()]
            self.context.bridge.call(lambda client: [method(client, n) for n in numbers], lambda _: self.leave())

        listed = "\n".join(f"Run {run.run} of {run.archetype}: {run_progress(run)}" for run in runs)
        answers: dict[str, Action] = {
            "Let it go on": self.leave,
            "Pause it": partial(halt, Client.pause_run),
            "Cancel it": partial(halt, Client.cancel_run),
        }
        if tray.available():
            answers = {"Hide in the tray": self._hide_in_tray} | answers
        detail = f"{listed}\n\nIt can go on without the window, and will be here when you come back."
        ask(self, "Training is under way.", detail, answers, refuse="Stay")

    def _hide_in_tray(self) -> None:
        self.in_tray = True
        self.menus.close_dialogs()
        self.notifier.show_tray()
        self.hide()

    def leave(self) -> None:
        """Close without asking."""
        self._leaving = True
        self.close()
