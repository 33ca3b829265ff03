"""The Training page."""

from greenroom.core.client import Run, Sweep

from ...bridge.data_inspection import TrainingFormSeed
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Value, watch
from ...widgets.basics import Button
from ...widgets.layout import frame, row, stack
from ...widgets.sidebar_list import SidebarEntry, SidebarList
from ...wording import joined, moment, time_left
from ..page import NeedsArchetypes, Page
from .form import RunForm
from .monitor import TONES, RunMonitor
from .run_table import RunTable

_PURPOSE = "Teach an archetype from a file of examples. Each run makes a version that you can chat with and benchmark."


class TrainingPage(Page):
    """Opens a run's number; or the form, for an archetype's name, a `TrainingFormSeed` or a `Run` to repeat."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.shown = Value[int | None](None)
        self.sidebar_list = SidebarList("Runs", self._entry, lambda run: run.run, "Past runs are listed here.")
        self.sidebar_list.picked.connect(self._pick)
        self.form, self.monitor = RunForm(context), RunMonitor(context, self.shown)
        self.form.started.connect(self._started)
        self.runs = RunTable(context)
        self.runs.opened.connect(self._switch_to)
        self._stack = stack(self.form, self.monitor, self.runs)
        every = Button("All runs", self.show_all, icon="table", tip="Compare settings and scores")
        new = Button("New run", lambda: self._switch_to(None), icon="plus", tip="Set up a run (Ctrl+N)")
        content = frame(row(self.sidebar_list.pane("Training", new, every), (self._stack, 1), gap=0))
        self.setLayout(row(NeedsArchetypes(context, content, "graduation-cap", "No archetype to train", _PURPOSE)))
        ActionBinding(content, Command.NEW, new.click, "New run")
        # Each step is a change to the runs, of which there may be hundreds.
        watch(self, self._draw, context.store.runs, rest=50, at_once=(self.shown, context.store.archetypes))
        if active := context.store.active_runs():
            self._switch_to(active[-1].run)

    def open(self, subject: object) -> None:
        self._switch_to(subject if isinstance(subject, int) else None)
        match subject:
            case str():
                self.form.begin_for(subject)
            case TrainingFormSeed():
                self.form.take(subject)
            case Run():
                self.form.repeat(subject)

    def _started(self, started: Run | Sweep) -> None:
        self.context.store.make_current(started.archetype)
        if isinstance(started, Sweep):
            self.show_all()
        else:
            self._switch_to(started.run)

    def show_all(self) -> None:
        self.shown.set(None)
        self._stack.setCurrentWidget(self.runs)

    def _entry(self, run: Run) -> SidebarEntry:
        detail = joined(
            run.recipe.method.upper(), run.version or run.state, run.shown(run.score), moment(run.created_at)
        )
        if run.status == "training":
            detail = joined(f"step {run.step:,}/{run.total_steps:,}", time_left(run.eta_seconds))
        tone = "muted" if run.status == "completed" else TONES.get(run.status, "muted")
        return SidebarEntry(f"{run.title} · {run.archetype}", detail, self.context.store.color(run.archetype), tone)

    def _switch_to(self, run: int | None) -> None:
        if run != self.shown.value:
            self.shown.set(run)
        self._stack.setCurrentWidget(self.form if run is None else self.monitor)

    def _pick(self) -> None:
        if run := self.sidebar_list.selected:
            self.context.store.make_current(run.archetype if self.context.store.archetype(run.archetype) else None)
            self._switch_to(run.run)

    def _draw(self) -> None:
        self.sidebar_list.set_rows(self.context.store.runs.value)
        self.sidebar_list.select(self.shown.value)
