"""Each version's score with its interval, in the order in which they were made."""

from math import ceil

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Archetype, Benchmark
from greenroom.core.schema.evaluation import ONE_OFF, SHARES
from greenroom.core.schema.names import BASE

from ...theme import theme
from ...widgets.basics import Choice, Label, Line
from ...widgets.layout import card, column, row
from ...widgets.plot import Band, Plot, Series, ticks_around
from ...wording import figure, joined

MOST_LABELS = 6


class ScoreHistory(QWidget):
    """Plots versions' scores. Only scores on the same items are shown together."""

    rescaled = Signal()
    """The user has chosen other items."""

    def __init__(self) -> None:
        super().__init__()
        self._archetype: Archetype | None = None
        self._benchmarks: list[Benchmark] = []
        self._names: list[str] = []
        self._is_share = True
        self.scores: dict[str, Benchmark] = {}
        """Each version's latest, on the chosen items."""
        self._scale, self._about = Choice("Scores on"), Line(kind="small")
        self._scale.setMinimumWidth(200)
        self._scale.activated.connect(self._rescale)
        self.plot = Plot("Score over time", self._y_label, self._x_label)
        self.plot.setMinimumHeight(110)
        self._empty = Label("Benchmark a version, and its score appears here.", tone="muted", wrap=True)
        self._empty.setAlignment(Qt.AlignmentFlag.AlignCenter)
        heading = row(Label("Score over time", "heading"), None, self._scale)
        self.setLayout(column(card(heading, (self.plot, 1), (self._empty, 1), self._about)))
        theme().changed.connect(self._draw)

    def show_scores(self, archetype: Archetype, benchmarks: list[Benchmark]) -> None:
        kept = {BASE, *(version.version for version in archetype.versions)}
        self._archetype, self._benchmarks = archetype, [scored for scored in benchmarks if scored.version in kept]
        newest: dict[object, Benchmark] = {}
        for scored in sorted(self._benchmarks, key=lambda scored: (scored.suite == ONE_OFF, -scored.time)):
            newest.setdefault(scored.scale, scored)
        self._scale.offer((joined(s.metric, s.dataset_name), scale) for scale, s in newest.items())
        self._scale.setVisible(len(newest) > 1)
        self._draw()

    def _rescale(self) -> None:
        self._draw()
        self.rescaled.emit()

    def _x_label(self, place: float) -> str:
        return self._names[round(place)] if round(place) < len(self._names) else ""

    def _y_label(self, value: float) -> str:
        return f"{100 * value:.3g}%" if self._is_share else figure(value)

    def _draw(self) -> None:
        archetype = self._archetype
        self.scores = {scored.version: scored for scored in self._benchmarks if scored.scale == self._scale.value}
        for widget in (self.plot, self._about):
            widget.setVisible(bool(self.scores))
        self._empty.setVisible(not self.scores)
        if not (archetype and self.scores):
            return
        order = (BASE, *(version.version for version in archetype.versions))
        points = [self.scores[name] for name in order if name in self.scores]
        self._names, self._is_share = [point.version for point in points], points[0].metric in SHARES
        sense = "lower is better" if points[0].lower_is_better else None
        live = self.scores.get(archetype.live_version)
        what = f"{points[0].metric} on {points[0].dataset_name}" if self._scale.isHidden() else None
        self._about.setText(joined("95% intervals", "the band is the live one’s" if live else None, sense, what))

        places, across = range(len(points)), (-0.4, len(points) - 0.6)
        bars = Series(
            [place for place in places for _ in range(3)],
            [end for point in points for end in (*point.interval, None)],
            archetype.color,
        )
        series = [bars, Series(places, [point.score for point in points], archetype.color, marked=True, dashed=True)]
        bands = [Band(across, [live.interval[0]] * 2, [live.interval[1]] * 2, archetype.color)] if live else []
        low, high = min(point.interval[0] for point in points), max(point.interval[1] for point in points)
        # The plot keeps its labels while the ticks stay the same, and here the same tick may have a new name.
        self.plot.draw([], [0], [0], across=(0, 1), up=(0, 1))
        ticks = places[:: -ceil(len(points) / MOST_LABELS)]
        self.plot.draw(series, ticks, ticks_around(low, high, 5), bands=bands, across=across)
