"""The dialogs that relabel rows, add rows and merge datasets. Each ends in a new dataset."""

from collections.abc import Callable, Iterable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCompleter, QWidget

from greenroom.core.client import Client, Dataset

from ...bridge.data_inspection import MappedData
from ...context import Context
from ...widgets.basics import Choice, Label, line_edit, text_edit
from ...widgets.dialog import SavingDialog
from ...widgets.form import captioned


class LabelDialog(SavingDialog):
    def __init__(
        self,
        context: Context,
        parent: QWidget,
        title: str,
        known: Iterable[str],
        relabel: Callable[[str, Client], Dataset],
    ) -> None:
        super().__init__(context, parent, title, "Relabel")
        self._relabel, self._label = relabel, line_edit("New label", "An existing label, or a new one")
        completer = QCompleter(list(known), self._label)
        completer.setCaseSensitivity(Qt.CaseSensitivity.CaseInsensitive)
        self._label.setCompleter(completer)
        self._label.textChanged.connect(self.enable)
        self.fill(captioned("New label", self._label))
        self.enable()

    def ready(self) -> bool:
        return bool(self._label.text().strip())

    def proceed(self) -> None:
        self.save(partial(self._relabel, self._label.text().strip()))


class AddRowsDialog(SavingDialog):
    def __init__(self, context: Context, parent: QWidget, data: MappedData) -> None:
        super().__init__(context, parent, "Add rows", "Add")
        self._data = data
        self._prompts = text_edit("Prompts", "One on each line", lines=6)
        self._reply = text_edit("Reply", "The label or the reply that they should get")
        for edit in (self._prompts, self._reply):
            edit.textChanged.connect(self.enable)
        self.fill(captioned("Prompts", self._prompts), captioned("Reply", self._reply))
        self.enable()

    def ready(self) -> bool:
        return bool(self._prompts.toPlainText().strip() and self._reply.toPlainText().strip())

    def proceed(self) -> None:
        reply, data = {"role": "assistant", "content": self._reply.toPlainText().strip()}, self._data
        prompts = filter(None, map(str.strip, self._prompts.toPlainText().split("\n")))
        rows = [{"messages": [{"role": "user", "content": prompt}, reply]} for prompt in prompts]
        self.save(lambda client: client.merge_data(data.dataset, map=data.columns, rows=rows))


class MergeDialog(SavingDialog):
    def __init__(self, context: Context, parent: QWidget, data: MappedData) -> None:
        super().__init__(context, parent, f"Merge into {data.dataset.name}", "Merge")
        others = [(one.label, one.id) for one in context.store.datasets.value if one.id != data.dataset.id]
        self._data, self._other = data, Choice("Rows to add", others)
        about = "Where both have a prompt, the added row wins. The two datasets stay as they are."
        self.fill(
            captioned("Rows to add", self._other),
            Label(about if others else "Import the other file first.", "small", wrap=True),
        )
        self.enable()

    def ready(self) -> bool:
        return bool(self._other.value)

    def proceed(self) -> None:
        data, other = self._data, self._other.value
        self.save(lambda client: client.merge_data(data.dataset, other, map=data.columns))
