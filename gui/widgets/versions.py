"""An archetype's versions: benchmark one, deploy one, roll back."""

from dataclasses import dataclass
from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Archetype, Benchmark, Deployment, Version
from greenroom.core.schema.names import BASE
from greenroom.core.schema.units import plural

from ..context import Context
from ..observe import Value, watch
from ..theme import PAD
from ..wording import joined, moment, score, size
from .basics import Button, Label
from .data_picker import DataPicker
from .dialog import Dialog
from .layout import card, column, row, scrolling
from .notices import JobRow, Notice
from .table import Column, Table


@dataclass(frozen=True)
class _Row:
    name: str
    live: bool
    best: bool
    benchmark: Benchmark | None
    version: Version | None

    @property
    def origin(self) -> str:
        if self.version is None:
            return "no adapter"
        return "imported" if self.version.run is None else f"run {self.version.run}"


def _rows(archetype: Archetype) -> list[_Row]:
    def make(name: str, version: Version | None = None) -> _Row:
        benchmark = version.benchmark if version else archetype.base_benchmark
        return _Row(name, name == archetype.live_version, name == archetype.best_version, benchmark, version)

    newest_first = sorted(archetype.versions, key=lambda version: -version.created_at)
    return [*(make(version.version, version) for version in newest_first), make(BASE)]


_COLUMNS: list[Column[_Row]] = [
    Column("Version", lambda r: r.name, tip=lambda r: r.version.model_id if r.version else ""),
    Column("State", lambda r: joined("live" if r.live else None, "best" if r.best else None), tone=lambda _: "accent"),
    Column(
        "Score (95% interval)",
        lambda r: score(r.benchmark) if r.benchmark else "not benchmarked",
        figure=lambda r: r.benchmark.score if r.benchmark else None,
        tone=lambda r: None if r.benchmark else "muted",
    ),
    Column(
        "Tested on",
        lambda r: joined(plural(r.benchmark.n, "row"), r.benchmark.dataset_name) if r.benchmark else "",
        wide=True,
    ),
    Column("From", lambda r: r.origin, tip=lambda r: size(r.version.bytes) if r.version else ""),
    Column(
        "Made",
        lambda r: moment(r.version.created_at) if r.version else "",
        figure=lambda r: r.version.created_at if r.version else None,
    ),
]


class _BenchmarkDialog(Dialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(parent, "Benchmark", "Start benchmark", "play-fill")
        self.setMinimumSize(640, 360)
        self.picker = DataPicker(context)
        self.submit.setEnabled(False)
        self.picker.changed.connect(lambda: self.submit.setEnabled(self.picker.ready is not None))
        about = "Each reply must match its row’s response exactly. Use rows that were not trained on."
        self.fill(Label(about, tone="muted", wrap=True), (scrolling(column(self.picker, None)), 1))


class VersionsPanel(QWidget):
    """Shows the archetype that `name` holds."""

    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__()
        self._context, self._name = context, name
        self._target = ""
        self.table = Table("Versions", _COLUMNS, key=lambda r: (r.name, r.version and r.version.model_id))
        self.table.picked.connect(self._enable)
        self._benchmark = Button("Benchmark…", self._choose_data, icon="target")
        self._deploy = Button("Deploy", self._deploy_selected, icon="rocket-launch", tip="Make this version live")
        self._rollback = Button(
            "Roll back",
            self._roll_back,
            icon="arrow-counter-clockwise",
            tip="Return to the version that was live before",
        )
        self._job, self.notice = JobRow(), Notice()
        self._hint = Label("Each finished training run adds a version here.", "small")
        self._dialog = _BenchmarkDialog(context, self)
        self._dialog.accepted.connect(self._start_benchmark)
        buttons = row(self._benchmark, self._deploy, None, self._rollback)
        self.setLayout(column(card(buttons, self._job, self.notice, (self.table, 1), self._hint, gap=PAD)))
        name.changed.connect(self.notice.hide)
        watch(self, self._draw, name, context.store.archetypes)

    def _draw(self) -> None:
        archetype = self._context.store.archetype(self._name.value)
        self.table.set_rows(_rows(archetype) if archetype else [])
        if self.table.selected is None:
            self.table.setCurrentIndex(self.table.model().index(0, 0))
        trained = bool(archetype and archetype.versions)
        self._rollback.setEnabled(trained)
        self._hint.setVisible(not trained)
        self._enable()

    def _enable(self) -> None:
        selected = self.table.selected
        self._benchmark.setEnabled(selected is not None and not self._job.busy)
        self._deploy.setEnabled(selected is not None and not selected.live)

    def _selected_target(self) -> str:
        return f"{self._name.value}@{self.table.selected.name if self.table.selected else BASE}"

    def _choose_data(self) -> None:
        self._target = self._selected_target()
        self._dialog.title.setText(f"Benchmark {self._target}")
        # Scores can be compared only on the same data, so offer what was used last.
        if earlier := [item.benchmark for item in self.table.rows if item.benchmark]:
            last = max(earlier, key=lambda benchmark: benchmark.time)
            self._dialog.picker.choose_id(last.dataset, last.map)
        self._dialog.open()

    def _start_benchmark(self) -> None:
        target, dataset, columns = self._target, self._dialog.picker.dataset, self._dialog.picker.reading.columns
        self.notice.hide()
        started = self._context.bridge.start(
            f"Benchmarking {target}",
            lambda client, job: client.benchmark(
                target, dataset, map=columns, on_progress=job.report, cancel=job.cancel
            ),
            self._benchmarked,
            self.notice.error,
        )
        self._job.follow(started)
        started.changed.connect(self._enable)
        self._enable()

    def _benchmarked(self, result: Benchmark) -> None:
        skipped = f" {plural(result.skipped, 'row')} skipped." if result.skipped else ""
        line = f"{result.archetype}@{result.version} scored {score(result)} on {plural(result.n, 'row')}.{skipped}"
        self.notice.say("\n".join([line, *result.warnings]), "warning" if result.warnings else "accent")

    def _deploy_selected(self) -> None:
        self._send_live(self._selected_target(), force=False)

    def _send_live(self, target: str, *, force: bool) -> None:
        def answered(result: Deployment) -> None:
            if result.deployed:
                self._now_live(result)
            else:
                anyway = partial(self._send_live, target, force=True)
                self.notice.say(result.reason, "warning", ("Deploy anyway", anyway))

        self._context.bridge.call(lambda client: client.deploy(target, force=force), answered, self.notice.error)

    def _roll_back(self) -> None:
        name = self._name.value or ""
        self._context.bridge.call(lambda client: client.rollback(name), self._now_live, self.notice.error)

    def _now_live(self, result: Deployment) -> None:
        self.notice.say(f"{result.archetype}@{result.version} is live. {result.reason}", "accent")
