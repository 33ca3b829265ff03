"""Phosphor's icons, drawn once for each colour."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPainter, QPixmap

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
