"""The fields of a generation job: what it starts from, its teacher, and what the rows should be like."""

import json
from typing import Any

from pydantic import create_model
from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import InvalidInputError
from greenroom.core.common.records import Input
from greenroom.core.schema.budget import BudgetKeys
from greenroom.core.schema.generation import NewGenerationJob, split_labels

from ....bridge.generation import FormStart, GenerationFormSeed
from ....context import Context
from ....theme import PAD, TIGHT, theme
from ....widgets.basics import Choice, Label, check_box, text_edit
from ....widgets.caps import CapFields
from ....widgets.data_picker import DataPicker, DocumentPicker
from ....widgets.form import FieldInput, Fold, OptionRow, captioned, side_by_side
from ....widgets.layout import Item, column, frame, row
from .teacher import TeacherPicker

_STARTS: dict[FormStart, str] = {"prompts": "Prompts", "documents": "Documents", "description": "A description"}
_ABOUT = {
    "prompts": "The teacher answers or labels prompts that have no answers.",
    "documents": "The teacher writes questions and answers from each passage.",
    "description": "The teacher writes the messages too, on many topics and in many styles.",
}
_USUAL_ROWS = {"prompts": "Every prompt", "documents": "From every passage", "description": "Automatic"}
_FIELDS: dict[str, Any] = {name: (field.annotation, field) for name, field in NewGenerationJob.model_fields.items()}
_EachAlone = create_model("GenerationFields", __base__=Input, **_FIELDS)
"""A request's fields without the checks across them, which one input cannot pass by itself."""


def _schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"The schema is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InvalidInputError("A schema is one object, in { and }.")
    return schema


class GenerationForm(QWidget):
    edited = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._start, self._about = OptionRow(_STARTS), Label(kind="small", wrap=True)
        self.prompts = DataPicker(context, title="File of prompts", unset="Pick or drop a file", prompts_suffice=True)
        self.documents = DocumentPicker(context)
        self._description = text_edit(
            "What it is for", "Sort a shop’s customer messages by who should handle them", lines=2
        )
        self._examples = text_edit("Examples", "Real messages, one a line, as TEXT or LABEL: TEXT", lines=2)
        self._passage = check_box("Put the passage in the prompt")
        self._passage_use = Label(kind="small", wrap=True)
        self.teacher = TeacherPicker(context)
        self._reply = Choice("Replies", [("Any text", "text"), ("A label", "labels"), ("JSON", "json_schema")])
        self._labels = text_edit("Labels", "billing, delivery, returns", lines=2)
        self._schema = text_edit("JSON schema", '{"type": "object", "properties": {…}}')
        self._schema.setFont(theme().code_font())
        self._instructions = text_edit("Instructions", "Optional. They are not part of the rows.", lines=2)
        self._rows = FieldInput(_EachAlone, "rows", "Rows")
        self._name = FieldInput(_EachAlone, "name", "Dataset’s name")
        self._length = FieldInput(_EachAlone, "max_tokens", "Max tokens of a reply")
        self._caps = CapFields()

        described = captioned("What it is for", self._description), captioned("Examples (optional)", self._examples)
        self._sources = {
            "prompts": self.prompts,
            "documents": frame(column(self.documents, column(self._passage, self._passage_use, gap=0))),
            "description": frame(column(*described)),
        }
        self._reply_cell = frame(column(captioned("Replies", self._reply), None, gap=0))
        self._formats = {
            "labels": frame(captioned("Labels, with commas or one a line", self._labels)),
            "json_schema": frame(captioned("JSON schema", self._schema)),
        }
        self._more = Fold("Caps and more", column(self._caps, side_by_side(self._length, self._name)))
        parts: tuple[Item, ...] = (
            column(captioned("Start from", self._start), self._about, gap=TIGHT),
            *self._sources.values(),
            self.teacher,
            row((self._reply_cell, 1), (side_by_side(self._rows), 1), gap=PAD),
            *self._formats.values(),
            captioned("Instructions for the teacher", self._instructions),
            self._more,
        )
        self.setLayout(column(*parts, None, gap=10))
        for picker in (self._start, self.prompts, self.documents, self.teacher):
            picker.changed.connect(self._arrange)
        for edit in (self._description, self._examples, self._labels, self._schema, self._instructions):
            edit.textChanged.connect(self.edited)
        for field in (self._rows, self._name, self._length, self._caps):
            field.edited.connect(self.edited)
        self._reply.activated.connect(self._arrange)
        self._passage.toggled.connect(self._arrange)
        self._start.choose("prompts")
        self._arrange()

    def take(self, seed: GenerationFormSeed) -> None:
        """Start afresh from a seed."""
        self._start.choose(seed.start)
        for start, picker in (("prompts", self.prompts), ("documents", self.documents)):
            picker.choose(*(seed.data if seed.data and start == seed.start else (None, None)))
        for edit in (self._examples, self._labels, self._schema):
            edit.clear()
        for field in (self._rows, self._length):
            field.set(None)
        self._name.set("")
        self._caps.set(BudgetKeys())
        self._description.setPlainText(seed.description)
        self._instructions.setPlainText(seed.instructions)
        self._passage.setChecked(False)
        self._reply.choose("text")
        self.teacher.suggest_for(seed.student)
        self._arrange()

    def showEvent(self, event: QShowEvent) -> None:
        self._start.focus()

    def _arrange(self) -> None:
        start = self._start.value
        self._about.setText(_ABOUT[start])
        for name, source in self._sources.items():
            source.setVisible(name == start)
        self._reply_cell.setVisible(start != "documents")
        for name, cell in self._formats.items():
            cell.setVisible(start != "documents" and name == self._reply.value)
        self._rows.set_placeholder(_USUAL_ROWS[start])
        given = "The student learns to answer from a passage that it is given, as after a search."
        self._passage_use.setText(
            given if self._passage.isChecked() else "Without it, the student learns to answer from memory."
        )
        self.edited.emit()

    def request(self) -> NewGenerationJob:
        """Return the request that the fields make. Raises `InvalidInputError` with what they lack."""
        fields = self._source() | self._format()
        if not self.teacher.target:
            raise InvalidInputError("Choose a teacher, or add one.")
        if not all(field.valid for field in (self._rows, self._name, self._length, self._caps)):
            raise InvalidInputError("Correct the field that is marked in red.")
        fields |= {field.name: field.value for field in (self._rows, self._name, self._length)} | self._caps.values
        fields |= {"teacher": self.teacher.target, "instructions": self._instructions.toPlainText()}
        return NewGenerationJob.parse(fields)

    def _source(self) -> dict[str, Any]:
        if self._start.value == "prompts":
            if (obstacle := self.prompts.obstacle_to_prompts("prompts")) or not self.prompts.dataset:
                raise InvalidInputError(str(obstacle))
            return {"prompts": self.prompts.dataset.id, "map": self.prompts.inspection.columns}
        if self._start.value == "documents":
            if not self.documents.dataset:
                raise InvalidInputError("Reading the documents…" if self.documents.importing else "Choose documents.")
            return {"documents": self.documents.dataset.id, "passage_in_prompt": self._passage.isChecked()}
        if not (description := self._description.toPlainText().strip()):
            raise InvalidInputError("Say what the specialist is for.")
        examples = [line for line in self._examples.toPlainText().splitlines() if line.strip()]
        return {"description": description, "examples": examples}

    def _format(self) -> dict[str, Any]:
        if self._start.value == "documents" or self._reply.value == "text":
            return {}
        if self._reply.value == "labels":
            if not (labels := split_labels(self._labels.toPlainText())):
                raise InvalidInputError("Give the labels.")
            return {"labels": labels}
        if not (text := self._schema.toPlainText().strip()):
            raise InvalidInputError("Give the JSON schema.")
        return {"json_schema": _schema(text)}
