"""The form for a new run, which shows what the run would do before it starts."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Run, TrainingPlan
from greenroom.core.schema.units import plural

from ...context import Context
from ...observe import watch
from ...theme import MARGIN, PAD
from ...widgets.archetype_choice import ArchetypeChoice
from ...widgets.basics import Button, Label, shortcut
from ...widgets.data_picker import DataPicker
from ...widgets.figures import Figures
from ...widgets.form import captioned
from ...widgets.layout import card, centered, column, row, scrolling
from ...widgets.notices import Notice
from ...wording import fit_verdict
from .recipe import RecipeFields

T = TypeVar("T")
SAMPLE_ARCHETYPE = "support-triage"
SETTLE_MS = 300
CAUSES_SHOWN = 4


def _skips(plan: TrainingPlan) -> list[str]:
    counts = Counter(skipped.reason for skipped in plan.data.skipped)
    first = {skipped.reason: skipped.row for skipped in reversed(plan.data.skipped)}
    common = counts.most_common(CAUSES_SHOWN)
    lines = [f"{plural(count, 'row')} skipped, from row {first[reason]}: {reason}" for reason, count in common]
    rest = counts.total() - sum(count for _, count in common)
    return [*lines, f"{plural(rest, 'more row')} skipped for other reasons."] if rest else lines


class RunForm(QWidget):
    started = Signal(object)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.plan: TrainingPlan | None = None
        self.who, self._recipe = ArchetypeChoice(context.store), RecipeFields()
        sample = Button("Use the sample", self._use_sample, tip="Model-written support messages with their queues")
        self.data = DataPicker(context, sample)
        self.figures = Figures("Training rows", "Validation rows", "Skipped rows", "Steps")
        self.verdict, self._warnings = Notice(dismissable=False), Notice(dismissable=False)
        self._notes = Label(kind="small", wrap=True)
        self._start = Button("Start training", self._submit, icon="play-fill", kind="primary", tip="Ctrl+Enter")
        self._settle = QTimer(self, singleShot=True, interval=SETTLE_MS)
        self._settle.timeout.connect(self._ask_plan)
        for signal in (self.who.currentIndexChanged, self.data.changed, self._recipe.edited):
            signal.connect(self._edited)

        inputs = card(captioned("Archetype", self.who), self.data, self._recipe, gap=PAD)
        outlook = card(Label("Before you start", "heading"), self.figures, self.verdict, self._warnings, self._notes)
        body = scrolling(column(inputs, outlook, None, gap=12))
        page = column(Label("New run", "title"), (body, 1), row(None, self._start), gap=12, margin=MARGIN)
        self.setLayout(centered(page))
        shortcut(self, "Ctrl+Return", self._start.click)
        # Loads and runs, which the activity feed reports, change what fits.
        watch(self, self._settle.start, context.store.archetypes, context.store.settings, context.store.activity)
        self._edited()

    def repeat(self, run: Run) -> None:
        self.who.choose(run.archetype)
        self.data.choose_id(run.dataset, run.map)
        self._recipe.set(run.recipe)

    def _use_sample(self) -> None:
        self.who.choose(SAMPLE_ARCHETYPE)
        self.data.add("the sample", Client.add_sample_dataset)

    def _request(self, method: Callable[..., T]) -> Callable[[Client], T]:
        """`plan_training` or `train`, with what is in the form now."""
        name, dataset, columns, recipe = self.who.value, self.data.dataset, self.data.columns, self._recipe.values
        return lambda client: method(client, name, dataset, map=columns, **recipe)

    def _missing(self) -> str | None:
        if not self.who.value:
            return "Add an archetype to train."
        if not self.data.dataset:
            return "Choose a file of prompts and responses, or use the sample."
        return f"Correct {', '.join(self._recipe.invalid)} first." if self._recipe.invalid else None

    def _edited(self) -> None:
        self._context.bridge.forget(self)
        self._without_plan(self._missing() or "Checking the data and the memory…", "muted")
        self._settle.start()

    def _without_plan(self, message: str, tone: str = "danger") -> None:
        self.plan = None
        self._start.setEnabled(False)
        self.figures.set(None, None, None, None)
        self.verdict.say(message, tone)
        self._warnings.hide()
        self._notes.hide()

    def _ask_plan(self) -> None:
        if missing := self._missing():
            self._without_plan(missing, "muted")
        else:
            self._context.bridge.call(self._request(Client.plan_training), self._planned, self._without_plan, key=self)

    def _planned(self, plan: TrainingPlan) -> None:
        self.plan = plan
        counts = (plan.train_rows, plan.validation_rows, len(plan.data.skipped), plan.total_steps)
        self.figures.set(*(f"{count:,}" for count in counts))
        self.verdict.say(*fit_verdict(plan.fit))
        self._warnings.say("\n".join(dict.fromkeys([*_skips(plan), *plan.data.warnings, *plan.warnings])), "warning")
        self._notes.say("\n".join(plan.notes))
        # What a run under way holds will be free by the time a queued one starts.
        queued = bool(self._context.store.active_runs())
        self._start.relabel("Add to the queue" if queued else "Start training", "play-fill")
        self._start.setEnabled(plan.fit.fits or queued)

    def _submit(self) -> None:
        self._start.setEnabled(False)
        self._context.bridge.call(
            self._request(Client.train),
            self.started.emit,
            self.verdict.error,
            always=lambda: self._start.setEnabled(self.plan is not None),
        )
