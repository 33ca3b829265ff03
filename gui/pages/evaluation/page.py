"""The Evaluation page."""

from functools import partial

from PySide6.QtWidgets import QTabWidget

from greenroom.core.client import Client, ConflictError, ErrorReport, FieldScore, LabelScore, Suite
from greenroom.core.common.units import plural
from greenroom.core.schema.evaluation import LOSS, format_score
from greenroom.core.schema.names import BASE

from ...bridge.data_inspection import MappedData, TrainingFormSeed
from ...context import Context
from ...observe import Observable, watch
from ...theme import GAP, MARGIN
from ...widgets.archetype_choice import CurrentArchetype
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.files import FileDialogs, tell_written
from ...widgets.layout import card, column, frame, row, stack
from ...widgets.notices import Empty, JobStarter, Notice
from ...widgets.table import Column, RecordTable
from ...wording import joined, number, one_line, tooltip
from ..page import NeedsArchetypes, Page
from .items import ItemsView
from .matrix import ConfusionMatrix

_PURPOSE = "See what a version gets wrong, and correct the rows that taught it so."
_LABELS: list[Column[LabelScore]] = [
    Column("Label", lambda one: one_line(one.label), wide=True),
    Column("Items", lambda one: f"{one.n:,}", figure=lambda one: one.n),
    Column("Precision", lambda one: number(one.precision, "{:.0%}"), figure=lambda one: one.precision),
    Column("Recall", lambda one: f"{one.recall:.0%}", figure=lambda one: one.recall),
]
_FIELDS: list[Column[FieldScore]] = [
    Column("Field", lambda one: one_line(one.field), wide=True),
    Column("Items", lambda one: f"{one.n:,}", figure=lambda one: one.n),
    Column("Right", lambda one: f"{one.accuracy:.0%}", figure=lambda one: one.accuracy),
]


def _stored(client: Client, target: str, suite: str | None) -> tuple[list[Suite], ErrorReport | None]:
    """Fetch an archetype's suites, and a version's stored results on one of them if it has any."""
    suites = client.suites(target.partition("@")[0])
    known = suite if any(one.name == suite for one in suites) else None
    try:
        return suites, client.errors(target, suite=known, run=False) if suites else None
    except ConflictError:
        return suites, None


class EvaluationPage(Page):
    """Opens NAME or NAME@VERSION."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.report: ErrorReport | None = None
        self._chosen, self._listed = Observable(), ("", "")
        self._corrections: dict[str, MappedData] = {}
        self.who, self.version, self.suite = CurrentArchetype(context.store), Choice("Version"), Choice("Suite")
        self.who.setMinimumWidth(170)
        for choice in (self.version, self.suite):
            choice.setMinimumWidth(120)
            choice.activated.connect(self._chosen.changed)
        self.who.currentIndexChanged.connect(self._chosen.changed)
        self.notice, self._fixed, self._score, self._about = (
            Notice(),
            Notice(),
            Label(kind="heading"),
            Line(kind="small"),
        )
        self._audit_rest = Button("Audit the rest", self._audit, icon="checks")
        self._job = JobStarter(context.bridge, self.notice, self._enable)
        self._export = Button("Export", self._write, icon="export", tip="Every item, as CSV")
        deploy = Button("Versions", lambda: context.go("Releases", (self.who.value, "Versions", self.version.value)))

        self.items, self.matrix = ItemsView(context), ConfusionMatrix()
        self.labels = RecordTable("Labels", _LABELS, lambda one: one.label)
        self.fields = RecordTable("Fields", _FIELDS, lambda one: one.field)
        self.matrix.opened.connect(self._open_cell)
        self.labels.activated.connect(self._open_label)
        self.items.similar.corrected.connect(self._corrected)
        hint = Line("Rows are expected labels, and columns are what it gave. Click a cell for its items.", "small")
        pages = {
            "Items": self.items,
            "Confusions": card(hint, self.matrix),
            "Labels": card(self.labels),
            "Fields": card(self.fields),
        }
        self.tabs = QTabWidget()
        self.tabs.tabBar().setAccessibleName("Evaluation sections")
        self._places = {
            name: self.tabs.addTab(frame(column(page, margin=(0, GAP, 0, 0))), name) for name, page in pages.items()
        }

        train = Button("Train it", lambda: context.go("Training", self.who.value), kind="primary")
        add = Button("Add a suite", lambda: context.go("Releases", (self.who.value, "Benchmarks")))
        why = "A run on 100 rows or more makes a suite of those that it holds out. You can also add a file as one."
        self._no_suite = Empty("target", "Nothing to score it on yet", why, train, add)
        self._benchmark = Button("Score it", self._run, kind="primary")
        self._not_run = Empty("target", "Not scored yet", "This version has no results on this suite.", self._benchmark)
        self._waiting = Empty("hourglass", "Fetching the results", "")
        self._stack = stack(self._waiting, self._no_suite, self._not_run, self.tabs)
        heading = row(Label("Evaluation", "title"), None, self.who, self.version, self.suite, self._export, deploy)
        parts = (
            heading,
            row(self._score, (self._about, 1)),
            self.notice,
            row((self._fixed, 1), self._audit_rest),
            self._job,
            (self._stack, 1),
        )
        content = frame(column(*parts, margin=(MARGIN, MARGIN, MARGIN, 12)))
        self.setLayout(column(NeedsArchetypes(context, content, "target", "Nothing to evaluate yet", _PURPOSE)))
        watch(self, self._fetch, self._chosen, context.store.archetypes)

    @property
    def target(self) -> str:
        return f"{self.who.value}@{self.version.value}"

    def open(self, subject: object) -> None:
        name, _, version = str(subject).partition("@")
        self.who.choose(name)
        self._offer_versions()
        self.version.choose(version)
        self._chosen.changed.emit()

    def _offer_versions(self) -> None:
        archetype = self.context.store.archetype(self.who.value)
        names = [*(one.version for one in reversed(archetype.versions)), BASE] if archetype else []
        self.version.offer(
            (joined(name, "live" if archetype and name == archetype.live_version else None), name) for name in names
        )
        if archetype and self._listed != (archetype.name, names[0]):
            # The newest version is the one whose errors are wanted, and it has learned any corrections.
            if self._listed[0] == archetype.name:
                self._corrections.pop(archetype.name, None)
            self._listed = archetype.name, names[0]
            self.version.choose(names[0])

    def _fetch(self) -> None:
        self._offer_versions()
        self._tell_corrections()
        if self.report and f"{self.report.archetype}@{self.report.version}" != self.target:
            self._show(None)
            self._stack.setCurrentWidget(self._waiting)
        if self.version.value:
            fetch = partial(_stored, target=self.target, suite=self.suite.value)
            self.context.bridge.call(fetch, lambda found: self._arrived(*found), self._failed, key=self)

    def _arrived(self, suites: list[Suite], report: ErrorReport | None) -> None:
        self.suite.offer((one.name, one.name) for one in suites)
        self.suite.setVisible(len(suites) > 1)
        if report:
            self.suite.choose(report.suite)
        self._show(report)
        self._stack.setCurrentWidget(self.tabs if report else self._not_run if suites else self._no_suite)

    def _failed(self, problem: str) -> None:
        self._show(None)
        self._stack.setCurrentWidget(self._not_run)
        self.notice.error(problem)

    def _show(self, report: ErrorReport | None) -> None:
        if report != self.report or report is None:
            self.report = report
            self.items.set(report)
            self.matrix.matrix.set(report)
            self.labels.set_rows(sorted(report.labels, key=lambda one: one.recall) if report else [])
            self.fields.set_rows(report.fields if report else [])
        self._score.say(
            "Loss " * (report.metric == LOSS) + format_score(report.metric, report.score) if report else None
        )
        self._about.setText(_about(report) if report else "")
        self._about.setToolTip(tooltip("\n".join(report.warnings)) if report and report.warnings else "")
        for name, rows in {
            "Confusions": self.labels.rows,
            "Labels": self.labels.rows,
            "Fields": self.fields.rows,
        }.items():
            self.tabs.setTabVisible(self._places[name], bool(rows))
        self._enable()

    def _enable(self) -> None:
        self._export.setEnabled(self.report is not None and not self._job.busy)
        self._benchmark.setEnabled(not self._job.busy)

    def _run(self) -> None:
        work = partial(Client.errors, target=self.target, suite=self.suite.value)
        self._job.start(f"Scoring {self.target}", work, lambda _: self._chosen.changed.emit())

    def _open_cell(self, expected: str, got: str | None) -> None:
        self.items.show_cell(expected, got)
        self._show_items()

    def _open_label(self) -> None:
        if label := self.labels.selected:
            self.items.show_label(label.label)
            self._show_items()

    def _show_items(self) -> None:
        self.tabs.setCurrentIndex(self._places["Items"])
        self.items.table.setFocus()

    def _corrected(self, data: MappedData) -> None:
        self._corrections[self.who.value] = data
        self._tell_corrections()

    def _tell_corrections(self) -> None:
        self._audit_rest.setVisible(self.who.value in self._corrections)
        if (data := self._corrections.get(name := self.who.value)) is None:
            self._fixed.hide()
            return
        again = partial(self.context.go, "Training", TrainingFormSeed(data, name, None))
        said = f"{plural(data.dataset.changed_rows, 'row')} corrected in {data.dataset.name}."
        self._fixed.say(said, "accent", ("Train on it", again))

    def _audit(self) -> None:
        # The Data page goes on from these corrections, and a run from here would lack its further ones.
        self.context.go("Data", ("Audit", self._corrections.pop(self.who.value)))
        self._chosen.changed.emit()

    def _write(self) -> None:
        dialogs = FileDialogs(self, self.context.preferences)
        if path := dialogs.new_file("Export the items", f"{self.who.value}-{self.version.value}-errors.csv"):
            work = partial(Client.export_errors, target=self.target, out=path, suite=self.suite.value)
            self._job.start("Writing the items", work, partial(tell_written, self.notice, "item", path))


def _about(report: ErrorReport) -> str:
    wrong = f"the worst {len(report.wrong):,} come first" if report.metric == LOSS else f"{len(report.wrong):,} wrong"
    valid = None if report.valid is None else f"{report.valid:.0%} valid JSON"
    return joined(f"{plural(report.n, 'item')} of {report.suite}", wrong, valid, *report.warnings)
