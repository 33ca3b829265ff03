"""One device: a memory gauge, its readings, and who holds the memory."""

import math

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Device
from greenroom.core.schema.status import Owner

from ...theme import PAD, TIGHT, theme
from ...widgets.basics import Glyph, Label, Line
from ...widgets.layout import Card, column, grid, row
from ...wording import DASH, number, size

OWNERS: dict[Owner, str] = {
    "base": "Bases",
    "adapter": "Adapters",
    "cache": "Caches",
    "job": "Training",
    "other": "Other",
}
# The gauge runs clockwise from lower left to lower right, in Qt's degrees.
_START, _SWEEP = 215, -250


def memory_share(device: Device) -> float | None:
    return device.used_bytes / device.total_bytes if device.used_bytes is not None and device.total_bytes else None


class Gauge(QWidget):
    """An arc divided among the owners, with a tick at the budget."""

    def __init__(self) -> None:
        super().__init__()
        self.setFixedSize(168, 140)
        self.setAccessibleName("Memory")
        self._parts: list[tuple[str, float]] = []
        self._budget: float | None = None
        self._words = (DASH, "")

    def set(self, device: Device) -> None:
        share, total = memory_share(device), device.total_bytes or 1
        parts: list[tuple[str, float]] = []
        if share is not None:
            held = {owner: device.owners.get(owner, 0) for owner in OWNERS}
            # The memory budget may have reserved more than is touched yet; the arc ends at the true reading.
            scale = share / (sum(held.values()) or 1)
            parts = [(owner, round(count * scale, 3)) for owner, count in held.items() if count] or [("other", share)]
        budget = min(device.budget_bytes / total, 1) if device.total_bytes and device.budget_bytes else None
        words = (size(device.used_bytes), f"of {size(device.total_bytes)}" if device.total_bytes else "no reading")
        if (parts, budget, words) != (self._parts, self._budget, self._words):
            self._parts, self._budget, self._words = parts, budget, words
            self.setAccessibleDescription(" ".join(words))
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        look, ring = theme(), QRectF(12, 12, 144, 144)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)

            def arc(token: str, start: float, share: float) -> None:
                painter.setPen(QPen(look.color(token), 13, c=Qt.PenCapStyle.FlatCap))
                painter.drawArc(ring, round((_START + _SWEEP * start) * 16), round(_SWEEP * share * 16))

            arc("track", 0, 1)
            reached = 0.0
            for owner, share in self._parts:
                arc(owner, reached, share)
                reached += share
            if self._budget is not None:
                angle = math.radians(_START + _SWEEP * self._budget)
                outward = QPointF(math.cos(angle), -math.sin(angle))
                painter.setPen(QPen(look.color("muted"), 2))
                painter.drawLine(ring.center() + outward * 63, ring.center() + outward * 81)
            lines = ((look.font("figure", strong=True), "text", -6), (look.font("small"), "muted", 17))
            for text, (font, token, drop) in zip(self._words, lines, strict=True):
                painter.setFont(font)
                painter.setPen(look.color(token))
                painter.drawText(ring.translated(0, drop), Qt.AlignmentFlag.AlignCenter, text)


class DeviceCard(Card):
    def __init__(self, short_name: str) -> None:
        super().__init__()
        self._short_name = short_name
        self._title, self._name = Label(kind="heading"), Line(tone="muted")
        self._unused = Label("not used", "badge")
        self.problem = Label(kind="small", tone="warning", wrap=True)
        self.gauge = Gauge()
        self.owners = {owner: Label() for owner in OWNERS}
        self.readings = {name: Label() for name in ("Load", "Temperature", "Power", "Budget")}
        legend = grid()
        legend.setHorizontalSpacing(TIGHT)
        legend.setColumnStretch(1, 1)
        for place, (owner, label) in enumerate(self.owners.items()):
            legend.addWidget(Glyph("dot", owner), place, 0)
            legend.addWidget(Label(OWNERS[owner], tone="muted"), place, 1)
            legend.addWidget(label, place, 2, Qt.AlignmentFlag.AlignRight)
        for label in (*self.owners.values(), *self.readings.values()):
            label.setFont(theme().font(figures=True))
        readings = row(*(column(Label(name, "small"), label, gap=2) for name, label in self.readings.items()))
        heading = row(self._title, (self._name, 1), self._unused)
        middle = row(self.gauge, (column(None, legend, None), 1), gap=24)
        self.setLayout(column(heading, self.problem, (middle, 1), readings, margin=PAD))

    def set(self, device: Device) -> None:
        self.setAccessibleName(f"{self._short_name}, {device.name}")
        self._title.setText(device.name if device.kind == "cpu" else self._short_name)
        self._name.setText("" if device.kind == "cpu" else device.name)
        self._unused.setVisible(not device.usable)
        self.problem.say(device.problem)
        self.gauge.set(device)
        for owner, label in self.owners.items():
            # Our own share is in the memory budget; the rest is known only from a reading.
            label.setText(size(device.owners.get(owner, None if device.used_bytes is None else 0)))
        limited = device.power_w is not None and device.power_limit_w
        power = f"{{:.0f}} / {device.power_limit_w:.0f} W" if limited else "{:.0f} W"
        self.readings["Load"].setText(number(device.utilization, "{:.0f}%"))
        self.readings["Temperature"].setText(number(device.temperature_c, "{:.0f} °C"))
        self.readings["Power"].setText(number(device.power_w, power))
        self.readings["Budget"].setText(size(device.budget_bytes or None))
