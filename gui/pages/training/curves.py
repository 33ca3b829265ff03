"""The plots and the log of the run being followed."""

import math

from PySide6.QtWidgets import QPlainTextEdit, QWidget

from greenroom.core.client import RunDetail

from ...bridge.store import Store
from ...observe import watch
from ...theme import TIGHT, theme
from ...widgets.basics import Glyph, Label
from ...widgets.layout import Tail, card, column, row
from ...widgets.plot import Plot, Series, round_ticks
from ...wording import clock

REDRAW_MS = 250
LOG_LINES = 5000


def _top(*series: Series) -> float:
    return max((y for line in series for y in line.y if y is not None and math.isfinite(y)), default=0) or 1


class Curves(QWidget):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._logged: tuple[RunDetail | None, int] = (None, 0)
        self.loss = Plot("Loss", "{:g}".format, "{:,.0f}".format)
        self.rate = Plot("Learning rate", lambda y: f"{y:.2g}" if y >= 0.01 or not y else _power(y), "{:,.0f}".format)
        self.loss.setMinimumHeight(130)
        self._key = Glyph()
        keys = (self._key, Label("training", "small"), Glyph("dot", "text"), Label("validation", "small"))
        self.log = QPlainTextEdit(readOnly=True, maximumBlockCount=LOG_LINES)
        self.log.setProperty("kind", "bare")
        self.log.setAccessibleName("Log")
        self.log.setFont(theme().code_font())
        self.log.setMinimumHeight(60)
        self._tail = Tail(self.log.verticalScrollBar())
        loss = card(row(Label("Loss", "heading"), None, *keys, gap=TIGHT), (self.loss, 1))
        rate = card(Label("Learning rate", "heading"), (self.rate, 1))
        log = card(Label("Log", "heading"), (self.log, 1))
        self.setLayout(column((row((loss, 3), (rate, 2), gap=12), 3), (log, 2), gap=12))
        watch(self, self._draw, store.detail, theme(), pause_ms=REDRAW_MS)

    def _draw(self) -> None:
        detail = self._store.detail.value
        run, metrics = self._store.run(detail.run) if detail else None, detail.metrics if detail else []
        color = self._store.color(run.archetype if run else None)
        steps = [metric.step for metric in metrics]
        checked = [metric for metric in metrics if metric.eval_loss is not None]
        training = Series(steps, [metric.loss for metric in metrics], color)
        validation = Series([m.step for m in checked], [m.eval_loss for m in checked], "text", marked=True)
        rates = Series(steps, [metric.learning_rate for metric in metrics], color, filled=True)
        across = round_ticks(max(run.total_steps if run else 0, *steps[-1:], 1), 5, least_step=1)
        self.loss.draw([training, validation], across, round_ticks(_top(training, validation), 5))
        self.rate.draw([rates], across, round_ticks(_top(rates), 5))
        self._key.set("dot", color)
        self._draw_log(detail)

    def _draw_log(self, detail: RunDetail | None) -> None:
        source, written = self._logged
        if source is not detail:
            self.log.clear()
            written, self._tail.following = 0, True
        lines = detail.log if detail else []
        if fresh := lines[written:][-LOG_LINES:]:
            self.log.appendPlainText("\n".join(f"{clock(line.time)}  {line.text}" for line in fresh))
        self._logged = (detail, len(lines))


def _power(value: float) -> str:
    """As learning rates are written: 2.5e-4."""
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"
