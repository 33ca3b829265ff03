"""Labels, buttons and inputs that follow the theme, carry accessible names, and never read text as markup."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QIcon, QKeySequence, QPainter, QPaintEvent, QShortcut, QWheelEvent
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QLabel,
    QLineEdit,
    QMenu,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionComboBox,
    QStylePainter,
    QWidget,
)

from ..theme import LOGO, theme
from ..wording import tooltip

_WIDEST_LIST = 560
# A remark cut shorter than this says nothing, and is left to its tooltip.
_FEWEST_LETTERS = 8


def set_tone(widget: QWidget, tone: str) -> None:
    """Colour by meaning: muted, accent, warning, danger, or '' for none."""
    if (widget.property("tone") or "") != tone:
        widget.setProperty("tone", tone)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def shortcut(widget: QWidget, keys: str, action: Callable[[], object]) -> None:
    """Bind keys anywhere in the window, while `widget` is visible."""
    QShortcut(QKeySequence(keys), widget).activated.connect(action)


def logo(side: int) -> QLabel:
    label = QLabel()
    label.setPixmap(QIcon(str(LOGO)).pixmap(QSize(side, side), label.devicePixelRatio()))
    return label


class Label(QLabel):
    def __init__(self, text: str = "", kind: str = "", tone: str = "", *, wrap: bool = False, width: int = 0) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setProperty("kind", kind)
        self.setProperty("tone", tone)
        self.setText(text)
        if width:
            self.setFixedWidth(width)
        if wrap:
            self.setWordWrap(True)
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
            # Or one long word would widen the window.
            self.setMinimumWidth(1)
        if kind == "badge":
            self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        if kind == "figure":
            self.setFont(theme().font(figures=True))

    def say(self, text: str | None, tone: str | None = None) -> None:
        """Show `text`, and take no room without any."""
        self.setText(text or "")
        if tone is not None:
            set_tone(self, tone)
        self.setVisible(bool(text))


class Line(Label):
    """A one-line label that is elided when room is short."""

    def minimumSizeHint(self) -> QSize:
        return QSize(0, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        shown = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width() + 1)
        self.setToolTip("" if shown == self.text() else tooltip(self.text()))
        if self.property("kind") == "small" and shown != self.text() and len(shown) < _FEWEST_LETTERS:
            return
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment() | Qt.TextFlag.TextSingleLine, shown)


class Glyph(QWidget):
    def __init__(self, name: str = "dot", token: str | int = "muted", side: int = 16) -> None:
        super().__init__()
        self._look = (name, token)
        self.setFixedSize(side, side)

    def set(self, name: str, token: str | int) -> None:
        if self._look != (name, token):
            self._look = (name, token)
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            theme().icon(*self._look).paint(painter, self.rect())


class Button(QPushButton):
    def __init__(
        self, text: str, action: Callable[[], object] | None = None, *, icon: str = "", kind: str = "", tip: str = ""
    ) -> None:
        super().__init__()
        self.setProperty("kind", kind)
        self.setAutoDefault(False)
        # The focus ring is for the keyboard; a click leaves the cursor where it was.
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setToolTip(tooltip(tip))
        self._tip = tip
        self.relabel(text, icon)
        if action:
            self.clicked.connect(lambda: action())
        theme().changed.connect(self._tint)

    def relabel(self, text: str, icon: str = "") -> None:
        self._icon = icon
        # Qt leaves too little room after an icon, and takes & for a shortcut.
        self.setText((" " if icon and text else "") + text.replace("&", "&&"))
        self.setAccessibleName(text or self._tip)
        self._tint()

    def with_menu(self, entries: Mapping[str, Callable[[], object]]) -> Self:
        """Make the button open a menu of these entries, and return it."""
        self.setMenu(menu := QMenu(self))
        for title, action in entries.items():
            menu.addAction(title, action)
        return self

    def _tint(self) -> None:
        if self._icon:
            self.setIcon(theme().icon(self._icon, "on_accent" if self.property("kind") == "primary" else "muted"))


class Choice(QComboBox):
    """Picks a value by its label. `activated` means that the user picked."""

    def __init__(self, name: str, options: Iterable[tuple[str, Any]] = (), *, width: int = 0) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setMaxVisibleItems(16)
        if width:
            self.setFixedWidth(width)
        # The default delegate ignores the style sheet.
        self.setItemDelegate(QStyledItemDelegate(self))
        self._options: list[tuple[str, Any]] = []
        self.offer(options)

    def offer(self, options: Iterable[tuple[str, Any]]) -> None:
        """Replace the options, keeping the choice if it is still among them."""
        options, chosen = list(options), self.value
        if options != self._options:
            self._options = options
            with QSignalBlocker(self):
                self.clear()
                self.addItems([label for label, _ in options])
                # Not a subclass's, which may take it for a new choice.
                Choice.choose(self, chosen)

    @property
    def value(self) -> Any:
        return self._options[self.currentIndex()][1] if self.currentIndex() >= 0 else None

    def choose(self, value: Any) -> bool:
        values = [option for _, option in self._options]
        if value in values:
            self.setCurrentIndex(values.index(value))
        return value in values

    def showPopup(self) -> None:
        # Names that differ only at their ends could not be told apart in a list as narrow as the box.
        widest = self.view().sizeHintForColumn(0) + self.view().verticalScrollBar().sizeHint().width() + 8
        self.view().setMinimumWidth(min(widest, _WIDEST_LIST))
        super().showPopup()

    def paintEvent(self, event: QPaintEvent) -> None:
        """Paint the label elided; Qt would cut it off in the middle of a letter."""
        box, look = QStyle.ComplexControl.CC_ComboBox, QStyleOptionComboBox()
        self.initStyleOption(look)
        room = self.style().subControlRect(box, look, QStyle.SubControl.SC_ComboBoxEditField, self).width()
        room -= 0 if look.currentIcon.isNull() else look.iconSize.width() + 6
        text = look.currentText or self.placeholderText()
        look.currentText = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, room)
        painter = QStylePainter(self)
        with painter:
            painter.drawComplexControl(box, look)
            painter.drawControl(QStyle.ControlElement.CE_ComboBoxLabel, look)

    def wheelEvent(self, event: QWheelEvent) -> None:
        # Scrolling a form must not change what is in it.
        event.ignore()


def page_buttons(turn: Callable[[int], object], kind: str = "") -> tuple[Button, Button]:
    """Return Previous and Next buttons, which call `turn` with -1 and 1."""
    back = Button("", lambda: turn(-1), icon="caret-left", kind=kind, tip="Previous page")
    return back, Button("", lambda: turn(1), icon="caret-right", kind=kind, tip="Next page")


def check_box(name: str) -> QCheckBox:
    box = QCheckBox(name.replace("&", "&&"))
    box.setAccessibleName(name)
    return box


def line_edit(name: str, placeholder: str = "") -> QLineEdit:
    edit = QLineEdit(placeholderText=placeholder)
    edit.setAccessibleName(name)
    return edit


class CodeView(QPlainTextEdit):
    """Read-only text in the fixed-width font."""

    def __init__(self, name: str, kind: str = "") -> None:
        super().__init__(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.setProperty("kind", kind)
        self.setAccessibleName(name)
        self.setFont(theme().code_font())


def text_edit(name: str, placeholder: str = "", *, lines: int = 3) -> QPlainTextEdit:
    edit = QPlainTextEdit(placeholderText=placeholder, tabChangesFocus=True)
    edit.setAccessibleName(name)
    edit.setFixedHeight(lines * edit.fontMetrics().lineSpacing() + 18)
    return edit
