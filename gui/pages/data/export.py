"""The dialog that writes a dataset's usable rows to a file."""

import re
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Export
from greenroom.core.common.units import plural
from greenroom.core.schema.data import ExportRequest, Kind

from ...bridge.data_inspection import MappedData
from ...context import Context
from ...widgets.basics import Choice
from ...widgets.dialog import JobDialog
from ...widgets.files import FileDialogs
from ...widgets.form import FieldInput, captioned
from ...widgets.layout import frame, row
from ...wording import KINDS, skips

_CAN_BECOME: dict[Kind, tuple[Kind, ...]] = {
    "chat": ("prompts",),
    "preference": ("chat", "prompts"),
    "scored": ("preference", "chat", "prompts"),
}


class ExportDialog(JobDialog):
    written = Signal(str, list)
    """What was done, and any warnings."""

    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Export the usable rows", "Export…", "export")
        self._data: MappedData | None = None
        self._kind, self._format = Choice("Kind"), Choice("Format", [("JSON Lines", "jsonl"), ("CSV", "csv")])
        self._pairs = FieldInput(ExportRequest, "max_pairs", "Maximum pairs")
        self._pairs_row = frame(captioned(self._pairs.title, self._pairs))
        self._kind.currentIndexChanged.connect(self._enable)
        self._pairs.edited.connect(self._enable)
        choices = row((captioned("Kind", self._kind), 1), (captioned("Format", self._format), 1))
        self.fill(choices, self._pairs_row, None, self._job)

    def offer(self, data: MappedData, kind: Kind) -> None:
        self._data = data
        self._kind.offer((KINDS[option], option) for option in (kind, *_CAN_BECOME.get(kind, ())))
        self._kind.choose(kind)
        self.notice.hide()
        self._enable()
        self.open()

    def _enable(self) -> None:
        pairing = self._kind.value == "preference" and self._kind.currentIndex() > 0
        self._pairs_row.setVisible(pairing)
        self.submit.setEnabled((self._pairs.valid or not pairing) and not self._job.busy)

    def proceed(self) -> None:
        if not (data := self._data):
            return
        kind, ending, pairs = self._kind.value, self._format.value, self._pairs.value
        stem = re.sub(r"[^\w-]+", "-", re.sub(r"\.\w+", "", data.dataset.name)).strip("-") or "rows"
        path = FileDialogs(self, self._context.preferences).new_file("Export to", f"{stem}-{kind}.{ending}")
        if path is None:
            return

        def done(made: Export) -> None:
            remarks = [*made.warnings, *skips(made.skipped, made.skipped_rows)]
            self.written.emit(f"Wrote {plural(made.rows, 'row')} to {path}.", remarks)
            self.accept()

        export = partial(Client.export_data, map=data.columns, kind=kind, format=ending, max_pairs=pairs)
        self._job.start(f"Writing {path.name}", partial(export, data=data.dataset, out=path), done)
