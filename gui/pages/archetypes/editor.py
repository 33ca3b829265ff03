"""The form that creates an archetype or edits one."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QDoubleSpinBox, QFileDialog, QWidget

from greenroom.core.client import Archetype, Client, NewArchetype, Rubric
from greenroom.core.schema.archetypes import TRAITS
from greenroom.core.schema.backends import LOCAL

from ...commands import ActionBinding, Command
from ...context import Context
from ...theme import GAP, PAD
from ...widgets.basics import Button, Label, Line, check_box, line_edit, text_edit
from ...widgets.form import FieldInput, Fold, captioned, side_by_side
from ...widgets.layout import card, clear, column, frame, grid, row, scrolling
from ...widgets.model_picker import ModelPicker
from ...widgets.notices import Notice
from ...widgets.sampling import OF_AN_ARCHETYPE
from ...wording import joined, one_line
from .backends import BackendOrder
from .starting_point import StartingPoint

# One step below the lowest value, where a spin box shows its special text.
_UNSET = -0.05


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


class _Trait(QDoubleSpinBox):
    def __init__(self, name: str, level: float | None) -> None:
        super().__init__(minimum=_UNSET, maximum=1, singleStep=0.05)
        self.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSpecialValueText("unset")
        self.setAccessibleName(name)
        self.setValue(_UNSET if level is None else level)

    def wheelEvent(self, event: QWheelEvent) -> None:
        # The wheel scrolls the form.
        event.ignore()


class CharacterFields(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._traits: dict[str, _Trait] = {}
        self._grid = grid()
        self._goal = line_edit("Rubric goal", "What a good reply achieves")
        self._goal.textEdited.connect(self.edited)
        self._bands = text_edit("Score bands", "One a line, best first", lines=4)
        self._weighed = text_edit("Rubric metrics", "One a line, most important first")
        self._priorities = text_edit("Priority metrics", "One a line")
        for edit in (self._bands, self._weighed, self._priorities):
            edit.textChanged.connect(self.edited)
        goal, bands, weighed, priorities = (
            captioned(edit.accessibleName(), edit)
            for edit in (self._goal, self._bands, self._weighed, self._priorities)
        )
        self._trading = Button("Add trading traits", partial(self._show_traits, TRAITS), kind="quiet", icon="plus")
        self.setLayout(column(self._grid, row(self._trading, None), goal, bands, row(weighed, priorities), gap=PAD))

    def _show_traits(self, names: Iterable[str], levels: Mapping[str, float] | None = None) -> None:
        for name in names:
            if name not in self._traits:
                place = divmod(len(self._traits), len(TRAITS))
                spin = self._traits[name] = _Trait(name, levels.get(name) if levels else None)
                spin.valueChanged.connect(self.edited)
                self._grid.addWidget(frame(captioned(f"{name.capitalize()} (0–1)", spin)), *place)
        self._trading.setVisible(not self._traits.keys() >= set(TRAITS))

    def set(self, archetype: Archetype | None) -> None:
        traits, rubric = (archetype.traits, archetype.rubric) if archetype else ({}, Rubric())
        clear(self._grid)
        self._traits = {}
        # Greed and fear mean something only to a trader.
        self._show_traits([*(TRAITS if traits.keys() & TRAITS else ()), *traits], traits)
        self._goal.setText(rubric.goal)
        self._bands.setPlainText("\n".join(rubric.bands))
        self._weighed.setPlainText("\n".join(rubric.metrics))
        self._priorities.setPlainText("\n".join(archetype.priority_metrics if archetype else []))

    @property
    def values(self) -> dict[str, Any]:
        bands, metrics = _lines(self._bands.toPlainText()), _lines(self._weighed.toPlainText())
        return {
            "traits": {name: spin.value() for name, spin in self._traits.items() if spin.value() >= 0},
            "rubric": Rubric(goal=self._goal.text(), bands=bands, metrics=metrics),
            "priority_metrics": _lines(self._priorities.toPlainText()),
        }


class Editor(QWidget):
    saved = Signal(str)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.archetype: Archetype | None = None
        self._pristine: dict[str, Any] = {}
        self._saving = False
        self._name = FieldInput(NewArchetype, "name", "Name", unset="such as support-triage")
        self._description = line_edit("Description", "What it is for")
        self._prompt = text_edit("System prompt", lines=5)
        self._recording = check_box("Record what it answers through the API, as trajectories")
        self._constrained = check_box("Keep its replies to the labels or the JSON shape that it was trained on")
        self._closed = Line(kind="small")
        self._model, self._character = ModelPicker(context), CharacterFields()
        self.backends = BackendOrder(context)
        self._order = Fold("Backends", column(self.backends))
        self._elsewhere = Label(kind="small", tone="warning", wrap=True)
        self._length = FieldInput(NewArchetype, "context_length", "Context length", unset="The model’s own")
        self._length.edited.connect(lambda: self._model.context_length.set(self._length.value))
        self._sampling = [FieldInput(NewArchetype, *named, unset="Default") for named in OF_AN_ARCHETYPE.items()]
        self._adapter = line_edit("Adapter folder", "Optional: a PEFT LoRA that becomes the first version")
        browse = Button("Browse…", self._browse, icon="folder-open")
        self._name_row = frame(captioned("Name", self._name))
        self._adapter_row = frame(captioned("Adapter folder", row((self._adapter, 1), browse)))
        self._save, self._revert = Button("Save", self._submit, kind="primary"), Button("Revert", self._reset)
        self.start, self._only_create = StartingPoint(context), Button("Create", partial(self._submit, leads=False))
        self._start_card = card(self.start)
        self.start.changed.connect(self._enable)
        self._state, self.notice = Label(kind="small"), Notice()
        for field in (self._name, self._model, self._character, self._length, self.backends):
            field.edited.connect(self._enable)
        for option in self._sampling:
            option.edited.connect(self._enable)
        self._description.textEdited.connect(self._enable)
        self._recording.clicked.connect(self._enable)
        self._constrained.clicked.connect(self._enable)
        self._prompt.textChanged.connect(self._enable)

        about = (captioned("Description", self._description), captioned("System prompt", self._prompt))
        more = column(self._character, captioned("Context length (tokens)", self._length), gap=PAD)
        cards = (
            self._start_card,
            card(self._name_row, *about, column(self._constrained, self._closed, gap=2), self._recording, gap=PAD),
            card(self._elsewhere, self._model, self._adapter_row, gap=PAD),
            card(Fold("Thinking and sampling", column(side_by_side(*self._sampling)))),
            card(self._order),
            card(Fold("Personality, judge’s rubric and context length", more)),
        )
        form = scrolling(column(*cards, None, gap=12))
        foot = row(self._state, None, self._revert, self._only_create, self._save)
        self.setLayout(column((form, 1), self.notice, foot, gap=GAP + 4))
        ActionBinding(self, Command.SAVE, self._save.click, "Save the archetype")
        self.edit(None)

    def edit(self, archetype: Archetype | None) -> None:
        """Fill in the form; with None, for a new archetype."""
        self.archetype = archetype
        for part in (self._start_card, self._name_row, self._adapter_row):
            part.setVisible(archetype is None)
        self._revert.setVisible(archetype is not None)
        self.start.reset()
        self._name.set(None)
        self._adapter.clear()
        self._description.setText(archetype.description if archetype else "")
        self._description.setCursorPosition(0)
        self._prompt.setPlaceholderText("None" if archetype else "Left empty: a line that names the archetype")
        self._prompt.setPlainText(archetype.system_prompt if archetype else "")
        self._recording.setChecked(bool(archetype and archetype.recording))
        self._constrained.setChecked(archetype is None or archetype.constrained)
        versions = sorted(archetype.versions, key=lambda one: one.live) if archetype else []
        closed = [(one.version, one.sampling.closed) for one in versions if one.sampling.closed][-1:]
        self._constrained.setVisible(bool(closed))
        self._closed.say(
            "".join(one_line(joined(f"{name}: {its.summary}", ", ".join(its.labels))) for name, its in closed)
        )
        self._length.set(archetype.context_length if archetype else None)
        self._model.context_length.set(self._length.value)
        self._character.set(archetype)
        for field in self._sampling:
            field.set(getattr(archetype, field.name, None))
        self.backends.set(archetype.backends if archetype else [LOCAL])
        if self.backends.value != [LOCAL]:
            self._order.unfold()
        if archetype:
            self._model.set(archetype.base, archetype.quantization)
        else:
            self._model.set_default()
            self._name.editor.setFocus()
        self._pristine = self._values()
        self.notice.hide()
        self._enable()

    def start_from(self, base: str) -> None:
        """Choose a new archetype's base. That alone is no change to ask about."""
        self._model.set(base, self._model.quantization)
        self._pristine["base"] = base
        self._enable()

    @property
    def dirty(self) -> bool:
        return bool(self._changes() or self._name.value)

    def _values(self) -> dict[str, Any]:
        return {
            "description": self._description.text().strip(),
            "system_prompt": self._prompt.toPlainText(),
            "base": self._model.model,
            "quantization": self._model.quantization,
            "context_length": self._length.value,
            "backends": self.backends.value,
            "recording": self._recording.isChecked(),
            "constrained": self._constrained.isChecked(),
            **{field.name: field.value for field in self._sampling},
            **self._character.values,
        }

    def _changes(self) -> dict[str, Any]:
        """Return the changed fields. Only these are sent, so that an edit made elsewhere to another is kept."""
        return {name: value for name, value in self._values().items() if value != self._pristine.get(name)}

    def _enable(self) -> None:
        wanted = self._changes() if self.archetype else self._name.value
        is_valid = all(field.valid for field in (self._length, *self._sampling))
        ready = bool(wanted and is_valid and self._model.model) and not self._saving
        leads = self.archetype is None and self.start.route is not None
        obstacle = self.start.obstacle(self._description.text().strip()) if leads else None
        self._save.relabel("Save" if self.archetype else self.start.verb)
        self._save.setEnabled(ready and not obstacle)
        self._only_create.setVisible(leads)
        self._only_create.setEnabled(ready)
        self._revert.setEnabled(self.dirty)
        self._order.summary.setText(", then ".join(self.backends.value))
        remote = "Only other servers answer, so this base is downloaded only to train or benchmark."
        self._elsewhere.say(None if LOCAL in self.backends.value else remote)
        lack = obstacle or (None if wanted else "Give it a name.") if leads else None
        self._state.setText("Unsaved changes" if self.archetype and self.dirty else lack or "")

    def _reset(self) -> None:
        self.edit(self._context.store.archetype(self.archetype.name) if self.archetype else None)

    def _browse(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Choose a PEFT adapter's folder"):
            self._adapter.setText(folder)

    def _submit(self, leads: bool = True) -> None:
        existing = self.archetype
        name, adapter = existing.name if existing else self._name.value, self._adapter.text().strip() or None
        fields = self._values() | {"system_prompt": self._prompt.toPlainText() or None}
        create = partial(Client.add_archetype, adapter=adapter, **fields)
        save = partial(Client.edit_archetype, **self._changes()) if existing else create
        self._set_saving(True)
        kept = self._lead_on if leads and not existing and self.start.route else self._kept
        self._context.bridge.call(
            lambda client: save(client, name), kept, self.notice.error, always=lambda: self._set_saving(False)
        )

    def _set_saving(self, saving: bool) -> None:
        self._saving = saving
        self._enable()

    def _lead_on(self, archetype: Archetype) -> None:
        page, subject = self.start.next_page(archetype, self._prompt.toPlainText().strip())
        self._kept(archetype)
        self._context.go(page, subject)

    def _kept(self, archetype: Archetype) -> None:
        self._context.store.keep_archetypes([archetype])
        self.edit(archetype)
        self._state.setText("Saved")
        self.saved.emit(archetype.name)
