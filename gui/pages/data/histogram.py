"""Counts in bins, with a limit marked."""

from collections.abc import Sequence

import pyqtgraph
from PySide6.QtCore import Qt

from ...theme import theme
from ...widgets.plot import Plot, round_ticks

# A limit further out than this many times the last bin would squash the bins, so it is only pointed to.
FARTHEST_LIMIT = 3
# Of the plot's height, so that a bin of one row beside a bin of thousands can be seen.
LEAST_BAR = 0.025


def _brief(count: float) -> str:
    return f"{count / 1000:g}k" if count >= 1000 else f"{count:g}"


class Histogram(Plot):
    def __init__(self, name: str) -> None:
        super().__init__(name, _brief, _brief)
        self._bars = pyqtgraph.BarGraphItem(x0=[0], x1=[0], height=[0])
        self._limit, self._caption = pyqtgraph.InfiniteLine(), pyqtgraph.TextItem()
        for part in (self._bars, self._limit, self._caption):
            self._item.addItem(part)
        self._item.getAxis("left").setWidth(36)

    def draw_bins(self, edges: Sequence[int], counts: Sequence[int], color: str | int, limit: int) -> None:
        look, near = theme(), limit <= FARTHEST_LIMIT * edges[-1]
        across = round_ticks(max(edges[-1], limit if near else 0), 4, least_step=1)
        # With room above the bars for the caption.
        up = round_ticks(1.3 * max([1, *counts]), 3, least_step=1)
        self.draw([], across, up)
        self._bars.setOpts(
            x0=list(edges[:-1]),
            x1=list(edges[1:]),
            height=[count and max(count, LEAST_BAR * up[-1]) for count in counts],
            pen=pyqtgraph.mkPen(None),
            brushes=[look.color("danger" if edge > limit else color) for edge in edges[:-1]],
        )
        self._limit.setVisible(near)
        self._limit.setPos(limit)
        self._limit.setPen(pyqtgraph.mkPen(look.color("danger"), style=Qt.PenStyle.DashLine))
        self._caption.setFont(look.font("small"))
        self._caption.setText(f"limit {limit:,}{'' if near else ' →'}", look.color("danger" if near else "muted"))
        self._caption.setAnchor((int(limit > across[-1] / 2), 0.1))
        self._caption.setPos(min(limit, across[-1]), up[-1])
