"""The dialog that writes a version as files for another program."""

from functools import partial
from pathlib import Path
from typing import get_args

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, VersionExport
from greenroom.core.schema.exports import ExportFormat, GgufType

from ...context import Context
from ...widgets.basics import Button, Choice, Label, line_edit
from ...widgets.dialog import JobDialog
from ...widgets.files import FileDialogs
from ...widgets.form import captioned
from ...widgets.layout import frame, row
from ...widgets.notices import Notice

_WHOLE_GGUF = "gguf-model"
_FORMATS = {
    "adapter": ("PEFT adapter", "The adapter alone, with its tokenizer and a model card. For PEFT and vLLM."),
    "merged": ("Merged model", "The base with the adapter added in, as large as the base. For transformers."),
    _WHOLE_GGUF: ("GGUF model", "One quantized file, which LM Studio and llama.cpp open as it is."),
    "gguf": ("GGUF adapter", "The adapter alone, for llama.cpp’s --lora with a GGUF of the same base."),
    "ollama": ("Ollama model", "The merged model and a Modelfile. Run “ollama create” in the folder."),
}


class VersionExportDialog(JobDialog):
    """Exports a version, staying open while it writes and after an error. `outcome` reports success."""

    def __init__(self, context: Context, parent: QWidget, outcome: Notice) -> None:
        super().__init__(context, parent, "Export", "Export", "export")
        self.setMinimumWidth(560)
        self._outcome = outcome
        self._target = self._suggested = ""
        self._parent_folder = Path.home()
        self._format = Choice("Format", [(label, kind) for kind, (label, _) in _FORMATS.items()])
        self._about = Label(tone="muted", wrap=True)
        self._out = line_edit("Folder", "A new or empty folder")
        self._base = line_edit("Merge into", "Its own base. If that is stored quantized, give the original")
        self._base_row = frame(captioned("Merge into", self._base))
        self._quantize = Choice("Quantization", [(kind.upper(), kind) for kind in get_args(GgufType)])
        hint = Label("Q8_0 loses next to nothing. The K types need llama.cpp’s llama-quantize.", "small", wrap=True)
        self._quantize_row = frame(captioned("Quantization", self._quantize, hint))
        self._format.currentIndexChanged.connect(self._suggest)
        self._out.textChanged.connect(self._enable)
        folder = captioned("Folder", row((self._out, 1), Button("Browse…", self._browse, icon="folder-open")))
        self.fill(
            captioned("Format", self._format), self._about, self._quantize_row, folder, self._base_row, None, self._job
        )

    def offer(self, target: str) -> None:
        self._target = target
        self.title.setText(f"Export {target}")
        self._out.setText(self._suggested)
        self._base.clear()
        self._suggest()
        self.open()

    @property
    def _merges(self) -> bool:
        return self._format.value in ("merged", "ollama", _WHOLE_GGUF)

    def _suggest(self) -> None:
        """Suggest a folder for the chosen format, unless the user has typed one."""
        untouched = self._out.text() == self._suggested
        self._suggested = str(self._parent_folder / f"{self._target.replace('@', '-')}-{self._format.value}")
        if untouched:
            self._out.setText(self._suggested)
        self._about.setText(_FORMATS[self._format.value][1])
        self._base_row.setVisible(self._merges)
        self._quantize_row.setVisible(self._format.value == _WHOLE_GGUF)
        self.notice.hide()

    def _browse(self) -> None:
        if chosen := FileDialogs(self, self._context.preferences).folder("Make the export’s folder in"):
            self._parent_folder = chosen
            self._out.setText(self._suggested)
            self._suggest()

    def _enable(self) -> None:
        self.submit.setEnabled(bool(self._out.text().strip()) and not self._job.busy)
        self._format.setEnabled(not self._job.busy)

    def proceed(self) -> None:
        target, out = self._target, self._out.text().strip()
        base = (self._merges and self._base.text().strip()) or None
        quantize = self._quantize.value if self._format.value == _WHOLE_GGUF else None
        kind: ExportFormat = "gguf" if quantize else self._format.value
        export = partial(Client.export, target=target, out=out, format=kind, base=base, quantize=quantize)
        self._job.start(f"Exporting {target}", export, self._written)

    def _written(self, made: VersionExport) -> None:
        self._outcome.report(made.summary, made.warnings)
        self.accept()
