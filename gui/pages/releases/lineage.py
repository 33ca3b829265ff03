"""An archetype's versions, drawn as a tree that grows upwards from the base."""

from collections.abc import Callable
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QPainter, QPainterPath, QPen
from PySide6.QtWidgets import QStyle, QStyledItemDelegate, QStyleOptionViewItem

from greenroom.core.schema.lineage import LineageRow, made_by

from ...theme import GAP, PAD, theme
from ...widgets.table import Column, Index, RecordTable
from ...wording import joined, moment

ROW, LANE, DOT = 54, 18, 5
_FIRST_LINE, _SECOND_LINE, _LINE = 8, 28, 18


class LineageNode(NamedTuple):
    branch: LineageRow
    color: str | int
    marks: dict[str, str]
    """Each badge, with its tone."""
    score: str


def _reading(node: LineageNode) -> str:
    return joined(node.branch.name, *node.marks, node.score, made_by(node.branch.version))


class _Delegate(QStyledItemDelegate):
    def __init__(self, node: Callable[[Index], LineageNode]) -> None:
        super().__init__()
        self._node = node
        self.lanes = 1

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(0, ROW)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        node, box = self._node(index), QRectF(option.rect)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(theme().color("hover" if option.state & QStyle.StateFlag.State_HasFocus else "track"))
            painter.drawRoundedRect(box.adjusted(1, 1, -1, -1), 6, 6)
        # Many lanes crowd together rather than push the words out.
        gap = min(LANE, box.width() / 3 / self.lanes)
        _paint_lines(painter, node, box, gap)
        _paint_words(painter, node, box.adjusted(PAD + gap * self.lanes, 0, -GAP - 2, 0))
        painter.restore()


def _paint_lines(painter: QPainter, node: LineageNode, box: QRectF, gap: float) -> None:
    branch, look, level = node.branch, theme(), box.top() + _FIRST_LINE + _LINE / 2

    def x(lane: int) -> float:
        return box.left() + PAD + gap * lane

    lines, center = QPainterPath(), QPointF(x(branch.lane), level)
    for lane in branch.above:
        lines.moveTo(x(lane), box.top())
        lines.lineTo(x(lane), level if lane == branch.lane else box.bottom())
    if branch.parent_lane is not None:
        bend, end = (level + box.bottom()) / 2, x(branch.parent_lane)
        lines.moveTo(center)
        lines.cubicTo(center.x(), bend + 6, end, bend - 2, end, box.bottom())
    painter.strokePath(lines, QPen(look.color("faint"), 1.5, Qt.PenStyle.SolidLine, Qt.PenCapStyle.FlatCap))
    live = "live" in node.marks
    color = look.color(node.color if branch.version or live else "faint")
    if live:
        halo = look.color(node.color)
        halo.setAlpha(60)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(halo)
        painter.drawEllipse(center, 2 * DOT, 2 * DOT)
    painter.setPen(QPen(color, 2))
    painter.setBrush(color if live else look.color("card"))
    painter.drawEllipse(center, DOT, DOT)


def _paint_words(painter: QPainter, node: LineageNode, box: QRectF) -> None:
    look, version = theme(), node.branch.version
    first, second = (QRectF(box.left(), box.top() + top, box.width(), _LINE) for top in (_FIRST_LINE, _SECOND_LINE))

    def write(line: QRectF, text: str, token: str, *, right: bool = False, pill: bool = False) -> None:
        """Write text at one end of the line, and shorten the line by that much."""
        metrics, padding = painter.fontMetrics(), 12 * pill
        shown = metrics.elidedText(" ".join(text.split()), Qt.TextElideMode.ElideRight, int(line.width() - padding))
        width = metrics.horizontalAdvance(shown) + padding
        place = QRectF(line.right() - width if right else line.left(), line.top(), width, line.height())
        if pill and shown:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(look.color("window" if token == "muted" else f"{token}_soft"))
            painter.drawRoundedRect(place, _LINE / 2, _LINE / 2)
        painter.setPen(look.color(token))
        painter.drawText(place, Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextDontClip, shown)
        line.adjust(0 if right else width + GAP, 0, -width - GAP if right else 0, 0)

    painter.setFont(look.font(strong=True))
    write(first, node.branch.name, "text")
    painter.setFont(look.font(figures=True))
    write(first, node.score, "text", right=True)
    painter.setFont(look.font("small"))
    for mark, tone in node.marks.items():
        write(first, mark, tone, pill=True)
    write(second, moment(version.created_at) if version else "", "faint", right=True)
    write(second, made_by(version), "muted")


class Lineage(RecordTable[LineageNode]):
    def __init__(self) -> None:
        super().__init__("Lineage", [Column("Version", _reading, wide=True)], lambda node: node.branch.name)
        self.setProperty("kind", "list")
        self.setHeaderHidden(True)
        self._delegate = _Delegate(self.record)
        self.setItemDelegate(self._delegate)

    def draw(self, nodes: list[LineageNode]) -> None:
        self._delegate.lanes = 1 + max(node.branch.lane for node in nodes)
        self.set_rows(nodes)
