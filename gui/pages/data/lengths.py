"""How long the rows are in an archetype's tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyqtgraph
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Lengths, Recipe

from ...bridge.data_inspection import DataInspection
from ...context import Context
from ...observe import Value, debounce, watch
from ...theme import theme
from ...widgets.archetype_choice import TraineeChoice
from ...widgets.basics import Button, Label
from ...widgets.form import FieldInput
from ...widgets.layout import card, column, frame, row
from ...widgets.plot import Plot, round_ticks
from ...wording import joined, model_name, tooltip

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


SETTLE_MS = 400
_NO_ARCHETYPES = "Tokens depend on the model. Add an archetype to see the rows’ lengths, and what is trained on."


class LengthSettings(NamedTuple):
    archetype: str
    max_length: int | None
    setup: object
    """Whatever else changes the tokens."""


def _summary(lengths: Lengths) -> str:
    sampled = lengths.measured < lengths.rows
    cut = f"about {lengths.cut / lengths.measured:.1%}" if sampled and lengths.cut else f"{lengths.cut:,}"
    line = joined(f"Median {lengths.median:,}", f"longest {lengths.longest:,}", f"{cut} cut")
    return f"{line}\nA sample: {lengths.measured:,} of {lengths.rows:,} rows" if sampled else line


class LengthsCard(QWidget):
    def __init__(self, context: Context, inspection: DataInspection) -> None:
        super().__init__()
        self._context, self._inspection = context, inspection
        self._asked: object = None
        self.measure, self.lengths = Value[LengthSettings | None](None), Value[Lengths | None](None)
        self.who = TraineeChoice(context.store, inspection)
        self._limit = FieldInput(Recipe, "max_length", "Maximum length", unset="Auto")
        self._limit.setFixedWidth(84)
        self._limit.setToolTip(tooltip(f"max_length: {self._limit.description}"))
        self._choices = frame(row((column(self.who, None), 1), column(self._limit, None)))
        self.plot, self._summary = Histogram("Rows by length in tokens"), Label(kind="small", wrap=True)
        self.plot.setMinimumHeight(70)
        self._create = Button("Create an archetype", lambda: context.go("Archetypes", ""))
        self._caption = Label("Limit", "small", width=self._limit.width())
        heading = row(Label("Length in tokens", "heading"), None, self._caption)
        parts = (heading, self._choices, (self.plot, 1000), self._summary, self._create, None)
        self.setLayout(column(card(*parts, gap=6)))
        self._settle = debounce(self, SETTLE_MS, self._choose)
        self._limit.edited.connect(self._settle.start)
        self.who.currentIndexChanged.connect(self._choose)
        watch(self, self._choose, context.store.archetypes)
        watch(self, self._ask, inspection, self.measure)
        watch(self, self._draw, self.lengths, theme())

    @property
    def limit(self) -> int | None:
        """Return the length limit, or None at the default."""
        return None if self._limit.value is None else int(self._limit.value)

    def _choose(self) -> None:
        found = self._context.store.archetype(self.who.value)
        self._choices.setVisible(found is not None)
        self._caption.setVisible(found is not None)
        self._create.setVisible(found is None)
        setup = found and (found.base, found.system_prompt, found.context_length)
        self.measure.set(LengthSettings(found.name, self._limit.value, setup) if found else None)

    def _ask(self) -> None:
        data, measure = self._inspection.data, self.measure.value
        if (data, measure) == self._asked:
            return
        self._asked = (data, measure)
        self._context.bridge.forget(self)
        self._summary.say(_NO_ARCHETYPES if measure is None else "Measuring…" if data else None, "")
        if not (data and measure):
            self.lengths.set(None)
            return
        lengths = partial(
            Client.data_lengths, archetype=measure.archetype, map=data.columns, max_length=measure.max_length
        )
        self._context.bridge.call(lambda client: lengths(client, data.dataset), self._measured, self._failed, key=self)

    def _measured(self, lengths: Lengths) -> None:
        self._summary.say(_summary(lengths), "warning" if lengths.cut else "")
        self.who.setToolTip(tooltip(f"In the tokens of {model_name(lengths.model)}"))
        self.lengths.set(lengths)

    def _failed(self, message: str) -> None:
        # So that it is asked again at the next change.
        self._asked = None
        self._summary.say(message, "danger")
        self.lengths.set(None)

    def _draw(self) -> None:
        lengths = self.lengths.value
        self.plot.setVisible(lengths is not None)
        if lengths:
            color = self._context.store.color(self.who.value)
            self.plot.draw_bins(lengths.edges, lengths.counts, color, lengths.max_length)
