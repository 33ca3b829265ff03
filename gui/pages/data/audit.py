"""A dataset's audit: its label counts, and findings that are accepted or rejected by keyboard."""

from collections import Counter
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Audit, AuditFinding, Client, Dataset, LabelCount
from greenroom.core.common.units import plural

from ...bridge.data_inspection import DataInspection, MappedData
from ...context import Context
from ...observe import watch
from ...widgets.archetype_choice import TraineeChoice
from ...widgets.basics import Button, Label, Line
from ...widgets.layout import card, column, row
from ...widgets.notices import JobStarter, Notice
from ...widgets.table import Column, RecordTable
from ...wording import joined, one_line, shortened
from .dialogs import LabelDialog

_KINDS = {
    "label_spelling": "Spelling",
    "conflict": "Conflict",
    "doubtful_label": "Doubtful",
    "near_duplicate": "Duplicate",
}
_LABELS: list[Column[LabelCount]] = [
    Column("Label", lambda one: one_line(one.label), wide=True),
    Column("Rows", lambda one: f"{one.n:,}", figure=lambda one: one.n),
]
_FINDINGS: list[Column[AuditFinding]] = [
    Column("Row", lambda one: f"{one.row:,}", figure=lambda one: one.row),
    Column("Kind", lambda one: _KINDS[one.kind], tone=lambda _: "muted"),
    Column("Text", lambda one: one.text, wide=True),
    Column("Label", lambda one: shortened(one_line(one.label or ""), 16), tip=lambda one: one.label or ""),
    Column("Suggested", lambda one: shortened(one_line(one.suggestion or "(exclude)"), 16), tip=lambda one: one.detail),
]


class _FindingTable(RecordTable[AuditFinding]):
    decided = Signal(bool)
    """Whether the selected findings were accepted, or else rejected."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        accepts = {Qt.Key.Key_A: True, Qt.Key.Key_Return: True, Qt.Key.Key_R: False, Qt.Key.Key_Delete: False}
        if event.modifiers() == Qt.KeyboardModifier.NoModifier and Qt.Key(event.key()) in accepts:
            self.decided.emit(accepts[Qt.Key(event.key())])
        else:
            super().keyPressEvent(event)


class AuditView(QWidget):
    def __init__(self, context: Context, inspection: DataInspection) -> None:
        super().__init__()
        self._context, self._inspection = context, inspection
        self._data: MappedData | None = None
        """What the findings are of, with the accepted ones saved."""
        self._findings: list[AuditFinding] = []
        self._counts = Counter[str]()
        self._unsaved: list[AuditFinding] = []
        self.saving = False
        self.notice, self._who = Notice(), TraineeChoice(context.store, inspection)
        self._who.setMinimumWidth(170)
        self._job = JobStarter(context.bridge, self.notice, self._draw)
        self.labels = RecordTable("Label counts", _LABELS, lambda one: one.label, "The replies are not labels.")
        self.table = _FindingTable("Findings", _FINDINGS, lambda one: (one.index, one.kind))
        self.table.setSelectionMode(RecordTable.SelectionMode.ExtendedSelection)
        self._count, self._detail = Line(kind="small"), Label(kind="small", wrap=True)
        self._deep = Button("Find doubtful labels", partial(self._audit, deep=True), tip="With this archetype’s base")
        self._accept = Button("Accept", partial(self._decide, accept=True), tip="Relabel or exclude the row (A)")
        self._reject = Button("Reject", partial(self._decide, accept=False), tip="Leave the row as it is (R)")
        self._rename = Button("Rename…", self._ask_rename, tip="Give all of its rows another label")
        self.table.decided.connect(lambda accepted: (self._accept if accepted else self._reject).click())
        for table in (self.labels, self.table):
            table.picked.connect(self._draw)
        tools = row((self._count, 1), self._who, self._deep)
        findings = card(
            tools, self.notice, (self.table, 1), row((self._detail, 1), self._accept, self._reject), self._job
        )
        self.setLayout(column((findings, 2), (card(row((self.labels, 1), column(self._rename, None))), 1), gap=10))
        watch(self, self._follow, inspection)

    @property
    def busy(self) -> bool:
        return self._job.busy or self.saving

    def _follow(self) -> None:
        if (data := self._inspection.data) != self._data and not self.saving:
            self._data, self._findings, self._counts = data, [], Counter()
            self._audit(deep=False)

    def _audit(self, *, deep: bool) -> None:
        self._job.stop()
        if data := self._data:
            work = partial(
                Client.audit_data, data=data.dataset, archetype=self._who.value if deep else None, map=data.columns
            )
            self._job.start(f"Auditing {data.dataset.name}", work, partial(self._arrived, data))
        self._list(0)

    def _arrived(self, data: MappedData, found: Audit) -> None:
        if data == self._data:
            self._findings, self._counts = found.findings, Counter({one.label: one.n for one in found.labels})
            self.notice.say("\n".join(found.warnings), "warning")
            self._list(0)
            self.table.setFocus()

    def _list(self, place: int) -> None:
        self.table.set_rows(self._findings)
        self.labels.set_rows([LabelCount(label=label, n=n) for label, n in self._counts.most_common() if n > 0])
        if shown := self.table.rows:
            one = shown[min(place, len(shown) - 1)]
            self.table.select((one.index, one.kind))
        self._draw()

    def _draw(self) -> None:
        kinds, busy, one = Counter(one.kind for one in self._findings), self._job.busy, self.table.selected
        self._count.setText(
            joined(plural(kinds.total(), "finding"), *(f"{n:,} {_KINDS[k].lower()}" for k, n in kinds.items()))
        )
        self.table.empty = "Auditing…" if busy else "Nothing to review."
        self.table.viewport().update()
        self._detail.setText(f"{shortened(one.text, 160)}\n{one.detail}" if one else "")
        for button in (self._accept, self._reject):
            button.setEnabled(one is not None and not busy)
        self._deep.setEnabled(bool(self._counts and self._who.value) and not self.busy)
        self._rename.setEnabled(self.labels.selected is not None and not self.busy)

    def _decide(self, *, accept: bool) -> None:
        chosen, place = self.table.selection, self.table.currentIndex().row()
        decided = {(one.index, one.kind) for one in chosen}
        # A row that has changed may no longer have its other faults.
        changed = {one.index: one for one in reversed(chosen)} if accept else {}
        self._findings = [
            one for one in self._findings if (one.index, one.kind) not in decided and one.index not in changed
        ]
        self._counts.subtract(one.label for one in changed.values() if one.label)
        self._counts.update(one.suggestion for one in changed.values() if one.suggestion)
        self._unsaved += changed.values()
        self._save()
        self._list(max(0, place - len(chosen) + 1))

    def _save(self) -> None:
        """Save the accepted findings. One edit at a time, as each is made to the result of the one before."""
        if self.saving or not self._unsaved or not (data := self._data):
            return
        accepted, self._unsaved, self.saving = self._unsaved, [], True
        labels = {one.index: one.suggestion for one in accepted if one.suggestion}
        excluded = [one.index for one in accepted if not one.suggestion]

        def saved(edited: Dataset) -> None:
            self._data, self.saving = MappedData(edited, data.columns), False
            if self._inspection.data == data:
                self._inspection.follow_edit(edited)
            self._save()
            self._draw()

        def refused(problem: str) -> None:
            self._findings[:0], self._unsaved, self.saving = [*accepted, *self._unsaved], [], False
            self.notice.error(problem)
            self._list(0)

        work = partial(Client.edit_data, data=data.dataset, map=data.columns, relabel=labels, exclude=excluded)
        self._context.bridge.call(work, saved, refused)

    def _ask_rename(self) -> None:
        if (label := self.labels.selected) and (data := self._data):

            def rename(new: str, client: Client) -> Dataset:
                return client.edit_data(data.dataset, map=data.columns, rename={label.label: new})

            dialog = LabelDialog(self._context, self, f"Relabel {plural(label.n, 'row')}", sorted(self._counts), rename)
            dialog.saved.connect(self._inspection.follow_edit)
            dialog.open()
