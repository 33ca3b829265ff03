"""Asks what the user has for a new archetype, and leads from there to its first version."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Archetype

from ...bridge.data_inspection import MappedData, TrainingFormSeed
from ...bridge.generation import GenerationFormSeed
from ...context import Context
from ...widgets.basics import Label, check_box
from ...widgets.data_picker import DataPicker
from ...widgets.form import OptionRow
from ...widgets.layout import column

_OPTIONS = {"file": "A file", "documents": "Documents", "description": "A description", "nothing": "Nothing yet"}
_THEN = "You check a sample, and then train on them."
_ROUTES = {
    None: ("Create", "Pick one to be led to a trained and scored version, or just fill in the form."),
    "file": ("Create and train", "Examples with their answers go straight to Training, which scores the version."),
    "prompts": ("Create and generate", f"A teacher model writes the missing answers. {_THEN}"),
    "documents": ("Create and generate", f"A teacher model writes questions and answers from your documents. {_THEN}"),
    "description": ("Create and generate", f"A teacher model writes examples from the Description below. {_THEN}"),
    "nothing": ("Create and chat", "Try the base model with your system prompt. You can train it at any time."),
}
"""The button's verb, and what happens next."""


class StartingPoint(QWidget):
    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._has, self._about = OptionRow(_OPTIONS), Label(kind="small", wrap=True)
        self.data = DataPicker(context, title="Your file", prompts_suffice=True)
        self._teach = check_box("These are messages without answers: have a teacher answer them")
        self.setLayout(column(Label("What do you have?", "heading"), self._has, self.data, self._teach, self._about))
        for signal in (self._has.changed, self.data.changed, self._teach.toggled):
            signal.connect(self._draw)
        self.reset()

    def reset(self) -> None:
        self._has.choose(None)
        self._teach.setChecked(True)
        self.data.choose(None)

    @property
    def _lacks_answers(self) -> bool:
        inspection, dataset = self.data.inspection, self.data.dataset
        if dataset is None or dataset.is_passages or not inspection.confirmed:
            return False
        # Inspection fails for a file whose column of answers is empty.
        return inspection.report.kind in ("prompts", "text") if inspection.report else bool(inspection.problem)

    @property
    def route(self) -> str | None:
        """Return the user's answer, with a file told apart by what it holds."""
        answer: str | None = self._has.value
        if answer != "file":
            return answer
        if self.data.dataset and self.data.dataset.is_passages:
            return "documents"
        return "prompts" if self._lacks_answers and self._teach.isChecked() else "file"

    @property
    def verb(self) -> str:
        return _ROUTES[self.route][0]

    def obstacle(self, description: str) -> str | None:
        """Return what the chosen route still lacks."""
        if self._has.value == "file":
            obstacle = self.data.obstacle_to_prompts("examples")
            return obstacle or (self.data.obstacle if self.route == "file" else None)
        return "Fill in the Description." if self.route == "description" and not description else None

    def _draw(self) -> None:
        has_file = self._has.value == "file"
        self.data.setVisible(has_file)
        self._teach.setVisible(has_file and self._lacks_answers)
        self._about.setText(_ROUTES[self.route][1])
        self.changed.emit()

    def next_page(self, archetype: Archetype, system_prompt: str) -> tuple[str, object]:
        """Return the page to go to and its subject. `system_prompt` is empty unless the user wrote one."""
        name, about, dataset = archetype.name, archetype.description, self.data.dataset
        data = MappedData(dataset, self.data.inspection.columns) if dataset and self._has.value == "file" else None
        match self.route:
            case "file" if data:
                return "Training", TrainingFormSeed(data, name, None)
            case "prompts":
                job = about and f"Your job: {about}"
                return "Data", GenerationFormSeed("prompts", data, name, about, system_prompt or job)
            case "documents":
                audience = about and f"The questions are for an assistant with this job: {about}"
                return "Data", GenerationFormSeed("documents", data, name, about, audience)
            case "description":
                return "Data", GenerationFormSeed("description", None, name, about, system_prompt)
        return "Chat", name
