"""The automation cycle drawn as stages, with each archetype under the one that it has reached."""

from collections.abc import Callable, Mapping
from functools import partial

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPaintEvent, QPen, QPolygonF
from PySide6.QtWidgets import QWidget

from greenroom.core.schema.automation import LoopStage, PipelineStatus

from ....bridge.store import WindowState
from ....theme import TIGHT, theme
from ....widgets.basics import Button, Glyph, Label
from ....widgets.layout import clear, column, grid
from ....wording import shortened, tooltip

ICONS: dict[LoopStage, str] = {
    "record": "path",
    "score": "scales",
    "train": "graduation-cap",
    "benchmark": "target",
    "gate": "shield-check",
    "deploy": "rocket-launch",
    "serve": "chat-circle-text",
}
NAMES_SHOWN = 3
_TIP_CHARACTERS = 600
_RADIUS, _ARCH, _BEND, _NAME_WIDTH = 21, 16, 10, 86
_CENTRE = Qt.AlignmentFlag.AlignHCenter


class AutomationDiagram(QWidget):
    def __init__(self, store: WindowState, choose: Callable[[str], object]) -> None:
        super().__init__()
        self._store, self._choose = store, choose
        self._here, self._tone = -1, "accent"
        self._placed: object = None
        self._glyphs = [Glyph(icon, "muted", 20) for icon in ICONS.values()]
        self._titles = [Label(stage.capitalize(), "strong") for stage in ICONS]
        self._holders = {stage: column(gap=2) for stage in ICONS}
        layout = grid(TIGHT)
        layout.setContentsMargins(0, _ARCH + 2, 0, 0)
        layout.setRowMinimumHeight(0, 2 * _RADIUS + 4)
        for place, holder in enumerate(self._holders.values()):
            layout.addWidget(self._glyphs[place], 0, place, Qt.AlignmentFlag.AlignCenter)
            layout.addWidget(self._titles[place], 1, place, _CENTRE)
            layout.addLayout(holder, 2, place, Qt.AlignmentFlag.AlignTop)
            layout.setColumnStretch(place, 1)
            layout.setColumnMinimumWidth(place, _NAME_WIDTH + 28)
        self.setLayout(layout)

    def draw(self, everyone: Mapping[str, LoopStage], chosen: PipelineStatus, tone: str) -> None:
        self._here, self._tone = list(ICONS).index(chosen.stage), tone
        self.setAccessibleName(f"The automation cycle: {chosen.archetype} is at {chosen.stage}")
        for place, (glyph, icon) in enumerate(zip(self._glyphs, ICONS.values(), strict=True)):
            glyph.set(icon, "card" if place == self._here else "accent" if place < self._here else "muted")
        others = ((stage, name) for name, stage in everyone.items() if name != chosen.archetype)
        placed = [(chosen.stage, chosen.archetype), *others]
        # Only on a change, or a button would lose the keyboard's focus every second.
        if (placed, theme().scheme) != self._placed:
            self._placed = placed, theme().scheme
            for stage in ICONS:
                self._fill(stage, [name for at, name in placed if at == stage], chosen.archetype)
        self.update()

    def _fill(self, stage: LoopStage, names: list[str], chosen: str) -> None:
        clear(holder := self._holders[stage])
        shown = names if len(names) <= NAMES_SHOWN else names[: NAMES_SHOWN - 1]
        for name in shown:
            short = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideRight, _NAME_WIDTH)
            button = Button(short, partial(self._choose, name), kind="pick", tip=name)
            button.setAccessibleName(f"{name} at {stage}")
            button.setIcon(theme().icon("dot", self._store.color(name)))
            button.setProperty("tone", "accent" if name == chosen else "")
            holder.addWidget(button, 0, _CENTRE)
        if rest := names[len(shown) :]:
            more = Label(f"and {len(rest):,} more", "small")
            more.setToolTip(tooltip(shortened(", ".join(rest), _TIP_CHARACTERS)))
            holder.addWidget(more, 0, _CENTRE)

    def paintEvent(self, event: QPaintEvent) -> None:
        centres = [glyph.geometry().toRectF().center() for glyph in self._glyphs]
        first, last, top = centres[0], centres[-1], centres[0].y() - _RADIUS - _ARCH
        arch = QPainterPath(last - QPointF(0, _RADIUS + 3))
        arch.lineTo(last.x(), top + _BEND)
        arch.quadTo(last.x(), top, last.x() - _BEND, top)
        arch.lineTo(first.x() + _BEND, top)
        arch.quadTo(first.x(), top, first.x(), top + _BEND)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.strokePath(arch, QPen(theme().color("outline"), 1.5, Qt.PenStyle.DashLine))
            _head(painter, first - QPointF(0, _RADIUS + 1), QPointF(0, 1), "outline")
            for place, centre in enumerate(centres):
                reach = QPointF(_RADIUS + 6, 0)
                if place:
                    token = "accent" if place <= self._here else "outline"
                    painter.setPen(QPen(theme().color(token), 1.5))
                    painter.drawLine(centres[place - 1] + reach, centre - reach - QPointF(4, 0))
                    _head(painter, centre - reach, QPointF(1, 0), token)
                fill = self._tone if place == self._here else "accent_soft" if place < self._here else "track"
                painter.setPen(Qt.PenStyle.NoPen)
                painter.setBrush(theme().color(fill))
                painter.drawEllipse(centre, _RADIUS, _RADIUS)


def _head(painter: QPainter, tip: QPointF, way: QPointF, token: str) -> None:
    back, side = tip - way * 7, QPointF(way.y(), way.x()) * 4
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(theme().color(token))
    painter.drawPolygon(QPolygonF([tip, back + side, back - side]))
