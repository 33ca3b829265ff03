"""A pyqtgraph line plot in the theme's colours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10, nan
from typing import Any

import numpy
import pyqtgraph
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QFontMetrics
from PySide6.QtWidgets import QGraphicsPathItem, QWidget

from ..theme import theme
from .layout import column

Format = Callable[[float], str]
Span = tuple[float, float]
# Smoothing the edges of a longer line costs more than a frame.
SMOOTH_POINTS = 2000
JOINED_POINTS = 120
# Pixels by which a label may pass the end of its axis before pyqtgraph drops it.
LABEL_OVERHANG = 40


@dataclass(frozen=True)
class Series:
    x: Sequence[float]
    y: Sequence[float | None]
    """None leaves a gap."""
    color: str | int
    filled: bool = False
    marked: bool = False
    faint: bool = False
    dashed: bool = False


@dataclass(frozen=True)
class Band:
    x: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    color: str | int


class Plot(QWidget):
    """A line plot, which its owner redraws when the theme changes. Without `x_format` it has no lower axis."""

    def __init__(self, name: str, y_format: Format, x_format: Format | None = None) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.series: Sequence[Series] = ()
        view = pyqtgraph.PlotWidget(background=None, enableMenu=False)
        view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        # So that the wheel scrolls the page.
        view.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        view.sizeHint = self.minimumSize
        view.setMinimumSize(1, 1)
        self._item = view.getPlotItem()
        self._item.hideButtons()
        self._item.disableAutoRange()
        self._item.setContentsMargins(0, 7, 14, 0 if x_format else 7)
        self._item.showAxis("bottom", x_format is not None)
        self._item.getAxis("left").setWidth(QFontMetrics(theme().font("small")).horizontalAdvance("88.8 GB") + 12)
        self._item.getAxis("bottom").setStyle(tickTextOffset=6)
        self._item.getAxis("left").setStyle(tickTextOffset=7)
        # Drawn as a curve: with its own grid, an axis drops the labels at its two ends.
        self._rules = self._item.plot()
        self._formats = {"left": y_format, "bottom": x_format or str}
        self._curves: list[Any] = []
        self._bands: list[QGraphicsPathItem] = []
        self._ticks: object = None
        self.setLayout(column(view))

    @property
    def area(self) -> QRectF:
        """Return the plotting area, in this widget's pixels."""
        return QRectF(self._item.vb.sceneBoundingRect())

    def leave_above(self, pixels: int) -> None:
        _, _, right, bottom = self._item.layout.getContentsMargins()
        self._item.layout.setContentsMargins(1, pixels + 1, right, bottom)

    def to_pixels(self, x: float, y: float = 0) -> QPointF:
        return QPointF(self._item.vb.mapViewToScene(QPointF(x, y)))

    def x_at(self, pixel: float) -> float:
        return float(self._item.vb.mapSceneToView(QPointF(pixel, 0)).x())

    def draw(
        self,
        series: Sequence[Series],
        x_ticks: Sequence[float],
        y_ticks: Sequence[float],
        *,
        bands: Sequence[Band] = (),
        across: Span | None = None,
        up: Span | None = None,
    ) -> None:
        """Draw the series. Each axis runs from its first tick to its last, unless `across` or `up` gives its ends."""
        self.series = series
        self._draw_axes(x_ticks, y_ticks, across or (x_ticks[0], x_ticks[-1]), up or (y_ticks[0], y_ticks[-1]))
        self._draw_bands(bands)
        while len(self._curves) > len(series):
            self._item.removeItem(self._curves.pop())
        while len(self._curves) < len(series):
            self._curves.append(self._item.plot())
            self._curves[-1].setDownsampling(auto=True, method="peak")
        for curve, line in zip(self._curves, series, strict=True):
            color, wash = theme().color(line.color), theme().color(line.color)
            wash.setAlpha(34)
            color.setAlpha(70 if line.faint else 255)
            smooth = len(line.x) <= SMOOTH_POINTS
            # In the screen's own pixels. A long line stays at one, as a wider pen is many times slower.
            width = (1 if line.faint else 1.5) * self.devicePixelRatio() if smooth else 1
            style = Qt.PenStyle.DashLine if line.dashed else Qt.PenStyle.SolidLine
            # Qt is many times slower at a long, jagged path than at its pieces, but their joints show in a short one.
            curve.curve.setSegmentedLineMode("on" if len(line.x) > JOINED_POINTS else "off")
            curve.setData(
                list(line.x),
                [nan if value is None else value for value in line.y],
                connect="finite",
                antialias=smooth,
                pen=pyqtgraph.mkPen(color, width=width, style=style),
                fillLevel=0 if line.filled and smooth else None,
                fillBrush=wash,
                symbol="o" if line.marked else None,
                symbolSize=6,
                symbolPen=None,
                symbolBrush=color,
            )

    def _draw_bands(self, bands: Sequence[Band]) -> None:
        while len(self._bands) > len(bands):
            self._item.removeItem(self._bands.pop())
        while len(self._bands) < len(bands):
            self._bands.append(QGraphicsPathItem())
            self._bands[-1].setPen(Qt.PenStyle.NoPen)
            self._bands[-1].setZValue(-1)
            self._item.addItem(self._bands[-1])
        for shape, band in zip(self._bands, bands, strict=True):
            wash = theme().color(band.color)
            wash.setAlpha(40)
            shape.setBrush(wash)
            outline = numpy.array([*band.x, *band.x[::-1]]), numpy.array([*band.high, *band.low[::-1]])
            shape.setPath(pyqtgraph.arrayToQPath(*outline))

    def _draw_axes(self, x_ticks: Sequence[float], y_ticks: Sequence[float], across: Span, up: Span) -> None:
        look = theme()
        if self._ticks == (x_ticks, y_ticks, across, up, look.scheme):
            return
        self._ticks = (x_ticks, y_ticks, across, up, look.scheme)
        for side, ticks in (("left", y_ticks), ("bottom", x_ticks)):
            axis = self._item.getAxis(side)
            axis.setPen(pyqtgraph.mkPen(None))
            axis.setTextPen(look.color("muted"))
            axis.setStyle(tickFont=look.font("small"), tickLength=0, tickAlpha=0, hideOverlappingLabels=LABEL_OVERHANG)
            axis.setTicks([[(tick, self._formats[side](tick)) for tick in ticks]])
        heights = [tick for tick in y_ticks for _ in range(2)]
        self._rules.setData([*across] * len(y_ticks), heights, connect="pairs", pen=look.color("border"))
        self._item.setXRange(*across, padding=0.012)
        self._item.setYRange(*up, padding=0.03)


def round_ticks(top: float, most: int = 4, least_step: float = 1e-12) -> list[float]:
    """Return ticks from 0 to at least `top`, in no more than `most` round steps."""
    power = least_step
    while True:
        for step in (power, 2 * power, 5 * power):
            if step * most >= top * 0.999999:
                count = next(count for count in range(1, most + 1) if step * count >= top * 0.999999)
                return [step * place for place in range(count + 1)]
        power *= 10


def ticks_around(low: float, high: float, most: int = 4, least_step: float = 0) -> list[float]:
    """Return ticks that cover `low` to `high`, in no more than `most` round steps, which must be 2 or more."""
    if high - low <= 1e-9 * abs(high):
        # A flat line: up from zero, where it means something.
        low, high = (min(low, 0), max(high, 0)) if high else (0, 1)
    power = max(10.0 ** floor(log10((high - low) / most)), least_step)
    while True:
        for step in (power, 2 * power, 5 * power):
            first, last = floor(low / step + 1e-9), ceil(high / step - 1e-9)
            if last - first <= most:
                return [step * place for place in range(first, last + 1)]
        power *= 10
