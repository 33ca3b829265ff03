"""The Traces tab: the form for a new trace set, or the chosen set."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QCheckBox, QWidget

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.traces import NewTraces, ToolInfo, TraceSet

from ...bridge.job_list import JobListModel
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import watch
from ...theme import PAD, TIGHT
from ...widgets.basics import Button, Choice, Label, Line, check_box, set_tone
from ...widgets.data_picker import DataPicker
from ...widgets.form import FieldInput, Fold, side_by_side
from ...widgets.layout import card, clear, column, frame, row, scrolling, stack
from ...widgets.notices import JobStarter, Notice
from ...widgets.rewards import NAME_WIDTH, RewardList
from ...widgets.sampling import SamplingFields
from ...widgets.target_list import TargetList
from ...wording import joined
from ..page import NeedsArchetypes, Page
from .trace_monitor import TraceMonitor

_TOOLS = "Tools are functions named tool_… in the home's plugins folder."


class _ToolList(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._bridge = context.bridge
        self._boxes: dict[str, QCheckBox] = {}
        self._list = column(gap=TIGHT)
        again = Button("Look for tools", self._look, icon="arrow-clockwise", kind="quiet")
        self.setLayout(column(Label("Tools", "small"), self._list, row((Line(_TOOLS, "small"), 1), again), gap=2))

    @property
    def value(self) -> list[str]:
        return [name for name, box in self._boxes.items() if box.isChecked()]

    def showEvent(self, event: QShowEvent) -> None:
        if self._bridge.connected and not event.spontaneous():
            self._look()

    def _look(self) -> None:
        self._bridge.call(Client.tools, self._fill, key=self)

    def _fill(self, tools: list[ToolInfo]) -> None:
        ticked, self._boxes = self.value, {}
        clear(self._list)
        for tool in tools:
            box = self._boxes[tool.name] = check_box(tool.name)
            box.setMinimumWidth(NAME_WIDTH)
            box.setChecked(tool.name in ticked)
            box.setEnabled(not tool.problem)
            about = Line(tool.problem or f"plugins/{tool.plugin}: {tool.description}".removesuffix(": "), "small")
            set_tone(about, "danger" if tool.problem else "")
            self._list.addWidget(frame(row(box, (about, 1))))


class TraceForm(QWidget):
    made = Signal(object, object)
    """The set, which has yet to be run; and the archetype to train on it afterwards, or None."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, store = context, context.store
        self.data, self.targets = DataPicker(context, title="Tasks", prompts_suffice=True), TargetList(store)
        self.targets.list.setFixedHeight(112)
        self._rewards, self._tools, self._sampling = RewardList(store), _ToolList(context), SamplingFields(store)
        self._samples = FieldInput(NewTraces, "samples", "Samples of each task")
        self._limit = FieldInput(NewTraces, "limit", "Tasks, at most", unset="All")
        usual = [self._samples, FieldInput(NewTraces, "max_turns", "Turns, at most"), self._limit]
        rarer = [
            FieldInput(NewTraces, "markers", "Words that mark a final answer"),
            FieldInput(NewTraces, "rubric_of", "The judge uses the rubric of", unset="The first that is ticked"),
        ]
        self._fields = usual + rarer
        self._any_reply = check_box("Any reply that calls no tool is final")
        self._any_reply.toggled.connect(rarer[0].setDisabled)
        self._learner = Choice("Afterwards")
        self._learner.setMinimumWidth(220)
        self.advice, self.notice = Notice(dismissable=False), Notice()
        self._job = JobStarter(context.bridge, self.notice, self._draw)
        self._judge: str | None = None
        self._summary = Label(kind="small", wrap=True)
        self._start = Button("Start tracing", self._submit, icon="play-fill", kind="primary", tip="Ctrl+Enter")
        more = Fold("More options", column(self._sampling, side_by_side(*rarer), self._any_reply, gap=PAD))
        cards = (
            card(self.data),
            card(self.targets, side_by_side(*usual), self._tools, more, gap=PAD),
            card(self._rewards),
        )
        foot = row((self._summary, 1), self._learner, self._start)
        self.setLayout(column((scrolling(column(*cards, None, gap=PAD)), 1), self.advice, self.notice, self._job, foot))
        edits = (self.data.changed, self.targets.changed, self._rewards.edited, self._learner.activated)
        for signal in (*edits, *(field.edited for field in self._fields)):
            signal.connect(self._draw)
        ActionBinding(self, Command.START, self._start.click, "Start tracing")
        watch(self, self._draw, store.archetypes)

    def _obstacle(self) -> str | None:
        if obstacle := self.data.obstacle_to_prompts("tasks"):
            return obstacle
        if not self.targets.value:
            return "Tick the archetypes that should answer."
        if self._learner.value and not self._rewards.values["rewards"]:
            return "Tick a reward: it decides which reply of a pair is the better."
        bad = next((field for field in (*self._fields, *self._rewards.fields) if not field.valid), None)
        return f"Correct “{bad.title}”." if bad else None

    def _draw(self) -> None:
        learners = ((f"Then train {one.name} by DPO", one.name) for one in self._context.store.archetypes.value)
        self._learner.offer([("Don’t train afterwards", None), *learners])
        obstacle, dataset = self._obstacle(), self.data.dataset
        self._start.setEnabled(obstacle is None and not self._job.busy)
        self._summary.setText(obstacle or "")
        if dataset and not obstacle:
            report = self.data.inspection.report
            tasks = report.rows if report else dataset.records
            tasks, tries = min(tasks, self._limit.value or tasks), self._samples.value * len(self.targets.value)
            unscored = "" if self._rewards.values["rewards"] else " No reward is ticked, so none will be scored."
            self._summary.setText(f"About {plural(tasks, 'task')}, each tried {plural(tries, 'time')}.{unscored}")
        self._advise(self._rewards.values.get("judge_model"))

    def _advise(self, judge: str | None) -> None:
        if judge == self._judge:
            return
        self._judge, bridge = judge, self._context.bridge
        self.advice.hide()
        bridge.forget(self.advice)
        if judge:
            check = partial(Client.judge_warning, judge_model=judge)
            bridge.call(check, partial(self.advice.say, tone="warning"), self.advice.error, key=self.advice)

    def _submit(self) -> None:
        dataset, columns, targets = self.data.dataset, self.data.inspection.columns, self.targets.value
        if dataset is None:
            return
        if not self._sampling.valid:
            self.notice.error("A sampling option is not valid. Correct it, under More options.")
            return
        options = self._sampling.options | self._rewards.values | {field.name: field.value for field in self._fields}
        options |= {"tools": self._tools.value} | ({"markers": []} if self._any_reply.isChecked() else {})
        learner = self._learner.value
        create = partial(Client.new_trace_set, data=dataset, targets=targets, map=columns, **options)
        self._job.start("Reading the tasks", create, lambda made: self.made.emit(made, learner))


_PURPOSE = "Archetypes try each task several times, with tools. The best and worst tries make pairs."


class TracesTab(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sets = JobListModel(context.bridge, context.store, "traces", Client.trace_sets, Client.run_trace_set)
        self._shown: int | None = None
        self._which = Choice("Trace set", width=320)
        self._which.activated.connect(lambda: self.open(self._which.value))
        self.form, self.monitor = TraceForm(context), TraceMonitor(context, self._sets.run)
        self.form.made.connect(self._begin)
        self._stack = stack(self.form, self.monitor)
        body = frame(column(row(self._which, (Line(_PURPOSE, tone="muted"), 1)), (self._stack, 1)))
        self.setLayout(column(NeedsArchetypes(context, body, "path", "No archetype to trace", _PURPOSE)))
        watch(self, self._draw, self._sets, context.store.archetypes)

    def open(self, subject: object) -> None:
        """Show a trace set by id, or the form for anything else."""
        self._shown = subject if isinstance(subject, int) else None
        self._draw()

    def _begin(self, found: TraceSet, learner: str | None) -> None:
        self._sets.keep(found)
        self._sets.run(found.id, partial(self._ended, learner))
        self.open(found.id)

    def _ended(self, learner: str | None, found: TraceSet) -> None:
        if learner and found.status == "completed":
            self.monitor.train(found.id, learner)

    def _draw(self) -> None:
        sets = self._sets.listed
        self._which.offer([("New trace set", None), *((joined(f"Set {s.id}", s.dataset_name), s.id) for s in sets)])
        found = self._sets.find(self._shown)
        self._which.choose(found.id if found else None)
        self._stack.setCurrentWidget(self.monitor if found else self.form)
        if found:
            self.monitor.draw(found, self._sets.job(found.id), self._sets.error(found.id))
