"""The menu bar, whose entries hold the window's shortcuts."""

from collections.abc import Callable, Iterable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from PySide6.QtCore import QEvent, Qt, QUrl
from PySide6.QtGui import QAction, QActionGroup, QDesktopServices, QKeyEvent, QKeySequence
from PySide6.QtWidgets import QApplication, QDialog, QMenu, QMenuBar

from greenroom.core.client import Client

from ..commands import Command, CommandAction
from ..context import Context
from ..pages.page import Page
from ..theme import MODES, theme
from ..widgets.notices import Action, ask
from .tray import RunEntries, TrayWindow

if TYPE_CHECKING:
    from ..pages.data.page import DataPage
    from ..pages.settings.page import GeneralTab, SettingsPage

_Key = QKeySequence.StandardKey
_EDITING = {
    "Undo": _Key.Undo,
    "Redo": _Key.Redo,
    "Cut": _Key.Cut,
    "Copy": _Key.Copy,
    "Paste": _Key.Paste,
    "Select all": _Key.SelectAll,
}


def _entry(menu: QMenu, title: str, action: Action, keys: str = "") -> QAction:
    entry = menu.addAction(title)
    entry.setShortcut(QKeySequence(keys))
    entry.triggered.connect(lambda: action())
    return entry


class MenuBar(QMenuBar):
    def __init__(self, window: TrayWindow, context: Context, pages: Iterable[str], page: Callable[[str], Page]) -> None:
        super().__init__()
        self._window, self._context, self._page = window, context, page
        self._dialogs: dict[str, QDialog] = {}
        self.pages: dict[str, QAction] = {}
        self._fill_file(self.addMenu("&File"))
        self._fill_edit(self.addMenu("&Edit"))
        self._fill_view(self.addMenu("&View"), pages)
        self._fill_run(self.addMenu("&Run"))
        self._fill_engine(self.addMenu("E&ngine"))
        self._fill_help(self.addMenu("&Help"))
        context.bridge.link.changed.connect(self._refresh_link)
        self._refresh_link()

    def _command(self, menu: QMenu, command: Command, otherwise: tuple[str, Action] | None = None) -> None:
        menu.addAction(CommandAction(self, command, otherwise))

    def _fill_file(self, menu: QMenu) -> None:
        self._command(menu, Command.NEW, ("New chat", self._new_chat))
        self._command(menu, Command.IMPORT, ("Import data…", self._import_data))
        self._command(menu, Command.SAVE)
        menu.addSeparator()
        self._back_up = _entry(menu, "Back up…", lambda: self._settings().backup.back_up())
        restore = _entry(menu, "Restore a backup…", lambda: self._settings().backup.restore())
        restore.setEnabled(self._context.bridge.remote is None)
        folder = QUrl.fromLocalFile(self._context.bridge.home.root)
        _entry(menu, "Open the home folder", partial(QDesktopServices.openUrl, folder))
        menu.addSeparator()
        _entry(menu, "Quit", self._window.close, "Ctrl+Q").setMenuRole(QAction.MenuRole.QuitRole)

    def _fill_edit(self, menu: QMenu) -> None:
        for title, key in _EDITING.items():
            entry = _entry(menu, title, partial(self._press, QKeySequence(key)))
            entry.setShortcut(key)
            # Only shown: each field and table hears these keys itself.
            entry.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
            if title in ("Redo", "Select all"):
                menu.addSeparator()
        self._command(menu, Command.FIND)
        self._command(menu, Command.RENAME)

    def _fill_view(self, menu: QMenu, pages: Iterable[str]) -> None:
        for place, name in enumerate(pages, 1):
            self.pages[name] = _entry(menu, name, partial(self._context.go, name, None), f"Ctrl+{place % 10}")
        menu.addSeparator()
        self._command(menu, Command.BATCHES)
        menu.addSeparator()
        themes, group = menu.addMenu("Theme"), QActionGroup(self)
        self._modes = {
            mode: _entry(themes, mode.capitalize(), partial(self._context.choose_theme, mode)) for mode in MODES
        }
        for entry in self._modes.values():
            group.addAction(entry).setCheckable(True)
        themes.aboutToShow.connect(lambda: self._modes[theme().mode].setChecked(True))
        _entry(menu, "Full screen", self._toggle_full_screen, "F11")

    def _fill_run(self, menu: QMenu) -> None:
        self._command(menu, Command.START)
        RunEntries(menu, self._context, partial(self._window.show_run, self._context))
        menu.addSeparator()
        self._command(menu, Command.REGENERATE)
        self._command(menu, Command.STOP)

    def _fill_engine(self, menu: QMenu) -> None:
        bridge = self._context.bridge
        self._start = _entry(menu, "Start the engine", bridge.start_engine)
        self._stop = _entry(menu, "Stop the engine…", self._ask_to_stop)
        self._unload = _entry(menu, "Unload idle models", partial(bridge.call, Client.unload_all))
        menu.addSeparator()
        _entry(menu, "Call it from a script…", partial(self._context.go, "Settings", ("General", "api")))
        _entry(menu, "Show the log", self.show_log, "Ctrl+L")

    def _fill_help(self, menu: QMenu) -> None:
        _entry(menu, "Keyboard shortcuts", partial(self._open, "help:ShortcutList"), "F1")
        _entry(menu, "Diagnostics…", partial(self._open, "help:DiagnosticsDialog"))
        menu.addSeparator()
        about = _entry(menu, "About Greenroom", partial(self._open, "help:About"))
        about.setMenuRole(QAction.MenuRole.AboutRole)

    def show_log(self) -> None:
        self._open("log_viewer:LogViewer")

    def _open(self, name: str) -> None:
        """Open a help window, importing it on first use. It is deleted with this bar, whose engine it calls."""
        if name not in self._dialogs:
            make: Callable[[QMenuBar, Context], QDialog] = resolve_name(f"{__package__}.{name}")
            self._dialogs[name] = make(self, self._context)
        dialog = self._dialogs[name]
        dialog.show()
        dialog.raise_()
        dialog.activateWindow()

    def close_dialogs(self) -> None:
        for dialog in self._dialogs.values():
            dialog.close()

    def _refresh_link(self) -> None:
        link, own = self._context.bridge.link.value, self._context.bridge.remote is None
        self._start.setEnabled(link.state in ("stopped", "failed"))
        self._stop.setEnabled(own and link.client is not None)
        for entry in (self._unload, self._back_up):
            entry.setEnabled(link.client is not None)

    def _new_chat(self) -> None:
        self._context.go("Chat", None)
        if (new := self.findChild(CommandAction, Command.NEW.name)) and new.bindings:
            new.trigger()

    def _import_data(self) -> None:
        self._context.go("Data", None)
        cast("DataPage", self._page("Data")).importer.choose_file()

    def _settings(self) -> "GeneralTab":
        """Show the backup card, where a backup's progress and outcome appear, and return its tab."""
        self._context.go("Settings", ("General", "backup"))
        return cast("GeneralTab", cast("SettingsPage", self._page("Settings")).tab("General"))

    def _press(self, keys: QKeySequence) -> None:
        if widget := self._window.focusWidget():
            held = keys[0]  # type: ignore[index]
            QApplication.sendEvent(widget, QKeyEvent(QEvent.Type.KeyPress, held.key(), held.keyboardModifiers()))

    def _toggle_full_screen(self) -> None:
        self._window.setWindowState(self._window.windowState() ^ Qt.WindowState.WindowFullScreen)

    def _ask_to_stop(self) -> None:
        detail = "Programs that call it get no answer until it starts again. A run at work can be resumed afterwards."
        stop = partial(self._context.bridge.call, Client.stop_engine)
        ask(self._window, "Stop the engine?", detail, {"Stop it": stop})
