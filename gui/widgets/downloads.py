"""The engine's downloads, whoever began them, each with its progress and Cancel."""

from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.common.units import format_bytes

from ..context import Context
from .layout import column
from .notices import Notice, ProgressRow


class DownloadList(QWidget):
    def __init__(self, context: Context, notice: Notice) -> None:
        super().__init__()
        self._context, self._notice = context, notice
        self._rows: dict[str, ProgressRow] = {}
        self._layout = column()
        self.setLayout(self._layout)
        self.hide()

    def draw(self) -> None:
        """Show the latest status. Its owner calls this, as an empty list is hidden, and `watch` would skip it."""
        status = self._context.store.status.value
        downloads = {download.model: download for download in status.downloads} if status else {}
        for model in self._rows.keys() - downloads.keys():
            self._rows.pop(model).deleteLater()
        for model, download in downloads.items():
            if model not in self._rows:
                self._rows[model] = ProgressRow(partial(self._cancel, model))
                self._layout.addWidget(self._rows[model])
            shown = self._rows[model]
            shown.label.setText(f"Downloading {model}")
            shown.figures.setText(f"{format_bytes(download.done_bytes)} of {format_bytes(download.total_bytes)}")
            shown.bar.set(download.done_bytes, download.total_bytes)
        self.setVisible(bool(downloads))

    def _cancel(self, model: str) -> None:
        def asked(_: None) -> None:
            if shown := self._rows.get(model):
                shown.cancel.relabel("Cancelling…")
                shown.cancel.setEnabled(False)

        self._context.bridge.call(lambda client: client.cancel_download(model), asked, self._notice.error)
