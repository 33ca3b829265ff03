"""The design tokens, and the style sheet, palette, fonts and icons made from them."""

import json
import tomllib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any, cast

from PySide6.QtCore import QObject, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPainter, QPalette, QPixmap
from PySide6.QtWidgets import QApplication, QWidget

import greenroom.resources

from .observe import Observable

# The sides that the window uses, and their doubles. Qt scales the nearest down for any other.
_SIDES = (16, 18, 20, 32, 36, 44, 88)
_GLYPH_SHARE, _DOT_MARGIN = 0.875, 0.22


@cache
def _phosphor() -> tuple[str, dict[str, str]]:
    """Load the icon font, and return its family and code points. Importing QtAwesome takes a sixth of the start."""
    package = find_spec("qtawesome")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("QtAwesome, which has the window's icons, is missing. Install Greenroom again.")
    fonts = Path(package.origin).with_name("fonts")
    loaded = QFontDatabase.addApplicationFontFromData(next(fonts.glob("phosphor*.ttf")).read_bytes())
    codes = json.loads(next(fonts.glob("phosphor*.json")).read_bytes())
    return QFontDatabase.applicationFontFamilies(loaded)[0], codes


def _drawn(name: str, color: str, side: int) -> QPixmap:
    pixmap, box = QPixmap(side, side), QRectF(0, 0, side, side)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        if name == "dot":
            margin = side * _DOT_MARGIN
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(color))
            painter.drawEllipse(box.adjusted(margin, margin, -margin, -margin))
        else:
            family, codes = _phosphor()
            font = QFont(family)
            font.setPixelSize(round(side * _GLYPH_SHARE))
            painter.setFont(font)
            painter.setPen(QColor(color))
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, chr(int(codes[name], 16)))
    return pixmap


@cache
def icon(name: str, color: str, disabled_color: str) -> QIcon:
    made = QIcon()
    for side in _SIDES:
        pixmap = _drawn(name, color, side)
        made.addPixmap(pixmap)
        # Or Qt would tint it in a selected row.
        made.addPixmap(pixmap, QIcon.Mode.Selected)
        made.addPixmap(_drawn(name, disabled_color, side), QIcon.Mode.Disabled)
    return made


_RESOURCES = Path(greenroom.resources.__file__).parent
LOGO = _RESOURCES / "icons" / "greenroom.svg"
MODES = ("system", "light", "dark")

# Spacing, in device-independent pixels.
TIGHT, GAP, PAD, MARGIN = 4, 8, 14, 18

_Role = QPalette.ColorRole
_PALETTE = {
    "window": (_Role.Window, _Role.AlternateBase),
    "card": (_Role.Base, _Role.Button, _Role.ToolTipBase),
    "text": (_Role.WindowText, _Role.Text, _Role.ButtonText, _Role.ToolTipText),
    "faint": (_Role.PlaceholderText,),
    "outline": (_Role.Mid, _Role.Dark),
    "accent": (_Role.Highlight, _Role.Link, _Role.Accent),
    "on_accent": (_Role.HighlightedText,),
}


class Theme(Observable):
    def __init__(self) -> None:
        super().__init__()
        self._tokens: dict[str, Any] = tomllib.loads(_read("tokens.toml"))
        self._app = cast(QApplication, QApplication.instance())
        self.mode = "system"
        self.chosen = Observable()
        """Changes with the mode, even when the colours do not."""
        self.scheme = self.style_sheet = self.markdown_css = ""
        self._app.setStyle("Fusion")
        font = self._app.font()
        font.setFamilies([*filter(QFontDatabase.hasFamily, self._tokens["fonts"]), font.family()])
        font.setPixelSize(self._tokens["size"]["body"])
        self._app.setFont(font)
        self._app.styleHints().colorSchemeChanged.connect(self._apply)
        self._apply()

    def choose(self, mode: str) -> None:
        self.mode = mode if mode in MODES else "system"
        self._apply()
        self.chosen.changed.emit()

    def apply_to(self, window: QWidget) -> None:
        """Style one window. An application-wide sheet would restyle a page at each level of nesting as it is built."""
        _StyleSheetBinder(self, window)

    def _apply(self) -> None:
        system = "dark" if self._app.styleHints().colorScheme() == Qt.ColorScheme.Dark else "light"
        scheme = system if self.mode == "system" else self.mode
        if scheme == self.scheme:
            return
        self.scheme = scheme
        palette = QPalette(self.color("card"), self.color("window"))
        for token, roles in _PALETTE.items():
            for role in roles:
                palette.setColor(role, self.color(token))
        self._app.setPalette(palette)
        names = {**self._tokens["size"], **self._tokens[scheme], "scheme": scheme}
        self.style_sheet = Template(_read("window.qss")).substitute(names, icons=LOGO.parent.as_posix())
        self.markdown_css = Template(_read("markdown.css")).substitute(names, code_font=self.code_font().family())
        self.changed.emit()

    def color(self, token: str | int) -> QColor:
        """Return a named colour or, for a number, that of an archetype or a plot's line."""
        colors = self._tokens[self.scheme]
        return QColor(colors[token] if isinstance(token, str) else colors["series"][token % len(colors["series"])])

    def font(self, size: str = "body", *, strong: bool = False, figures: bool = False) -> QFont:
        """Return a font. `figures` gives every digit one width, so that numbers line up and do not jitter."""
        font = self._app.font()
        font.setPixelSize(self._tokens["size"][size])
        if strong:
            font.setWeight(QFont.Weight.DemiBold)
        if figures:
            font.setFeature(QFont.Tag("tnum"), 1)
        return font

    def code_font(self) -> QFont:
        font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
        font.setPixelSize(self._tokens["size"]["small"])
        return font

    def icon(self, name: str, token: str | int = "muted") -> QIcon:
        """Return a Phosphor icon, or a dot for 'dot'."""
        return icon(name, self.color(token).name(), self.color("faint").name())


class _StyleSheetBinder(QObject):
    def __init__(self, look: Theme, window: QWidget) -> None:
        super().__init__(window)
        self._look, self._window = look, window
        look.changed.connect(self._restyle)
        self._restyle()

    def _restyle(self) -> None:
        self._window.setStyleSheet(self._look.style_sheet)


def _read(name: str) -> str:
    return (_RESOURCES / "styles" / name).read_text(encoding="utf-8")


@cache
def theme() -> Theme:
    """Return the application's one theme."""
    return Theme()
