"""The last five minutes of memory, load and tokens per second."""

from greenroom.core.common.units import GB

from ...bridge.store import HISTORY_SECONDS, WindowState
from ...observe import watch
from ...theme import PAD, TIGHT, theme
from ...widgets.basics import Glyph, Label
from ...widgets.layout import Card, clear, column, grid, row
from ...widgets.plot import Plot, Series, round_ticks
from ...wording import device_labels

# At every other reading: these plots are most of what an idle window costs.
_REDRAW_MS = 1200
_MINUTES = list(range(-HISTORY_SECONDS, 1, 60))


class HistoryCard(Card):
    def __init__(self, store: WindowState) -> None:
        super().__init__()
        self._store = store
        self.memory = Plot("Memory", lambda gigabytes: f"{gigabytes:.3g} GB")
        self.load = Plot("Load", "{:.0f}%".format)
        self.speed = Plot("Tokens/s", "{:g}".format, lambda seconds: f"{-seconds / 60:.0f} min" if seconds else "now")
        self._legend, self._named = row(gap=TIGHT), list[str]()
        plots = grid(0)
        plots.setColumnStretch(1, 1)
        for place, plot in enumerate((self.memory, self.load, self.speed)):
            plot.setMinimumHeight(70 if plot is self.speed else 58)
            plots.addWidget(Label(plot.accessibleName(), "small"), place, 0)
            plots.addWidget(plot, place, 1)
            plots.setRowStretch(place, plot.minimumHeight())
        heading = row(Label("Last 5 minutes", "heading"), None, self._legend)
        self.setLayout(column(heading, (plots, 1), gap=TIGHT, margin=(PAD, PAD, PAD, 8)))
        watch(self, self._draw, store.history, pause_ms=_REDRAW_MS, at_once=[theme()])

    def _draw(self) -> None:
        status, history = self._store.status.value, self._store.history.value
        if not (status and history):
            return
        ages = [sample.time - history[-1].time for sample in history]
        alone = len(status.devices) == 1
        memory, load = [], []
        for place, device in enumerate(status.devices):
            used = [sample.used_bytes.get(device.id) for sample in history]
            memory.append(Series(ages, [None if count is None else count / GB for count in used], place, alone))
            load.append(Series(ages, [sample.utilization.get(device.id) for sample in history], place, alone))
        most = max((device.total_bytes or 0 for device in status.devices), default=0) / GB
        speeds = [sample.tokens_per_second for sample in history]
        self.memory.draw(memory, _MINUTES, [0, most or 1])
        self.load.draw(load, _MINUTES, [0, 100])
        self.speed.draw([Series(ages, speeds, "adapter", True)], _MINUTES, round_ticks(max(*speeds, 10), 1))
        names = [] if alone else list(device_labels(status.devices).values())
        if names != self._named:
            self._named = names
            clear(self._legend)
            for place, name in enumerate(names):
                self._legend.addWidget(Glyph("dot", place))
                self._legend.addWidget(Label(name, "small"))
