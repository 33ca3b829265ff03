"""One dataset: what it was recognised as, its rows and their tokens, and what can be done with it."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QSplitter, QWidget

from greenroom.core.client import Client, DataReport, Dataset
from greenroom.core.common.units import format_bytes, plural
from greenroom.core.schema.data import MODEL_WRITTEN

from ...bridge.data_inspection import DataInspection, TrainingFormSeed
from ...context import Context
from ...observe import watch
from ...theme import MARGIN
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.column_mapper import ColumnMapper
from ...widgets.layout import column, frame, row, scrolling, stack
from ...widgets.notices import Notice, ask
from ...wording import KINDS, joined, one_line
from .audit import AuditView
from .content import mark_of
from .dialogs import AddRowsDialog, LabelDialog, MergeDialog
from .export import ExportDialog
from .lengths import LengthsCard
from .rows import RowsCard
from .tokens import TokensCard


class Remarks(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._remarks: Sequence[str] = ()
        self._unfolded = False
        self._first, self._rest = Line(kind="small", tone="warning"), Label(kind="small", tone="warning", wrap=True)
        self._more = Button("", self._toggle, kind="fold")
        self.setLayout(column(row(self._first, self._more, None), self._rest, gap=0))
        self.hide()

    def set(self, remarks: Sequence[str]) -> None:
        if remarks != self._remarks:
            self._remarks, self._unfolded = remarks, False
            self._draw()

    def _toggle(self) -> None:
        self._unfolded = not self._unfolded
        self._draw()

    def _draw(self) -> None:
        rest = self._remarks[1:]
        self._first.say(next(iter(self._remarks), None))
        self._rest.say("\n".join(rest) if self._unfolded else None)
        self._more.relabel(*(("Fewer", "caret-up") if self._unfolded else (f"{len(rest):,} more", "caret-right")))
        self._more.setVisible(bool(rest))
        self.setVisible(bool(self._remarks))


_ENCODINGS = {
    "utf-8": "Unicode",
    "utf-16": "Unicode",
    "Windows-1252": "Western European",
    "Windows-1250": "Central European",
    "iso8859-2": "Central European",
    "Windows-1257": "Baltic",
    "Windows-1254": "Turkish",
    "Windows-1251": "Cyrillic",
    "koi8-r": "Cyrillic",
    "Windows-1253": "Greek",
    "Windows-1255": "Hebrew",
    "Windows-1256": "Arabic",
    "Windows-1258": "Vietnamese",
    "cp874": "Thai",
    "cp932": "Japanese",
    "euc_jp": "Japanese",
    "gb18030": "Simplified Chinese",
    "big5": "Traditional Chinese",
    "cp949": "Korean",
    "mac-roman": "Western, old Macs",
    "cp850": "Western, DOS",
}


def _remarks(dataset: Dataset, report: DataReport | None) -> list[str]:
    """Return the warnings. A generated dataset has one that names its teacher, and a copy of it is given one here."""
    warnings = (report or dataset).warnings
    teachers = (
        {one_line(str(mark.get("teacher"))) for row in report.preview if (mark := mark_of(row))} if report else ()
    )
    if not teachers or any("model-written" in warning for warning in warnings):
        return warnings
    return [f"It has model-written rows, by {', '.join(sorted(teachers))}.", *warnings]


def _is_least_certain_first(dataset: Dataset, report: DataReport | None) -> bool:
    chances = [mark_of(row).get("confidence") for row in report.preview] if report and not dataset.sources else []
    known = [chance for chance in chances if isinstance(chance, int | float)]
    return len(known) > 1 and sorted(known) == chances


class DatasetDetail(QWidget):
    recode = Signal(object, str)
    """A dataset, and the encoding that the user wants it read in."""

    def __init__(self, context: Context, inspection: DataInspection) -> None:
        super().__init__()
        self._context, self._inspection = context, inspection
        self._drawn: str | None = None
        self._title, self._kind, self._about = Line(kind="title"), Label(kind="badge"), Line(kind="small")
        self._export = Button("Export", self._choose_export, icon="export")
        self._train = Button("Train on this", self._hand_over, icon="graduation-cap", kind="primary")
        self._auditing = Button("Audit", self._turn, icon="checks", tip="Find wrong labels and duplicates")
        self._auditing.setCheckable(True)
        entries = {"Add rows…": partial(self._extend, AddRowsDialog), "Merge with…": partial(self._extend, MergeDialog)}
        self._add = Button("", icon="plus", tip="Add rows, or merge with another dataset").with_menu(entries)
        remove = Button("", self._ask_remove, icon="trash", kind="quiet", tip="Remove dataset")
        self.notice, self._warnings = Notice(), Remarks()
        self._order = Line("The rows that the teacher was least certain of come first: review from the top.", "small")
        self._order.hide()
        self._encoding = Choice("Encoding")
        self._encoding.setToolTip("The encoding that the text is read in. Another makes another dataset.")
        self._encoding.setMinimumContentsLength(12)
        self._encoding.activated.connect(self._ask_recode)
        self._exporter = ExportDialog(context, self)
        self._exporter.written.connect(self.notice.report)
        self._mapper = frame(column(ColumnMapper(inspection)))
        self.rows, self.lengths = RowsCard(context, inspection), LengthsCard(context, inspection)
        self.tokens = TokensCard(context.bridge, inspection, self.rows.current, self.lengths.measure)
        self.lengths.setMinimumWidth(260)
        self._panes = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=12)
        self._panes.addWidget(self.rows)
        self._panes.addWidget(frame(row((self.tokens, 5), (self.lengths, 3), gap=12)))
        self._panes.setSizes([7000, 3000])
        self.audit = AuditView(context, inspection)
        self._views = stack(self._panes, self.audit)
        buttons = (self._encoding, self._add, self._auditing, self._export, self._train, remove)
        heading = column(row(self._title, self._kind, None, *buttons), self._about, self._warnings, self._order, gap=2)
        page = column(heading, self.notice, self._mapper, (self._views, 1000), None, gap=12, margin=MARGIN)
        self.setLayout(column(scrolling(page)))
        watch(self, self._draw, inspection)

    def _draw(self) -> None:
        inspection, dataset, report = self._inspection, self._inspection.dataset, self._inspection.report
        if dataset is None:
            return
        if dataset.id != self._drawn:
            self._drawn = dataset.id
            self.notice.hide()
        self._title.setText(dataset.name)
        self._kind.say(KINDS[report.kind] if report else None)
        counts = [plural(dataset.records, "record")]
        if report:
            counts = [report.dialect, f"{report.rows:,} usable", f"{report.skipped_rows:,} skipped or excluded"]
            counts += [f"{report.held_out_rows:,} held out"] if report.held_out_rows else []
        edits = f"{plural(dataset.changed_rows, 'row')} changed, so the columns are fixed" if dataset.original else None
        self._about.setText(joined(*counts, format_bytes(dataset.bytes), edits))
        self._warnings.set(_remarks(dataset, report))
        self._order.setVisible(_is_least_certain_first(dataset, report))
        # Unicode is known for certain; any other encoding is a guess or a choice.
        self._encoding.setVisible(bool(dataset.encoding) and not dataset.original)
        offered = {**dict.fromkeys(filter(None, [dataset.encoding]), "as read"), **_ENCODINGS}
        self._encoding.offer((f"{name} · {script}", name) for name, script in offered.items())
        self._encoding.choose(dataset.encoding)
        for button in (self._add, self._auditing, self._export, self._train):
            button.setEnabled(report is not None and inspection.confirmed)
        self._views.setVisible(not inspection.problem)
        self._show_mapper()
        if self._auditing.isChecked() and (inspection.problem or not inspection.confirmed):
            # Its columns must be settled first.
            self._auditing.setChecked(False)
            self._turn()

    @property
    def editing(self) -> bool:
        """Tell whether an edit may be on its way, which takes the dataset's place in the list."""
        return self.rows.editing or self.audit.saving or any(one.isVisible() for one in self.findChildren(LabelDialog))

    def announce(self, summary: str, warnings: Sequence[str]) -> None:
        """Show a notice about the dataset that has just been opened."""
        self._draw()
        self.notice.report(summary, warnings)

    def show_audit(self) -> None:
        self._auditing.setChecked(True)
        self._turn()

    def _turn(self) -> None:
        is_audit = self._auditing.isChecked()
        self._auditing.relabel(*(("Rows", "table") if is_audit else ("Audit", "checks")))
        self._show_mapper()
        self._views.setCurrentWidget(self.audit if is_audit else self._panes)

    def _show_mapper(self) -> None:
        dataset, report = self._inspection.dataset, self._inspection.report
        # Generated rows have one sensible map, and their review needs the room.
        is_settled = dataset and report and MODEL_WRITTEN in dataset.columns and report.map == dataset.guess
        self._mapper.setVisible(not self._auditing.isChecked() and not is_settled)

    def _extend(self, kind: type[AddRowsDialog | MergeDialog]) -> None:
        if data := self._inspection.data:
            dialog = kind(self._context, self, data)
            dialog.saved.connect(self._inspection.open)
            dialog.open()

    def _ask_recode(self) -> None:
        dataset, wanted = self._inspection.dataset, self._encoding.value
        if dataset and wanted != dataset.encoding:
            self._encoding.choose(dataset.encoding)
            self.recode.emit(dataset, wanted)

    def _hand_over(self) -> None:
        if data := self._inspection.data:
            self._context.go("Training", TrainingFormSeed(data, self.lengths.who.value, self.lengths.limit))

    def _choose_export(self) -> None:
        if (data := self._inspection.data) and self._inspection.report:
            self._exporter.offer(data, self._inspection.report.kind)

    def _ask_remove(self) -> None:
        if dataset := self._inspection.dataset:
            lost = "Its edits are lost; the original stays." if dataset.original else "Your own file is not touched."
            work, datasets = partial(Client.remove_dataset, dataset=dataset), self._context.store.datasets
            remove = partial(self._context.bridge.call, work, lambda _: datasets.refresh(), self.notice.error)
            ask(self, f"Remove {dataset.name}?", f"{lost} Runs that used it can still be repeated.", {"Remove": remove})
