"""The dialog that adds ready-made archetypes from a pack."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QCheckBox, QDialog, QWidget

from greenroom.core.client import Archetype, Persona
from greenroom.core.common.units import plural

from ...context import Context
from ...theme import MARGIN, PAD
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.layout import card, clear, column, frame, row, scrolling
from ...widgets.model_picker import ModelPicker
from ...widgets.notices import Notice


class PackDialog(QDialog):
    added = Signal(str)
    """Carries the first new name."""

    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(parent)
        self._context = context
        self.setWindowTitle("Add ready-made archetypes")
        self.resize(720, 620)
        self._pack, self._about = Choice("Ready-made set", width=180), Label(tone="muted", wrap=True)
        self._pack.activated.connect(self._list)
        self._members = column(gap=2)
        self._boxes: list[tuple[QCheckBox, Persona]] = []
        self._model, self._notice = ModelPicker(context), Notice()
        self._add = Button("Add", self._submit, kind="primary")
        self._model.edited.connect(self._enable)
        heading = row(Label(self.windowTitle(), "title"), None, self._pack)
        members = card(self._about, scrolling(column(self._members, None)))
        buttons = row(None, Button("Cancel", self.reject), self._add)
        self.setLayout(column(heading, (members, 1), card(self._model), self._notice, buttons, gap=PAD, margin=MARGIN))

    def open(self) -> None:
        store = self._context.store
        self._pack.offer((pack.name, pack) for pack in store.packs.value)
        fresh = (pack for pack in store.packs.value if not all(store.archetype(one.name) for one in pack.archetypes))
        self._pack.choose(next(fresh, None))
        self._model.set_default()
        self._notice.hide()
        self._list()
        super().open()

    def _list(self) -> None:
        pack = self._pack.value
        self._about.setText(pack.description if pack else "")
        clear(self._members)
        self._boxes = []
        for persona in pack.archetypes if pack else []:
            present = self._context.store.archetype(persona.name) is not None
            box = QCheckBox(persona.name)
            box.setFixedWidth(190)
            box.setChecked(not present)
            box.setEnabled(not present)
            box.toggled.connect(self._enable)
            about = Line("Already added" if present else persona.description, "small")
            self._members.addWidget(frame(row(box, (about, 1))))
            self._boxes.append((box, persona))
        self._enable()

    def _chosen(self) -> list[Persona]:
        return [persona for box, persona in self._boxes if box.isChecked()]

    def _enable(self) -> None:
        self._add.relabel(f"Add {plural(len(self._chosen()), 'archetype')}")
        self._add.setEnabled(bool(self._chosen() and self._model.model))

    def _submit(self) -> None:
        model = {"base": self._model.model, "quantization": self._model.quantization}
        new = [{**persona.model_dump(), **model} for persona in self._chosen()]
        self._add.setEnabled(False)
        self._context.bridge.call(lambda c: c.add_archetypes(new), self._done, self._notice.error, always=self._enable)

    def _done(self, archetypes: list[Archetype]) -> None:
        self._context.store.keep_archetypes(archetypes)
        self.accept()
        self.added.emit(archetypes[0].name)
