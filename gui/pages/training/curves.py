"""The plots of the run that is shown, and of any laid over it: which metrics, in what order, and their layout."""

from collections.abc import Collection
from itertools import zip_longest
from typing import NamedTuple

import numpy
from PySide6.QtCore import Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSlider, QWidget

from greenroom.core.client import Run
from greenroom.core.common.units import GB
from greenroom.core.schema.evaluation import AGREEMENT, EXACT, JSON_FIELDS, LOSS
from greenroom.core.schema.training import REWARD

from ...bridge.run_metrics import RunMetrics
from ...context import Context
from ...observe import Value, watch
from ...theme import GAP, PAD, TIGHT, theme
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.layout import Card, column, frame, grid, row, scrolling
from ...widgets.plot import ticks_around
from ...wording import tooltip
from .chart import Chart, Scale, SharedViewRange
from .comparison import Legend, RunChoice, RunComparison
from .curve import Curve, Numbers

_FROM_ZERO = Scale(includes=(0,))
_COUNT = Scale(includes=(0, 1))
_AROUND_ONE = Scale(includes=(1,))
_SHARE = Scale("{:.0%}".format, (0, 1), unit=0.5)
_MEMORY = Scale(lambda count: f"{count / GB:.3g} GB", (0,), GB)
_REWARD = "rewards/"
_BASELINE_COLORS = ("faint", "warning", "adapter")
_PLOTS = {EXACT: "eval_score", JSON_FIELDS: "eval_score", AGREEMENT: "eval_score", LOSS: "loss", REWARD: "reward"}
"""The plot of each `Run.metric`."""


class Quantity(NamedTuple):
    """One plot. Its metrics go by their names in `Metric.figures`."""

    name: str
    title: str
    meaning: str
    scale: Scale = Scale()
    validation: str = ""
    spread: str = ""
    smoothed: bool = True


_TOTAL = Quantity(
    "reward",
    "Reward",
    "The weighted sum of the rewards. The band is one standard deviation.",
    validation="eval_reward",
    spread="reward_std",
)
_REST = (
    Quantity(
        "eval_score",
        "Held-out score",
        "The share of right labels or JSON fields, or of a teacher's tokens.",
        _SHARE,
        smoothed=False,
    ),
    Quantity("eval_valid", "Valid JSON", "The share of held-out replies that are JSON.", _SHARE, smoothed=False),
    Quantity("accuracy", "Accuracy", "Pairs whose margin is above 0.", _SHARE, "eval_accuracy"),
    Quantity("margin", "Margin", "Chosen minus rejected, in implicit reward.", validation="eval_margin"),
    Quantity("kl", "KL", "How far the model has moved from its starting weights, per token.", _FROM_ZERO),
    Quantity("completion_length", "Completion length", "The mean, in tokens.", _FROM_ZERO),
    Quantity("cut_off_share", "Cut off", "Completions that reached max_completion_length.", _SHARE),
    Quantity("flat_share", "Groups with no variance", "Their completions scored alike, so they teach nothing.", _SHARE),
    Quantity("turns", "Turns", "The mean, in an episode.", _FROM_ZERO),
    Quantity("episodes", "Episodes", "Played for each step and its validation.", _FROM_ZERO, smoothed=False),
    Quantity("failed_episodes", "Failed episodes", "Left out, and never scored.", _COUNT, smoothed=False),
    Quantity(
        "policy_lag", "Policy lag", "Steps since the weights that generated the rollouts.", _COUNT, smoothed=False
    ),
    Quantity("buffer_depth", "Buffer depth", "Later steps whose experience was waiting.", _COUNT, smoothed=False),
    Quantity("queued_groups", "Atropos queue", "Groups that were in no batch yet.", _COUNT, smoothed=False),
    Quantity("importance_ratio", "Importance ratio", "Stale tokens' probability now, over when sampled.", _AROUND_ONE),
    Quantity("loss", "Loss", "What the optimizer lowers. GRPO's stays near 0.", validation="eval_loss"),
    Quantity("learning_rate", "Learning rate", "As scheduled for each step.", _FROM_ZERO, smoothed=False),
    Quantity("grad_norm", "Gradient norm", "Before clipping.", _FROM_ZERO),
    Quantity("tokens_per_second", "Tokens/s", "The speed of each step.", _FROM_ZERO),
    Quantity("memory_bytes", "Memory", "The peak: torch's on a GPU, else the engine's.", _MEMORY, smoothed=False),
)


def quantities(names: Collection[str], weighted: bool) -> list[Quantity]:
    """Return the plots that these metric names have data for."""
    meaning = "Before its weight. The band is one standard deviation."
    rewards = [
        Quantity(name, f"Reward: {name.removeprefix(_REWARD)}", meaning, spread=f"{name}/std")
        for name in names
        if name.startswith(_REWARD) and name.count("/") == 1
    ]
    # A lone reward with no weight is the sum, and would be drawn twice.
    first = [_TOTAL._replace(title=rewards[0].title)] if len(rewards) == 1 and not weighted else [_TOTAL, *rewards]
    return [quantity for quantity in (*first, *_REST) if quantity.name in names]


REDRAW_MS = 400
# A long run is redrawn less often, so that watching it does not take its processor.
REST_FACTOR = 15
PLOT_WIDTH, PLOT_HEIGHT = 350, 176
SMOOTHING_NOTCHES, USUAL_SMOOTHING = 20, 8
# At its most, the average is over the run's steps to this power: 33 of 100, and 5,623 of 100,000.
SMOOTHING_POWER = 0.75


class _Card(Card):
    def __init__(self, quantity: Quantity, view_range: SharedViewRange) -> None:
        super().__init__()
        self.setMinimumHeight(PLOT_HEIGHT)
        self._quantity = quantity
        self.chart = Chart(quantity.title, quantity.scale, view_range)
        self._dot, self._latest, self._checked = Glyph(), Label(kind="small"), Label(kind="small")
        self._validation = frame(row(Glyph("dot", "text"), self._checked, gap=0))
        self._key = frame(row(row(self._dot, self._latest, gap=0), self._validation))
        self._baselines = [(Glyph(), Label(kind="small")) for _ in _BASELINE_COLORS]
        legend = row(*(part for pair in self._baselines for part in pair), None, gap=2, margin=(PAD - TIGHT, 0, 0, 0))
        title = frame(row(Line(quantity.title, "strong")))
        title.setToolTip(tooltip(quantity.meaning))
        heading = row((title, 1), self._key, margin=(PAD - TIGHT, 0, GAP, 0))
        self.setLayout(column(heading, legend, (self.chart, 1), gap=TIGHT, margin=(TIGHT, 10, TIGHT, TIGHT)))

    def show_latest(self, metrics: RunMetrics | None, color: str | int, baselines: list[Curve]) -> None:
        """Show the latest values, or none without metrics, as when runs are compared."""
        self._key.setVisible(metrics is not None)
        for (dot, label), curve in zip_longest(self._baselines, baselines):
            label.say(f"{curve.name} {self._quantity.scale.words(curve.values[0])}" if curve else None)
            dot.setVisible(curve is not None)
            dot.set("dot", curve.color if curve else "faint")
        if metrics:
            words = self._quantity.scale.words
            latest, checked = metrics.latest(self._quantity.name), metrics.latest(self._quantity.validation)
            self._dot.set("dot", color)
            self._latest.setText("" if latest is None else words(latest))
            self._checked.setText("" if checked is None else f"validation {words(checked)}")
            self._validation.setVisible(checked is not None)


class Curves(QWidget):
    def __init__(self, context: Context, comparison: RunComparison) -> None:
        super().__init__()
        self._context, self._comparison = context, comparison
        self.view_range = SharedViewRange()
        self._cards: dict[Quantity, _Card] = {}
        self._shown: list[_Card] = []
        self._across = 0
        saved = str(context.preferences.value("smoothing", USUAL_SMOOTHING))
        self._slider = QSlider(Qt.Orientation.Horizontal)
        self._slider.setMaximum(SMOOTHING_NOTCHES)
        self._slider.setPageStep(4)
        self._slider.setValue(int(saved) if saved.isdecimal() and len(saved) < 3 else USUAL_SMOOTHING)
        self._slider.setAccessibleName("Smoothing")
        self._slider.setFixedWidth(100)
        self._smoothing = Value(self._slider.value())
        self._slider.valueChanged.connect(self._smooth)
        self._window = Label(kind="small")
        self._hint = Line("Drag across a plot to zoom", "small")
        self._hint.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        reset = self.view_range.reset
        self._reset = Button("Reset zoom", reset, icon="arrows-out-simple", tip="Or double-click a plot")
        smoothing = (Label("Smoothing", "small"), self._slider, self._window)
        tools = row(*smoothing, (self._hint, 1), self._reset, RunChoice(context.store, comparison))
        self._empty = Label(tone="muted")
        self._empty.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._grid = grid(10)
        plots = scrolling(column((self._grid, 1), (self._empty, 1), gap=0))
        self.setLayout(column(tools, Legend(comparison), (plots, 1)))
        comparison.changed.connect(self._turned)
        store = context.store
        watch(self, self._draw, store.run_metrics, store.archetypes, pause_ms=REDRAW_MS, rest=REST_FACTOR)
        at_once = (comparison, context.store.metrics_arrived, self.view_range.zoom, self._smoothing, theme())
        watch(self, self._draw, *at_once, pause_ms=15)

    @property
    def charts(self) -> dict[str, Chart]:
        """Return the visible charts, by title."""
        return {card.chart.accessibleName(): card.chart for card in self._shown}

    def _smooth(self, notch: int) -> None:
        self._context.preferences.setValue("smoothing", notch)
        self._smoothing.set(notch)

    def _turned(self) -> None:
        if not self._comparison.others:
            self.view_range.reset()
            self.view_range.cursor.set(None)

    def _draw(self) -> None:
        comparison, store = self._comparison, self._context.store
        runs = comparison.runs
        plotted = [(run, t, comparison.color(at)) for at, run in enumerate(runs) if (t := store.metrics(run.run))]
        last = max((metrics.step for _, metrics, _ in plotted), default=0)
        # While a run goes on, the axis grows in round leaps and not at every step.
        goal = max((run.total_steps for run in runs if run.active), default=0)
        self.view_range.whole = (0, max(last, min(goal, ticks_around(0, last, 5, least_step=1)[-1]), 1))
        if self.view_range.across[0] > last:
            self.view_range.reset()
        window = round(max(last, 1) ** (SMOOTHING_POWER * self._smoothing.value / SMOOTHING_NOTCHES)) | 1
        self._window.setText(f"{window:,} steps" if window > 1 else "off")
        self._reset.setVisible(self.view_range.zoom.value is not None)
        self._hint.setText("Drag across a plot to zoom" if last and self.view_range.zoom.value is None else "")

        alone = len(runs) == 1
        marks = _stage_marks(*plotted[0][:2]) if plotted else {}
        shown = []
        weighted = any(stage.recipe.reward_weights for run in runs for stage in run.recipe.in_stages())
        for quantity in quantities(
            dict.fromkeys(name for _, metrics, _ in plotted for name in metrics.names), weighted
        ):
            if quantity not in self._cards:
                self._cards[quantity] = _Card(quantity, self.view_range)
            card = self._cards[quantity]
            each = (_curves(quantity, t, color, window, None if alone else run) for run, t, color in plotted)
            baselines = _baselines(plotted[0][0], quantity, last) if alone else []
            card.chart.show_curves([*baselines, *(curve for curves in each for curve in curves)], marks)
            card.show_latest(plotted[0][1] if alone else None, plotted[0][2], baselines)
            shown.append(card)
        self._arrange(shown)
        waiting = "The plots begin with the first step." if runs and runs[0].active else "This run took no steps."
        self._empty.say(None if shown else waiting if plotted else "Fetching the metrics…")

    def _arrange(self, cards: list[_Card]) -> None:
        across = max(min(self.width() // PLOT_WIDTH, len(cards), 4), 2)
        if (cards, across) == (self._shown, self._across):
            return
        for card in self._shown:
            self._grid.removeWidget(card)
            card.hide()
        self._shown, self._across = cards, across
        # The first plot matters most, and takes the cells that would be left over.
        spare = -len(cards) % across
        for place, card in enumerate(cards):
            self._grid.addWidget(card, *divmod(place + spare if place else 0, across), 1, 1 if place else 1 + spare)
            card.show()
        for place in range(self._grid.columnCount()):
            self._grid.setColumnStretch(place, int(place < across))
        for place in range(self._grid.rowCount()):
            self._grid.setRowStretch(place, int(place * across < len(cards)))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange(self._shown)


def _stage_marks(run: Run, metrics: RunMetrics) -> dict[int, str]:
    methods = {number: stage.title for number, stage in enumerate(run.stages, start=1)}
    return {first: methods.get(stage, f"Stage {stage}") for stage, first in metrics.stage_starts.items() if stage > 1}


def _baselines(run: Run, quantity: Quantity, last: int) -> list[Curve]:
    """Return a level line for the base's score, and one for the live version's."""
    scores = sorted(run.baselines.items()) if _PLOTS.get(run.metric or "") == quantity.name else []
    steps = numpy.array([0, last], dtype=float)
    return [
        Curve(name, steps, numpy.full(2, score), color)
        for (name, score), color in zip(scores, _BASELINE_COLORS, strict=False)
    ]


def _column(metrics: RunMetrics, name: str) -> tuple[Numbers, Numbers]:
    steps, values = metrics.column(name)
    return numpy.array(steps, dtype=float), numpy.array(values, dtype=float)


def _curves(
    quantity: Quantity, metrics: RunMetrics, color: str | int, window: int, among_others: Run | None
) -> list[Curve]:
    breaks = list(metrics.stage_starts.values())[1:]
    name = among_others.title if among_others else "Training" if quantity.validation else quantity.title
    steps, values = _column(metrics, quantity.name)
    spread_steps, spreads = _column(metrics, quantity.spread)
    spread = numpy.interp(steps, spread_steps, spreads) if len(spreads) else None
    training = Curve(
        name,
        steps,
        values,
        color,
        window if quantity.smoothed else 1,
        breaks,
        spread,
        marked=quantity.name.startswith("eval_"),
    )
    name, color = (f"{name} validation", color) if among_others else ("Validation", "text")
    validation = Curve(name, *_column(metrics, quantity.validation), color, breaks=breaks, marked=True)
    return [curve for curve in (training, validation) if len(curve.steps)]
