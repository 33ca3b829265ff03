"""What the home takes on disk, and the offer to prune it."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from greenroom.core.client import DiskUsage, Prunable, Pruned
from greenroom.core.common.units import plural

from ...context import Context
from ...observe import watch
from ...theme import GAP, PAD, TIGHT
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.dialog import Dialog
from ...widgets.layout import card, clear, column, frame, row, scrolling
from ...widgets.notices import PATIENCE_MS, Bar, JobRow, Notice
from ...widgets.table import Column, RecordTable
from ...wording import size

_KINDS = [
    ("Checkpoints of ended runs, and the trash", None),
    ("Only checkpoints", "checkpoints"),
    ("Only trash", "trash"),
]


def _total(entries: list[Prunable]) -> str:
    return size(sum(entry.bytes for entry in entries))


class PruneDialog(Dialog):
    def __init__(self, parent: QWidget, offered: list[Prunable]) -> None:
        super().__init__(parent, "Prune", "Delete for good")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.submit.setDefault(False)
        self._offered = offered
        self._kind, self._summary = Choice("What to prune", _KINDS), Label(wrap=True)
        self._kind.activated.connect(self._draw)
        columns: list[Column[Prunable]] = [
            Column("To delete", lambda entry: entry.title, tip=lambda entry: entry.path, wide=True),
            Column("Size", lambda entry: size(entry.bytes), lambda entry: entry.bytes),
        ]
        self.table = RecordTable("To delete", columns, lambda entry: entry.id, "Nothing of this kind.")
        self.table.setMinimumSize(520, 220)
        self.fill(self._kind, (self.table, 1), self._summary)
        self._draw()

    def _draw(self) -> None:
        going = [entry for entry in self._offered if self._kind.value in (None, entry.kind)]
        self.table.set_rows(going)
        self._summary.setText(f"This frees {_total(going)} and cannot be undone. Runs keep their curves and versions.")
        self.submit.setEnabled(bool(going))


class DiskCard(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._bridge = context.bridge
        self.offered: list[Prunable] = []
        self._total, self._free = Label("", "figure"), Label(kind="small", wrap=True)
        self._parts = column(gap=PAD, margin=(0, GAP, 0, 0))
        self._prune = Button("Prune…", self._offer, icon="trash")
        self._prune.setEnabled(False)
        self._gain, self._job, self._notice = Line(kind="small"), JobRow(PATIENCE_MS), Notice()
        head = column(Label("Disk use", "heading"), self._total, self._free, gap=TIGHT)
        parts = scrolling(column(self._parts, None))
        self.setLayout(column(card(head, (parts, 1), self._job, self._notice, row(self._prune, (self._gain, 1)))))
        self.setFixedWidth(290)
        # A run's every step is an event, and each reading walks the home.
        watch(self, self.refresh, context.store.archetypes, context.store.runs, pause_ms=3000)

    def refresh(self) -> None:
        self._bridge.call(lambda client: client.disk_usage(), self._show, self._notice.error, key=self)

    def _show(self, usage: DiskUsage) -> None:
        self.offered = usage.prunable
        self._total.setText(size(usage.total_bytes))
        self._free.setText(f"{size(usage.free_bytes)} is free on the home's disk.")
        clear(self._parts)
        for part in sorted((part for part in usage.parts if part.bytes), key=lambda part: -part.bytes):
            bar = Bar(part.title)
            bar.set(part.bytes, usage.total_bytes)
            caption = row((Line(part.title), 1), Label(size(part.bytes), tone="muted"))
            self._parts.addWidget(frame(column(caption, bar, gap=TIGHT)))
        self._prune.setEnabled(bool(usage.prunable) and not self._job.busy)
        self._gain.setText(f"Frees {_total(usage.prunable)}" if usage.prunable else "Nothing to prune")

    def _offer(self) -> None:
        dialog = PruneDialog(self, self.offered)
        dialog.accepted.connect(lambda: self._start(dialog.table.rows))
        dialog.open()

    def _start(self, going: list[Prunable]) -> None:
        self._prune.setEnabled(False)
        job = self._bridge.start("Pruning", lambda c, job: c.prune(going, **job.hooks), self._done, self._notice.error)
        self._job.follow(job)
        job.changed.connect(lambda: None if job.running else self.refresh())

    def _done(self, pruned: Pruned) -> None:
        said = f"Deleted {plural(len(pruned.removed), 'item')}: {size(pruned.bytes)}."
        self._notice.report(said, pruned.warnings)
