"""Browsing a dataset's rows, and editing, excluding and restoring them."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from PySide6.QtCore import QItemSelectionModel
from PySide6.QtWidgets import QWidget

from greenroom.core.client import CancelledError, Client, Dataset, Progress, RowSummary
from greenroom.core.common.units import plural
from greenroom.core.schema.data import Content, RowState

from ...bridge.calls import BackgroundCall, OnError
from ...bridge.data_inspection import DataInspection
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Value, debounce
from ...widgets.basics import Button, Choice, Line, line_edit
from ...widgets.layout import card, column, row
from ...widgets.notices import PATIENCE_MS, JobRow, Notice
from .dialogs import LabelDialog
from .editor import RowEditor
from .row_table import PAGE_ROWS, RowFilter, RowTable

SETTLE_MS = 250
FETCHED_AT_ONCE = 1000
SEARCH_CHARACTERS = 1000


def _indexes(query: RowFilter, spans: list[range], client: Client, job: BackgroundCall) -> list[int]:
    """Fetch the row indexes of a selection, which may reach far beyond the pages that the table holds."""
    found: list[int] = []
    for span in spans:
        for offset in span[::FETCHED_AT_ONCE]:
            if job.cancel.cancelled:
                raise CancelledError("Cancelled.")
            job.report(Progress(message="Finding the selected rows", done=len(found), total=sum(map(len, spans))))
            page = query.fetch(client, offset, min(FETCHED_AT_ONCE, span.stop - offset))
            found += [summary.index for summary in page.rows]
    return found


class RowsCard(QWidget):
    def __init__(self, context: Context, inspection: DataInspection) -> None:
        super().__init__()
        self._context, self._inspection = context, inspection
        self.current = Value[RowSummary | None](None)
        self.table = RowTable(context.bridge)
        self._rows, self._total, self._place = self.table.rows, 0, -1
        self._lineage: str | None = None
        self._search = line_edit("Search rows", "Search")
        self._search.setMaxLength(SEARCH_CHARACTERS)
        self._state = Choice("Rows shown", [("All rows", None), *((s.capitalize(), s) for s in get_args(RowState))])
        self._state.setMinimumContentsLength(8)
        self._count = Line(kind="small")
        self._edit = Button("Edit…", self._open_editor, tip="Edit this row (Enter)")
        self._relabel = Button("Relabel…", self._ask_label, tip="Give the selected rows one reply")
        self._exclude = Button("Exclude", partial(self._mark, "exclude"), tip="Leave the selected rows out (Delete)")
        self._restore = Button("Restore", partial(self._mark, "restore"), tip="Undo the exclusion, or else the edit")
        self._job, self.notice = JobRow(PATIENCE_MS), Notice()
        self.editor = RowEditor(self, self._replace)
        self._settle = debounce(self, SETTLE_MS, self._show)
        self._search.textChanged.connect(lambda: self._settle.start())
        self._state.activated.connect(self._show)
        self._rows.arrived.connect(self._arrived)
        self._rows.failed.connect(lambda text: self.notice.say(text, "danger", ("Try again", self._retry)))
        self.table.selectionModel().selectionChanged.connect(self._draw)
        self.table.selectionModel().currentRowChanged.connect(self._draw)
        self.table.opened.connect(self._edit.click)
        self.table.struck.connect(self._exclude.click)
        inspection.changed.connect(self._show)
        tools = row(
            (self._search, 1), self._state, (self._count, 1), self._edit, self._relabel, self._exclude, self._restore
        )
        self.setLayout(column(card(tools, self.notice, (self.table, 1), self._job)))
        ActionBinding(self, Command.FIND, self._search.setFocus, "Find in the rows")
        self._draw()

    @property
    def editing(self) -> bool:
        return self._job.busy

    def _show(self) -> None:
        dataset, data, report = self._inspection.dataset, self._inspection.data, self._inspection.report
        lineage = (dataset.original or dataset.id) if dataset else None
        if lineage != self._lineage:
            self._lineage = lineage
            self._search.clear()
            self._state.choose(None)
            self.notice.hide()
        if data and report:
            self.table.fit_to(data.dataset, report)
        self._rows.show(RowFilter(data, self._search.text().strip(), self._state.value) if data else None)
        self._draw()

    def _retry(self) -> None:
        self.notice.hide()
        self._rows.fetch()

    def _arrived(self) -> None:
        total, spans = self._rows.total, self.table.selection
        if total and (total != self._total or not self.table.currentIndex().isValid()):
            # An edit took rows out of the filter, and the ones that moved up were not what the user selected.
            place = min(min((span.start for span in spans), default=self.table.currentIndex().row()), total - 1)
            flags = QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows
            self.table.selectionModel().setCurrentIndex(self._rows.index(max(place, 0), 0), flags)
        self._total = total
        self._draw()

    def _draw(self) -> None:
        rows, spans, place = self._rows, self.table.selection, self.table.currentIndex().row()
        count = sum(map(len, spans))
        # Its page may have been dropped since it was selected, but the row is still the same.
        current = rows.record(place) or (self.current.value if place == self._place else None) if place >= 0 else None
        self._place = place
        if current != self.current.value:
            self.current.set(current)
        told = f"{count:,} of {rows.total:,} selected" if count > 1 else plural(rows.total, "row")
        self._count.setText(told if rows.counted else "")
        records = [rows.record(at) for span in spans for at in span] if count <= PAGE_ROWS else [None]
        states = {state for record in records for state in ([record.state] if record else get_args(RowState))}
        free = rows.counted and self._inspection.confirmed and not self.editing
        self._edit.setEnabled(free and count == 1 and current is not None)
        self._exclude.setEnabled(free and bool(states & {"usable", "edited"}))
        report = self._inspection.report
        self._relabel.setVisible(report is not None and report.kind == "chat")
        self._relabel.setEnabled(self._exclude.isEnabled())
        self._restore.setEnabled(free and bool(states & {"excluded", "edited"}))

    def _open_editor(self) -> None:
        data, report, current = self._inspection.data, self._inspection.report, self.current.value
        if data and report and current:
            self._context.bridge.call(
                lambda client: client.data_row(data.dataset, current.index, map=data.columns),
                lambda detail: (
                    self.editor.edit(detail, data.dataset.columns, report) if self._inspection.data == data else None
                ),
                self.notice.error,
                key=self.editor,
            )

    def _replace(self, index: int, content: Content) -> None:
        self._change(lambda *_: {"replace": {index: content}}, self.editor.refuse)

    def _ask_label(self) -> None:
        if not (query := self._rows.query) or not (data := self._inspection.data):
            return
        spans, job = self.table.selection, BackgroundCall(self._context.bridge, "Relabelling")

        def relabel(label: str, client: Client) -> Dataset:
            labels = dict.fromkeys(_indexes(query, spans, client, job), label)
            return client.edit_data(data.dataset, map=data.columns, relabel=labels)

        known = sorted({one.reply for at in range(min(self._rows.total, PAGE_ROWS)) if (one := self._rows.record(at))})
        dialog = LabelDialog(self._context, self, f"Relabel {plural(sum(map(len, spans)), 'row')}", known, relabel)
        dialog.saved.connect(self._inspection.follow_edit)
        dialog.open()

    def _mark(self, verb: str) -> None:
        if query := self._rows.query:
            spans = self.table.selection
            self._change(lambda client, job: {verb: _indexes(query, spans, client, job)}, self.notice.error)

    def _change(self, changes: Callable[[Client, BackgroundCall], dict[str, Any]], refused: OnError) -> None:
        if not (data := self._inspection.data):
            return

        def changed(edited: Dataset) -> None:
            self.editor.accept()
            if self._inspection.data == data:
                self._inspection.follow_edit(edited)

        self.notice.hide()
        started = self._context.bridge.start(
            "Saving the change",
            lambda client, job: client.edit_data(data.dataset, map=data.columns, **changes(client, job)),
            changed,
            refused,
        )
        self._job.follow(started, self._draw)
