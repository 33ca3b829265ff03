"""The OpenAI-compatible API's address and key, and a first request to copy."""

from functools import partial

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QHBoxLayout, QPlainTextEdit, QWidget

from greenroom.core.client import Client
from greenroom.core.schema.access import ApiAccess

from ...bridge.store import Listing
from ...context import Context
from ...observe import watch
from ...theme import PAD, theme
from ...widgets.basics import Button, Choice, Label, text_edit
from ...widgets.layout import Card, column, row
from ...widgets.notices import Notice, ask

_COPIED = ("address", "key", "snippet")
_SNIPPET_LINES = 6
_PURPOSE = (
    "Any OpenAI client can call your archetypes here (for Python, pip install openai), while this window is open or "
    "`greenroom serve` runs. The key opens chat and completions, and nothing else."
)


def _line(title: str, *parts: QWidget | tuple[QWidget, int] | None) -> QHBoxLayout:
    return row(Label(title, width=70), *parts)


class ApiCard(Card):
    """Shows the API's address and a snippet. The key is masked on screen, and copied in full."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._access = Listing[ApiAccess | None](context.bridge, Client.api_access, None)
        self._address, self._key, self._notice = Label(wrap=True), Label(wrap=True), Notice()
        self._model = Choice("Archetype in the snippet", width=200)
        self._language = Choice("Language of the snippet", (("Python", "python"), ("curl", "curl")), width=110)
        self._snippet = text_edit("Snippet")
        self._snippet.setReadOnly(True)
        self._snippet.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        for widget in (self._address, self._key, self._snippet):
            widget.setFont(theme().code_font())
        # Two lines to spare, for the frame and a scroll bar.
        self._snippet.setFixedHeight((_SNIPPET_LINES + 2) * self._snippet.fontMetrics().lineSpacing())
        copy = {what: Button(f"Copy {what}", partial(self._copy, what), icon="copy") for what in _COPIED}
        rotate = Button("New key", self._ask_to_rotate, icon="arrows-clockwise")
        self._buttons = (*copy.values(), rotate)
        self.setLayout(
            column(
                column(Label("OpenAI-compatible API", "heading"), Label(_PURPOSE, "small", wrap=True), gap=2),
                _line("Address", (self._address, 1), copy["address"]),
                _line("Key", (self._key, 1), rotate, copy["key"]),
                _line("Snippet", self._language, self._model, None, copy["snippet"]),
                self._snippet,
                self._notice,
                margin=PAD,
            )
        )
        for choice in (self._model, self._language):
            choice.activated.connect(self._draw)
        context.bridge.link.changed.connect(self._link_changed)
        context.store.keep_fresh(self._access, "access")
        watch(self, self._draw, self._access, context.store.archetypes)

    def select(self, archetype: str) -> None:
        self._draw()
        self._model.choose(archetype)
        self._draw()

    def _link_changed(self) -> None:
        if not self._context.bridge.connected:
            # The next engine may have another port.
            self._access.set(None)

    def _draw(self) -> None:
        names = [archetype.name for archetype in self._context.store.archetypes.value] or ["NAME"]
        self._model.offer((name, name) for name in names)
        shown = self._access.value and self._access.value.masked()
        self._address.setText(shown.base_url if shown else "Waiting for the engine")
        self._key.setText(shown.key if shown else "")
        self._snippet.setPlainText(shown.snippet(self._model.value, self._language.value) if shown else "")
        for button in self._buttons:
            button.setEnabled(shown is not None)

    def _copy(self, what: str) -> None:
        if access := self._access.value:
            snippet = access.snippet(self._model.value, self._language.value)
            QGuiApplication.clipboard().setText({"address": access.base_url, "key": access.key}.get(what, snippet))
            self._notice.say(f"The {what} is on the clipboard{', with the key in it' * (what == 'snippet')}.", "accent")

    def _ask_to_rotate(self) -> None:
        detail = "Programs that use the present key are refused until they have the new one."
        ask(self, "Make a new key?", detail, {"Replace the key": self._rotate})

    def _rotate(self) -> None:
        self._context.bridge.call(Client.rotate_api_key, self._rotated, self._notice.error)

    def _rotated(self, access: ApiAccess) -> None:
        self._access.set(access)
        self._notice.say("The old key no longer works. Copy the new one.", "accent")
