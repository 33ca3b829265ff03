"""The form for a new run, which shows what the run would do before it starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QHideEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Recipe, Run, Sweep, TrainingPlan
from greenroom.core.client.recipe_file import RecipeFile, data_of_stages, stages_in
from greenroom.core.client.recipes import as_asked
from greenroom.core.common.units import format_duration, plural
from greenroom.core.schema.budget import dollars
from greenroom.core.schema.launching import LEAVES_MACHINE
from greenroom.core.schema.recipe import DATA_KEYS

from ...bridge.data_inspection import TrainingFormSeed
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import debounce, watch
from ...theme import MARGIN
from ...widgets.archetype_choice import CurrentArchetype
from ...widgets.basics import Button, Label, Line, line_edit
from ...widgets.data_picker import DataPicker, DatasetPicker
from ...widgets.files import FileDialogs
from ...widgets.layout import card, centered, column, row, scrolling
from ...widgets.notices import Notice
from ...widgets.stat_row import StatRow
from ...wording import fit_verdict, joined, size, stage_summary
from .budget import BudgetProjection
from .findings import Findings, TinkerKey
from .recipe import RecipeFields
from .sweep import SweepFields


class Opened(NamedTuple):
    archetype: str | None
    dataset: str | None
    validation_dataset: str | None
    columns: dict[str, str]
    recipe: Recipe


def open_recipe(client: Client, path: Path) -> Opened:
    def imported(source: str | None) -> str | None:
        return source and (
            client.add_dataset(source, encoding=saved.encoding).id if saved.encoding else client.dataset_id(source)
        )

    saved = RecipeFile.read(path)
    # Both first, so that a typing mistake costs no import.
    Recipe.parse(saved.keys)
    archetype = saved.archetype and client.archetype(saved.archetype).name
    for stage in stages_in(saved.keys):
        stage |= {key: imported(stage[key]) for key in DATA_KEYS if key in stage}
    data = imported(saved.data) or data_of_stages(saved.keys)
    return Opened(archetype, data, imported(saved.validation_data), saved.map, Recipe.parse(saved.keys))


T = TypeVar("T")
SAMPLE_ARCHETYPE = "support-triage"
SETTLE_MS = 300
_NAME_WIDTH = 200


class RunForm(QWidget):
    started = Signal(object)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.plan: TrainingPlan | None = None
        self._of_a_run = False
        """Whether the form holds a run's settings, which new work must not inherit, rather than a draft."""
        self.validation = DatasetPicker(context, "Validation data", "None: hold out a share of the training data")
        self.who = CurrentArchetype(context.store, lambda: self.data.dataset is not None and not self._of_a_run)
        self.who.followed.connect(self._follow)
        sample = Button("Use the sample", self._use_sample, tip="Model-written support messages with their queues")
        self.data = DataPicker(context, sample)
        self.recipe = RecipeFields(context, self.who, self.data, self.validation)
        self.sweep, self._name = SweepFields(), line_edit("Run name", "Name (optional)")
        self._name.setMaxLength(200)
        self.figures = StatRow("Training rows", "Validation rows", "Skipped rows", "Steps", "Memory", "Time")
        self.budget, self._findings = BudgetProjection(), Findings()
        self._look = Button("Open on the Data page", self._show_data, icon="database", kind="quiet")
        self.verdict = Notice(dismissable=False)
        self._notes = Label(kind="small", wrap=True)
        self._gist, self._tinker_key = Line(), TinkerKey(context)
        self._start = Button("Start training", self._submit, icon="play-fill", kind="primary", tip="Ctrl+Enter")
        self._settle = debounce(self, SETTLE_MS, self._ask_plan)
        self.data.changed.connect(self._refresh_data)
        for signal in (
            self.data.changed,
            self.validation.changed,
            self.recipe.edited,
            self.sweep.edited,
            self._tinker_key.stored,
        ):
            signal.connect(self._edited)

        heading = row(Label("Before you start", "heading"), None, self._look)
        outlook = card(heading, self.figures, self.budget, self.verdict, self._tinker_key, self._findings, self._notes)
        body = scrolling(column(card(self.recipe, self.sweep), outlook, None, gap=12))
        check = Button("Show the check", lambda: body.verticalScrollBar().setValue(outlook.y()), kind="quiet")
        body.verticalScrollBar().rangeChanged.connect(lambda _, most: check.setVisible(most > 0))
        footer = row((self._gist, 1000), None, check, self._start)
        opener = Button("Open a recipe…", self._ask_recipe, icon="folder-open", kind="quiet")
        self._open_notice = Notice()
        title = row(Label("New run", "title"), None, (self._name, 1), opener)
        check.hide()
        self.setLayout(centered(column(title, self._open_notice, (body, 1), footer, gap=12, margin=MARGIN)))
        ActionBinding(self, Command.START, self._start.click, "Start training")
        # Loads and runs, which the activity feed reports, change what fits.
        store = context.store
        watch(self, self._settle.start, store.archetypes, store.settings, store.activity, store.datasets)
        self._edited()

    def repeat(self, run: Run) -> None:
        run = as_asked(run)
        self._of_a_run = True
        if not self.who.choose(run.archetype):
            # It has been removed, and no other may be trained in its place by mistake.
            self.who.setCurrentIndex(-1)
        self.data.choose_id(run.dataset or None, run.map)
        self.validation.choose_id(run.validation_dataset)
        self.recipe.set(run.recipe)
        if run.validation_dataset:
            self.recipe.options.unfold()

    def _ask_recipe(self) -> None:
        if path := FileDialogs(self, self._context.preferences).file("Open a recipe", "Recipes (*.toml)"):
            self._open_notice.say(f"Reading {path.name} and its data…", "muted")
            self._context.bridge.call(lambda client: open_recipe(client, path), self._opened, self._open_notice.error)

    def _opened(self, opened: Opened) -> None:
        self._open_notice.hide()
        self._of_a_run = False
        if opened.archetype:
            self.who.choose(opened.archetype)
        if opened.dataset:
            self.data.choose_id(opened.dataset, opened.columns)
        self.validation.choose_id(opened.validation_dataset)
        self.recipe.set(opened.recipe)

    def take(self, seed: TrainingFormSeed) -> None:
        if self._of_a_run or seed.start_from or seed.archetype not in (None, self.who.value):
            self._clear(seed.archetype, seed.start_from)
        self.data.choose(*seed.data)
        if seed.max_length:
            self.recipe.options.set({"max_length": seed.max_length})

    def begin_for(self, archetype: str) -> None:
        if archetype != self.who.value:
            self.data.choose(None)
        if self._of_a_run or archetype != self.who.value:
            self._clear(archetype)

    def _follow(self, archetype: str) -> None:
        """Take up an archetype that was chosen elsewhere. Another's run is no draft for it."""
        if self._of_a_run:
            self.begin_for(archetype)

    def _clear(self, archetype: str | None, start_from: str | None = None) -> None:
        self._of_a_run = False
        self._open_notice.hide()
        self.who.choose(archetype)
        self.validation.choose(None)
        self.recipe.reset(start_from)
        self.sweep.wanted.setChecked(False)

    def hideEvent(self, event: QHideEvent) -> None:
        if (dataset := self.data.dataset) and self.who.value:
            self._context.store.trainees[dataset.original or dataset.id] = self.who.value

    def _refresh_data(self) -> None:
        report = self.data.inspection.report
        self.recipe.refresh(report.kind if self.data.ready and report else None)

    def _show_data(self) -> None:
        # Whoever leaves from here comes back to the same settings.
        inspection, self._of_a_run = self.data.inspection, False
        self._context.go("Data", self.data.ready or inspection.dataset)

    def _use_sample(self) -> None:
        self.who.choose(SAMPLE_ARCHETYPE)
        self.data.add("the sample", lambda client, _: client.add_sample_dataset())

    def _request(self, method: Callable[..., T], **more: Any) -> Callable[[Client], T]:
        """Bind `plan_training`, `train` or `start_sweep` to what is in the form now."""
        name, dataset, columns = self.who.value, self.data.dataset, self.data.inspection.columns
        validation, recipe = self.validation.dataset, self.recipe.values
        return lambda client: method(client, name, dataset, map=columns, validation=validation, **recipe, **more)

    def _missing(self) -> str | None:
        if not self.who.value:
            return "Choose an archetype to train." if self.who.count() else "Add an archetype to train."
        if self.data.importing or self.validation.importing:
            return "Waiting for the import…"
        if not (self.data.dataset or self.recipe.plays):
            other = "pick an environment" if self.recipe.method == "grpo" else "use the sample"
            return f"Choose a file of {'prompts' if self.recipe.method == 'distill' else 'examples'}, or {other}."
        return self.data.obstacle or self.recipe.obstacle or self.sweep.obstacle

    def _edited(self) -> None:
        self._context.bridge.forget(self)
        self._look.setEnabled(self.data.dataset is not None)
        self._without_plan(self._missing() or "Checking the data and the memory…", "muted")
        self._settle.start()

    def _without_plan(self, message: str, tone: str = "danger") -> None:
        self.plan = None
        self._start.setEnabled(False)
        self._label_start()
        self.figures.set(*(None for _ in self.figures.labels))
        self.budget.set(None)
        self._findings.set([])
        # The verdict may be out of sight, far down a long form.
        self._gist.say(message, tone)
        self.verdict.say(message, tone)
        self._notes.hide()

    def _ask_plan(self) -> None:
        if missing := self._missing():
            self._without_plan(missing, "muted")
        else:
            self._context.bridge.call(self._request(Client.plan_training), self._planned, self._without_plan, key=self)

    def _planned(self, plan: TrainingPlan) -> None:
        self.plan = plan
        counts = (plan.train_rows, plan.validation_rows, plan.data.skipped_rows, plan.total_steps)
        time = None if plan.seconds is None else f"~{format_duration(plan.seconds)}"
        self.figures.set(*(f"{count:,}" for count in counts), size(plan.fit.needed_bytes), time)
        self.budget.set(plan.budget)
        self._findings.set(plan.findings)
        self._tinker_key.refresh(plan)
        self.verdict.say(*fit_verdict(plan.fit))
        stages = [stage_summary(*numbered) for numbered in enumerate(plan.stages, start=1) if len(plan.stages) > 1]
        self._notes.say("\n".join(filter(None, [*stages, plan.time_basis, *plan.notes])))
        # What a run under way holds will be free by the time a queued one starts.
        queued = bool(self._context.store.active_runs())
        self._label_start()
        error = next((finding for finding in plan.findings if finding.severity == "error"), None)
        refusal = error.message if error else None if plan.fit.fits or queued else plan.fit.reason
        self._gist.say(*((refusal, "danger") if refusal else _gist(plan, time)))
        self._start.setEnabled(refusal is None)

    def _label_start(self) -> None:
        """Name the archetype, whose own field may be far up the form."""
        name, queued = self.who.value or "", self._context.store.active_runs()
        shown = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, _NAME_WIDTH)
        label = (
            f"Add {shown} to the queue"
            if queued
            else f"Start {'sweeping' if self.sweep.wanted.isChecked() else 'training'} {shown}"
        )
        self._start.relabel(" ".join(label.split()), "play-fill")
        # For a screen reader the name stays, and the archetype is its description.
        self._start.setAccessibleName("Add to the queue" if queued else "Start training")
        self._start.setAccessibleDescription(name)

    def _submit(self) -> None:
        self._start.setEnabled(False)
        self._of_a_run = True
        name = self._name.text().strip()
        train, sweep = (
            self._request(Client.train, run_name=name),
            self._request(Client.start_sweep, run_name=name, tries=self.sweep.tries),
        )
        work: Callable[[Client], Run | Sweep] = sweep if self.sweep.wanted.isChecked() else train
        self._context.bridge.call(
            work,
            self._started,
            self._refused,
            always=lambda: self._start.setEnabled(self.plan is not None),
        )

    def _started(self, started: Run | Sweep) -> None:
        self._name.clear()
        self.started.emit(started)

    def _refused(self, problem: str) -> None:
        self.verdict.error(problem)
        self._gist.say(problem, "danger")


def _gist(plan: TrainingPlan, time: str | None) -> tuple[str, str]:
    """Summarise the check in a line, and return it with its tone."""
    count = sum(finding.severity == "warning" for finding in plan.findings)
    concerns = joined(plural(count, "warning") if count else None, *(f"evicts {name}" for name in plan.fit.evicts))
    cost = f"~{dollars(plan.budget.cost)}" if plan.budget and plan.budget.cost else None
    sent = any(finding.code == LEAVES_MACHINE for finding in plan.findings)
    place = "sent to Tinker" if sent else size(plan.fit.needed_bytes)
    words = joined(plural(plan.total_steps, "step"), place, time, cost, concerns)
    return words, "warning" if concerns else "muted"
