"""A plot of curves over steps that can be zoomed, and read off with the pointer or the keys."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from PySide6.QtCore import QEvent, QPointF, QRectF, Qt
from PySide6.QtGui import (
    QFocusEvent,
    QHideEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QWidget

from ...observe import Value
from ...theme import theme
from ...widgets.plot import Format, Plot, Span, ticks_around
from ...wording import figure
from .curve import Curve

FEWEST_STEPS = 4
DRAG_PIXELS = 6
NAME_ROOM = 8
# The share of its height by which a curve may pass the last tick, so that 1.02 does not stretch the axis to 1.5.
OVERSHOOT = 0.1
KEYS = "Left and Right read off values, + and - zoom, and 0 shows all steps."


class Scale(NamedTuple):
    words: Format = figure
    includes: tuple[float, ...] = ()
    """Values that the axis always reaches."""
    unit: float = 1
    """Ticks are round in this."""


class SharedViewRange:
    """The step range and the cursor that a set of charts share."""

    def __init__(self) -> None:
        self.whole: Span = (0, 1)
        self.zoom = Value[Span | None](None)
        self.cursor = Value[int | None](None)

    @property
    def across(self) -> Span:
        return self.zoom.value or self.whole

    def frame(self, low: float, high: float) -> None:
        start, end = self.whole
        width = max(high - low, FEWEST_STEPS)
        low = max(min((low + high - width) / 2, end - width), start)
        self.zoom.set(None if width >= end - start else (low, low + width))

    def magnify(self, factor: float, about: float) -> None:
        low, high = self.across
        self.frame(about - (about - low) / factor, about + (high - about) / factor)

    def reset(self) -> None:
        self.zoom.set(None)


class _Overlay(QWidget):
    """A transparent layer over the plot, for what moves with the pointer."""

    def __init__(self, parent: QWidget, paint: Callable[[QPainter], None]) -> None:
        super().__init__(parent)
        self._paint = paint
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setFont(theme().font("small", figures=True))
            self._paint(painter)


class Chart(Plot):
    def __init__(self, name: str, scale: Scale, view_range: SharedViewRange) -> None:
        super().__init__(name, scale.words, _step_label)
        self._scale, self._view_range = scale, view_range
        self.curves: Sequence[Curve] = ()
        self.marks: Mapping[int, str] = {}
        self._pointed = False
        self._drag: Span | None = None
        self._overlay = _Overlay(self, self._paint)
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setAccessibleDescription(KEYS)
        view_range.cursor.changed.connect(self._cursor_moved)

    def show_curves(self, curves: Sequence[Curve], marks: Mapping[int, str]) -> None:
        """Draw the curves. `marks` names the steps at which something new begins."""
        if bool(marks) != bool(self.marks):
            self.leave_above(NAME_ROOM if marks else 0)
        self.curves, self.marks = curves, marks
        across, unit = self._view_range.across, self._scale.unit
        strokes = [curve.strokes(across, max(self.width() // 2, 100)) for curve in curves]
        lines, bands = [line for own, _ in strokes for line in own], [band for _, own in strokes for band in own]
        heights = [*(line.y for line in lines), *(band.low for band in bands), *(band.high for band in bands)]
        reach = [y for values in (*heights, self._scale.includes) for y in values if y is not None] or [0, 1]
        low, high = min(reach), max(reach)
        slack, most = (high - low) * OVERSHOOT, min(max(self.height() // 28, 3), 6)
        ticks = [tick * unit for tick in ticks_around((low + slack) / unit, (high - slack) / unit, most)]
        along = ticks_around(*across, min(max(self.width() // 60, 3), 10), least_step=1)
        along = [tick for tick in along if across[0] <= tick <= across[1]]
        self.draw(lines, along, ticks, bands=bands, across=across, up=(min(low, ticks[0]), max(high, ticks[-1])))
        self._overlay.update()

    def readout(self) -> list[tuple[Curve, int, str]]:
        """Return each curve that has a value at the cursor, with that point's index and its label."""
        step, words, found = self._view_range.cursor.value, self._scale.words, []
        for curve in self.curves:
            if step is not None and (place := curve.place_of(step)) is not None:
                text = f"{curve.name}  {words(curve.values[place])}"
                if curve.spread is not None:
                    text += f" ± {words(curve.spread[place])}"
                if curve.window > 1:
                    text += f"  (smoothed {words(curve.average_at(place))})"
                if curve.steps[place] != step:
                    text += f"  (step {curve.steps[place]:,.0f})"
                found.append((curve, place, text))
        return found

    def _cursor_moved(self) -> None:
        self._overlay.update()

    def _paint(self, painter: QPainter) -> None:
        look, area, (low, high) = theme(), self.area, self._view_range.across
        for step, name in self.marks.items():
            if low < step - 0.5 < high:
                x = self.to_pixels(step - 0.5).x()
                painter.setPen(QPen(look.color("faint"), 1, Qt.PenStyle.DashLine))
                painter.drawLine(QPointF(x, area.top()), QPointF(x, area.bottom()))
                tag = QRectF(0, 0, painter.fontMetrics().horizontalAdvance(name) + 8, painter.fontMetrics().height())
                tag.moveLeft(min(x - tag.width() / 2, self.width() - tag.width()))
                painter.setPen(look.color("muted"))
                painter.drawText(tag, Qt.AlignmentFlag.AlignCenter, name)
        if self.hasFocus():
            painter.setPen(look.color("accent"))
            painter.drawRect(self.rect().adjusted(0, 0, -1, -1))
        if self._drag:
            wash = look.color("accent")
            wash.setAlpha(45)
            left, right = sorted(min(max(x, area.left()), area.right()) for x in self._drag)
            painter.fillRect(QRectF(left, area.top(), right - left, area.height()), wash)
        elif (cursor := self._view_range.cursor.value) is not None and low <= cursor <= high:
            x = self.to_pixels(cursor).x()
            painter.setPen(look.color("faint"))
            painter.drawLine(QPointF(x, area.top()), QPointF(x, area.bottom()))
            if self._pointed or self.hasFocus():
                self._paint_readout(painter, cursor, x)

    def _paint_readout(self, painter: QPainter, step: int, x: float) -> None:
        look, rows, metrics = theme(), self.readout(), painter.fontMetrics()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(look.color("card"))
        points = [self.to_pixels(curve.steps[place], curve.average_at(place)) for curve, place, _ in rows]
        for (curve, _, _), point in zip(rows, points, strict=True):
            painter.setBrush(look.color(curve.color))
            if self.area.left() <= point.x() <= self.area.right():
                painter.drawEllipse(point, 4, 4)
        title, line = f"Step {step:,}", metrics.height() + 1
        widest = max([metrics.horizontalAdvance(title), *(metrics.horizontalAdvance(row[2]) + 12 for row in rows)])
        box = QRectF(0, 1.5, min(widest + 16, self.width() - 2), line * (len(rows) + 1) + 10)
        beside = x + 10 if x < self.area.center().x() else x - 10 - box.width()
        box.moveLeft(round(max(min(beside, self.width() - box.width() - 2), 0)) + 0.5)
        if points and box.contains(points[0]):
            box.moveTop(max(self.height() - box.height() - 1.5, 1.5))
        painter.setPen(look.color("outline"))
        painter.setBrush(look.color("card"))
        painter.drawRoundedRect(box, 5, 5)
        left, base = box.left() + 8, box.top() + 5 + metrics.ascent()
        painter.setPen(look.color("muted"))
        painter.drawText(QPointF(left, base), title)
        for number, (curve, _, text) in enumerate(rows, start=1):
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(look.color(curve.color))
            painter.drawEllipse(QPointF(left + 3, base + number * line - 4), 3.5, 3.5)
            painter.setPen(look.color("text"))
            painter.drawText(QPointF(left + 12, base + number * line), text)

    def _point_at(self, step: float) -> None:
        low, high = self._view_range.across
        last = max((curve.steps[-1] for curve in self.curves), default=high)
        self._view_range.cursor.set(round(max(min(step, high, last), low, 1)))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._overlay.resize(self.size())
        self._overlay.raise_()
        self.show_curves(self.curves, self.marks)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() == Qt.MouseButton.LeftButton:
            self._drag = (event.position().x(),) * 2

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._pointed = True
        if self._drag:
            self._drag = (self._drag[0], event.position().x())
        self._point_at(self.x_at(event.position().x()))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        drag, self._drag = self._drag, None
        if drag and abs(event.position().x() - drag[0]) >= DRAG_PIXELS:
            low, high = self._view_range.across
            self._view_range.frame(*sorted(min(max(self.x_at(x), low), high) for x in (drag[0], event.position().x())))
        self._overlay.update()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._view_range.reset()

    def wheelEvent(self, event: QWheelEvent) -> None:
        # The bare wheel scrolls the page.
        event.setAccepted(bool(event.modifiers() & Qt.KeyboardModifier.ControlModifier))
        if event.isAccepted():
            self._view_range.magnify(1.25 ** (event.angleDelta().y() / 120), self.x_at(event.position().x()))

    def leaveEvent(self, event: QEvent) -> None:
        self._pointed = False
        self._view_range.cursor.set(None)

    def hideEvent(self, event: QHideEvent) -> None:
        self.leaveEvent(event)

    def focusOutEvent(self, event: QFocusEvent) -> None:
        self._view_range.cursor.set(None)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        view_range, (low, high) = self._view_range, self._view_range.across
        step = (low + high) / 2 if view_range.cursor.value is None else view_range.cursor.value
        match event.key():
            case Qt.Key.Key_Left | Qt.Key.Key_Right:
                step += max((high - low) / 50, 1) * (1 if event.key() == Qt.Key.Key_Right else -1)
                if beyond := step - min(max(step, low), high):
                    view_range.frame(low + beyond, high + beyond)
                self._point_at(step)
            case Qt.Key.Key_Plus | Qt.Key.Key_Equal:
                view_range.magnify(2, step)
            case Qt.Key.Key_Minus:
                view_range.magnify(0.5, step)
            case Qt.Key.Key_0:
                view_range.reset()
            case _:
                super().keyPressEvent(event)


def _step_label(step: float) -> str:
    return f"{step / 1000:,.0f}k" if step and not step % 1000 else f"{step:,.0f}"
