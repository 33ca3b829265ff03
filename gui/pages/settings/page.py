"""The engine's settings, generated from their schema; the theme; and the set-up check."""

from functools import partial

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QHBoxLayout, QLayout, QScrollArea, QWidget

from greenroom.core.client import Check, Setting
from greenroom.core.schema.settings import Settings

from ...context import Context
from ...observe import watch
from ...theme import MARGIN, MODES, PAD, theme
from ...widgets.basics import Button, Choice, Glyph, Label
from ...widgets.form import FieldInput
from ...widgets.layout import card, clear, column, frame, row, scrolling
from ...widgets.notices import Notice
from ..page import Page, TabbedPage
from .api_card import ApiCard
from .backup_card import BackupCard
from .engine_card import EngineCard

# A section begins at each of these settings, so a new one lands beside its neighbours in the schema.
_SECTIONS = {
    "base_model": ("Models", "Models"),
    "available_vram_gb": ("Models", "Memory"),
    "max_tokens": ("Replies", "Replies"),
    "use_rl_model": ("Replies", "Versions"),
    "vllm_base_url": ("Services", "Other backends"),
    "checkpoint_root": ("Engine", "Folders and storage"),
    "atropos_api_url": ("Services", "Training elsewhere"),
    "host": ("Engine", "Address and logs"),
}
"""Each with its tab and its heading."""
_WIDEST = 1000
_UNLOCKED = ("default", "settings.toml")
_PATHS = ("checkpoint_root", "buffer_path", "storage_url", "plugin_folders", "log_folder")


def _line(title: str, description: str, editor: QWidget, *notes: QWidget) -> QHBoxLayout:
    editor.setFixedWidth(240)
    words = column(Label(title), Label(description, "small", wrap=True), *notes, gap=2)
    return row((words, 1), editor, gap=MARGIN)


class _SettingRow(QWidget):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__()
        self._context = context
        self.input = FieldInput(Settings, name, unset="Unset")
        # Only a remote engine knows its own `~`, and what a whole path looks like there.
        self.input.verbatim = name in _PATHS and context.bridge.remote is not None
        self.input.committed.connect(self._save)
        self._note, self._saved = Label(kind="small", wrap=True), False
        self._shown: Setting | None = None
        self.setLayout(_line(self.input.title, self.input.description, self.input, self._note))
        watch(self, self._draw, context.store.settings)

    def _draw(self) -> None:
        setting = self._context.store.setting(self.input.name)
        self.input.setEnabled(setting is not None and setting.source in _UNLOCKED)
        if setting and setting != self._shown and not self.input.typing:
            self.input.set(setting.value)
            self._shown = setting
        if setting and setting.source not in _UNLOCKED:
            self._note.say(f"Set by the environment variable {setting.source}.", "warning")
        elif setting and self._saved:
            later = " It takes effect when the engine next starts." if setting.restart_needed else ""
            self._note.say(f"Saved.{later}", "accent")
        else:
            self._note.hide()

    def _save(self) -> None:
        name, value = self.input.name, self.input.value
        setting = self._context.store.setting(name)
        if setting and self.input.valid and value != setting.value:
            change = {name: None if value == setting.default else value}
            self._context.bridge.call(lambda client: client.update_settings(**change), self._kept, self._refused)

    def _kept(self, settings: list[Setting]) -> None:
        self._saved = True
        self.input.complain("")
        self._context.store.settings.set(settings)

    def _refused(self, message: str) -> None:
        self._saved = False
        self._note.hide()
        self.input.complain(message)


def _sheet(*cards: QWidget) -> QLayout:
    sheet = frame(column(*cards, None, gap=PAD))
    sheet.setMaximumWidth(_WIDEST)
    return column(scrolling(row((sheet, 1000), None, gap=0)))


class _SettingsTab(Page):
    def __init__(self, context: Context, tab: str) -> None:
        super().__init__(context)
        sections: dict[str, list[QWidget]] = {}
        owner = heading = ""
        for name in Settings.model_fields:
            owner, heading = _SECTIONS.get(name, (owner, heading))
            if owner == tab:
                sections.setdefault(heading, []).append(_SettingRow(context, name))
        self.setLayout(_sheet(*(card(Label(title, "heading"), *rows, gap=PAD) for title, rows in sections.items())))


class GeneralTab(Page):
    """Opens at a card: "backup", "api", or "api" and an archetype for its snippet."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mode = Choice("Theme", ((mode.capitalize(), mode) for mode in MODES))
        self._mode.activated.connect(lambda: context.choose_theme(self._mode.value))
        watch(self, lambda: self._mode.choose(theme().mode), theme().chosen)
        self._doctor = Button("Run checks", self._run_doctor, icon="first-aid-kit")
        self._checks, self._notice = column(), Notice()
        self._results = frame(self._checks)
        general = card(
            _line("Theme", "System follows your desktop.", self._mode),
            _line("Set-up", "Checks the engine’s libraries, devices and home folder.", self._doctor),
            self._notice,
            self._results,
            gap=PAD,
        )
        self._results.hide()
        self.backup = BackupCard(context)
        self._api = ApiCard(context)
        self._cards = {"backup": self.backup, "api": self._api}
        cards = (EngineCard(context.bridge), general, *self._cards.values())
        self.setLayout(_sheet(*cards))

    def open(self, subject: object) -> None:
        if isinstance(subject, tuple):
            subject, archetype = subject
            self._api.select(archetype)
        if area := self.findChild(QScrollArea):
            # Once a new page has been laid out.
            QTimer.singleShot(0, self, partial(area.ensureWidgetVisible, self._cards[str(subject)]))

    def _run_doctor(self) -> None:
        self._doctor.setEnabled(False)
        self._results.hide()
        self._notice.say("Checking…")
        enable = partial(self._doctor.setEnabled, True)
        self.context.bridge.call(lambda client: client.doctor(), self._show_checks, self._notice.error, always=enable)

    def _show_checks(self, checks: list[Check]) -> None:
        self._notice.hide()
        clear(self._checks)
        for check in checks:
            mark = Glyph("check-circle", "accent") if check.ok else Glyph("warning-circle", "danger")
            name = Label(check.name, wrap=True, width=150)
            name.setAccessibleDescription("passed" if check.ok else "failed")
            detail = Label(check.detail, tone="muted" if check.ok else "danger", wrap=True)
            self._checks.addWidget(frame(row(mark, name, (detail, 1))))
        self._results.show()


class SettingsPage(TabbedPage):
    def __init__(self, context: Context) -> None:
        tabs = {tab: partial(_SettingsTab, tab=tab) for tab in ("Models", "Replies", "Services", "Engine")}
        super().__init__(context, "Settings", {"General": GeneralTab, **tabs})
