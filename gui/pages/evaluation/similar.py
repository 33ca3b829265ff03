"""The training rows nearest to an item, where their labels can be corrected."""

from collections.abc import Sequence
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import ScoredItem, SimilarRow, SimilarRows

from ...bridge.calls import BackgroundCall
from ...bridge.data_inspection import MappedData
from ...context import Context
from ...observe import debounce
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.layout import card, column, frame, row
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import shortened

ROWS_SHOWN = 30
_SETTLE_MS = 150
_COLUMNS: list[Column[SimilarRow]] = [
    Column("Alike", lambda one: f"{one.similarity:.0%}", figure=lambda one: one.similarity),
    Column("Text", lambda one: one.prompt, wide=True),
    Column("Reply", lambda one: shortened(one.reply, 28), tip=lambda one: one.reply),
    Column("", lambda one: "held out" if one.held_out else "edited" * (one.state == "edited"), tone=lambda _: "muted"),
]


class SimilarCard(QWidget):
    corrected = Signal(object)
    """The `MappedData` that has the corrections."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._asked: tuple[str, str] | None = None
        self._found: SimilarRows | None = None
        self._job: BackgroundCall | None = None
        self._saving = False
        self._labels: Sequence[str] = ()
        self.table = RecordTable("Similar training rows", _COLUMNS, lambda one: one.index)
        self.table.setSelectionMode(RecordTable.SelectionMode.ExtendedSelection)
        self.table.picked.connect(self._enable)
        self._label, self._source, self._notice = Choice("New label", width=130), Line(kind="small"), Notice()
        self._label.activated.connect(self._enable)
        self._relabel = Button("Relabel", self._relabel_selected, tip="Give the selected rows this label")
        self._rename = Button("Relabel all alike", self._rename_label, tip="And every other row that has their label")
        self._fixing = frame(row((self._label, 1), self._relabel, self._rename))
        self._settle = debounce(self, _SETTLE_MS, self._fetch)
        heading = row(Label("Similar training rows", "strong"), (self._source, 1))
        self.setLayout(column(card(heading, self._notice, (self.table, 1), self._fixing)))
        self.show_for("", None, ())

    def show_for(self, target: str, item: ScoredItem | None, labels: Sequence[str]) -> None:
        self._labels = labels
        self._label.offer((shortened(label, 40), label) for label in labels)
        self._fixing.setVisible(bool(labels))
        if (asked := (target, item.prompt) if item else None) != self._asked or item is None:
            self._asked = asked
            self._label.choose(item and item.expected)
            self._context.bridge.abandon(self._job, self)
            self._show(None, "Searching…" if item else "Select an item to see the rows that may have taught it.")
            self._settle.start()

    def _fetch(self) -> None:
        if asked := self._asked:
            self._job = self._context.bridge.start(
                "Searching",
                lambda client, job: client.similar_rows(*asked, count=ROWS_SHOWN, **job.hooks),
                lambda found: self._show(found, "No training row is like it."),
                lambda problem: self._show(None, problem),
                key=self,
            )

    def _show(self, found: SimilarRows | None, otherwise: str) -> None:
        self._found, self.table.empty = found, otherwise
        self._source.setText(found.dataset_name if found else "")
        self.table.set_rows(found.rows if found else [])
        self._enable()

    def _enable(self) -> None:
        can = not self._saving and any(one.reply != self._label.value for one in self.table.selection)
        self._relabel.setEnabled(can)
        self._rename.setEnabled(can)

    def _relabel_selected(self) -> None:
        self._edit(relabel={one.index: self._label.value for one in self.table.selection})

    def _rename_label(self) -> None:
        # A row's summary has its reply on one line.
        labels = {" ".join(label.split()): label for label in self._labels}
        self._edit(rename={labels.get(one.reply, one.reply): self._label.value for one in self.table.selection})

    def _edit(self, **changes: Any) -> None:
        if not (found := self._found):
            return

        def saved(data: MappedData) -> None:
            # Until the rows come again, a second edit would be made to the dataset without this one.
            self._show(None, "Searching…")
            self._fetch()
            self.corrected.emit(data)

        def ended() -> None:
            self._saving = False
            self._enable()

        self._saving = True
        self._enable()
        self._notice.hide()
        self._context.bridge.call(
            lambda client: MappedData(client.edit_data(found.dataset, map=found.map, **changes), found.map),
            saved,
            self._notice.error,
            always=ended,
        )
