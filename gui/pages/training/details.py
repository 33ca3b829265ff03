"""A run's Details and Log tabs."""

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QWidget

from greenroom.core.client import recipe_toml
from greenroom.core.client.recipes import launcher_of

from ...bridge.run_metrics import RunMetrics
from ...bridge.store import WindowState
from ...observe import Value, watch
from ...theme import GAP, PAD, theme
from ...widgets.basics import CodeView, Label
from ...widgets.layout import Tail, card, column, grid, scrolling
from ...widgets.markdown import Prose
from ...wording import QUANTIZATIONS, clock, joined, reward_averages, stage_summary
from .findings import Findings

LOG_LINES = 5000


class RunLog(CodeView):
    def __init__(self, store: WindowState, shown: Value[int | None]) -> None:
        super().__init__("Log", "bare")
        self.setMaximumBlockCount(LOG_LINES)
        self._store, self._shown = store, shown
        self._logged: tuple[RunMetrics | None, int] = (None, 0)
        self._tail = Tail(self.verticalScrollBar())
        watch(self, self._draw, store.run_metrics, pause_ms=100)

    def _draw(self) -> None:
        metrics = self._store.metrics(self._shown.value)
        source, written = self._logged
        if source is not metrics:
            self.clear()
            written, self._tail.following = 0, True
        lines = metrics.log if metrics else []
        if fresh := lines[written:][-LOG_LINES:]:
            self.appendPlainText("\n".join(f"{clock(line.time)}  {line.text}" for line in fresh))
            if len(lines) > LOG_LINES:
                self._note_cut(len(lines) - LOG_LINES + 1)
        self._logged = (metrics, len(lines))

    def _note_cut(self, count: int) -> None:
        first = QTextCursor(self.document())
        first.movePosition(QTextCursor.MoveOperation.EndOfBlock, QTextCursor.MoveMode.KeepAnchor)
        first.insertText(f"{count:,} earlier lines are not shown.")


_FACTS = ("Average rewards", "Fast path", "Stages", "Continued from", "Base", "Data", "Device", "Libraries")


class RunDetails(QWidget):
    def __init__(self, store: WindowState, shown: Value[int | None]) -> None:
        super().__init__()
        self._store, self._shown = store, shown
        self._findings, self._recipe = Findings(), Prose("Recipe")
        self._recipe.setFont(theme().code_font())
        self._facts = [(Label(name, tone="muted"), Label(wrap=True)) for name in _FACTS]
        facts = grid(GAP)
        facts.setHorizontalSpacing(PAD)
        facts.setColumnStretch(1, 1)
        for place, (name, value) in enumerate(self._facts):
            facts.addLayout(column(name, None, gap=0), place, 0)
            facts.addWidget(value, place, 1)
        recipe = card(Label("Recipe", "heading"), self._recipe)
        self.setLayout(column(scrolling(column(self._findings, card(facts), recipe, None, gap=10))))
        watch(self, self._draw, shown, store.runs, pause_ms=100)

    def _draw(self) -> None:
        if not (run := self._store.run(self._shown.value)):
            return
        self._findings.set(run.findings)
        columns = ", ".join(f"{role} from “{name}”" for role, name in run.map.items())
        values = (
            reward_averages(run),
            run.fast_path,
            "\n".join(stage_summary(number, stage) for number, stage in enumerate(run.stages, start=1)),
            run.recipe.start_from,
            joined(run.base, run.revision and f"revision {run.revision[:12]}", QUANTIZATIONS[run.quantization]),
            joined(run.dataset_name, run.dataset[:12], columns),
            joined(run.device, launcher_of(run)),
            joined(*(f"{name} {version}" for name, version in run.libraries.items())),
        )
        for (name, label), value in zip(self._facts, values, strict=True):
            label.say(value)
            name.setVisible(bool(value))
        self._recipe.set_text(recipe_toml(run).strip())
