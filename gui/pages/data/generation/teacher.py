"""Picks a generation job's teacher or adds one, and says whether text would leave the machine."""

import itertools
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Archetype, Client
from greenroom.core.schema.backends import LOCAL, BackendEntry
from greenroom.core.schema.generation import leaving_notice
from greenroom.core.schema.names import BASE

from ....bridge.store import WindowState
from ....context import Context
from ....observe import watch
from ....theme import TIGHT
from ....widgets.archetype_choice import ArchetypeChoice
from ....widgets.basics import Button, Label
from ....widgets.dialog import JobDialog
from ....widgets.form import captioned
from ....widgets.layout import column, row
from ....widgets.model_picker import ModelPicker
from ....widgets.notices import Notice
from ....widgets.target_choice import TargetChoice
from ....wording import model_name

_PURPOSE = "It becomes an archetype of its own. A larger model writes better rows, but more slowly."


def _parameters(store: WindowState) -> dict[str, int]:
    return {model.model: model.parameters for model in store.catalogue.value.models} if store.catalogue.value else {}


def _likely_teacher(store: WindowState, student: Archetype | None) -> str | None:
    """Return the archetype with the largest base, if that is larger than the student's; else one on another server."""
    sizes = _parameters(store)
    others = [one for one in store.archetypes.value if not student or one.name != student.name]
    least = sizes.get(student.base, 0) if student else -1
    larger = [one for one in others if one.runs_here and sizes.get(one.base, 0) > least]
    larger.sort(key=lambda one: -sizes.get(one.base, 0))
    return next((one.name for one in (*larger, *(one for one in others if not one.runs_here))), None)


class AddTeacherDialog(JobDialog):
    added = Signal(str)

    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Add a teacher", "Add the teacher")
        self.setMinimumWidth(680)
        self._model = ModelPicker(context, advises=False)
        self._model.edited.connect(self._enable)
        self.fill(Label(_PURPOSE, tone="muted", wrap=True), self._model, None)

    def offer(self, student: Archetype | None) -> None:
        """Open with a model that is larger than the student's and than the starters, which write poor rows."""
        if catalogue := self._context.store.catalogue.value:
            sizes, suggested = _parameters(self._context.store), catalogue.suggestion
            least = sizes.get(student.base, 0) if student else 0
            larger = [one.model for one in catalogue.models if one.tier and one.parameters > least]
            model = suggested.model if suggested.model in larger else min(larger, key=sizes.__getitem__, default=None)
            self._model.set(model or suggested.model, suggested.quantization)
        self.notice.hide()
        self._enable()
        self.open()

    def _enable(self) -> None:
        self.submit.setEnabled(bool(self._model.model) and not self._job.busy)

    def proceed(self) -> None:
        names = itertools.chain(["teacher"], (f"teacher-{number}" for number in itertools.count(2)))
        name = next(name for name in names if not self._context.store.archetype(name))
        fields = {"base": self._model.model, "quantization": self._model.quantization, "system_prompt": ""}
        fields["description"] = "Writes rows for other archetypes to learn from"
        self._job.start("Adding it", lambda client, **_: client.add_archetype(name, **fields), self._kept)

    def _kept(self, archetype: Archetype) -> None:
        self._context.store.keep_archetypes([archetype])
        self.accept()
        self.added.emit(archetype.name)


class TeacherPicker(QWidget):
    changed = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._student: Archetype | None = None
        self._asked: object = None
        self.hosts: list[str] | None = None
        """The other machines that the teacher's backends are on. None until that is known."""
        self._choice = TargetChoice(context.store, ArchetypeChoice(context.store))
        self._choice.dismiss.hide()
        self._choice.who.setAccessibleName("Teacher")
        self._choice.who.setPlaceholderText("Choose a teacher")
        self._choice.version.setAccessibleName("Teacher’s version")
        self._choice.changed.connect(self._draw)
        self._adding = AddTeacherDialog(context, self)
        self._adding.added.connect(self._choice.select)
        self._add = Button("", self._offer, icon="plus", tip="Add a teacher from the catalogue")
        self._own = Button("Use its own base", self._use_own_base)
        self._about = Label(kind="small", wrap=True)
        self.leaving = Notice(dismissable=False)
        self._larger = Button("Add a larger model…", self._offer, icon="plus")
        choices = captioned("Teacher", row((self._choice, 1), self._add, gap=TIGHT))
        self.setLayout(column(choices, self._about, row(self._larger, self._own, None), gap=TIGHT))
        watch(self, self._draw, context.store.status)

    @property
    def target(self) -> str:
        return self._choice.target

    def suggest_for(self, student: str | None) -> None:
        """Select the likeliest teacher for a student, or none if there is nothing larger than it."""
        self._student = self._context.store.archetype(student)
        if teacher := _likely_teacher(self._context.store, self._student):
            self._choice.select(teacher)
        else:
            self._choice.who.setCurrentIndex(-1)
            self._choice.select("")

    def _offer(self) -> None:
        self._adding.offer(self._student)

    def _use_own_base(self) -> None:
        if self._student:
            self._choice.select(f"{self._student.name}@{BASE}")

    def _draw(self) -> None:
        store = self._context.store
        teacher, student = store.archetype(self._choice.who.value), self._student
        self._own.setVisible(teacher is None and student is not None)
        self._larger.setVisible(teacher is None)
        for part in (self._choice.version, self._add):
            part.setVisible(teacher is not None)
        if teacher:
            here = f"{model_name(teacher.base)} on {self._context.bridge.machine}"
            backends = (BackendEntry.parse(entry).backend for entry in teacher.backends)
            asked = (here if name == LOCAL else f"the backend {name}" for name in backends)
            self._about.say(f"Answered by {', or else '.join(asked)}.")
        elif student:
            self._about.say(f"No archetype is known to be larger than {student.name} ({model_name(student.base)}).")
        else:
            self._about.say("A teacher is any archetype, here or on another server.")
        # A backend may be given another address while the form is open.
        setup = (
            self.target,
            teacher and teacher.backends,
            [(one.name, one.url, one.enabled) for one in store.backends()],
        )
        if setup != self._asked:
            self._asked, self.hosts = setup, None
            self._context.bridge.forget(self)
            self.leaving.hide()
            if teacher:
                ask = partial(Client.teacher_hosts, teacher=self.target)
                self._context.bridge.call(ask, self._told, self._failed, key=self)
            self.changed.emit()

    def _told(self, hosts: list[str]) -> None:
        self.hosts = hosts
        self.leaving.say(leaving_notice(hosts), "warning")
        self.changed.emit()

    def _failed(self, message: str) -> None:
        # The next status asks again.
        self._asked = None
        self.leaving.error(message)
