"""One run: where it stands, its controls, and what to do next."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Run
from greenroom.core.schema.names import Target
from greenroom.core.schema.training import RESUMABLE_STATUSES
from greenroom.core.schema.units import format_duration, plural

from ...context import Context
from ...observe import Value, watch
from ...theme import MARGIN
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.figures import Figures
from ...widgets.findings import Findings
from ...widgets.layout import Bounded, card, column, row
from ...widgets.notices import Bar, Notice, ask
from ...wording import QUANTIZATIONS, joined, model_name, number
from .curves import Curves

REMARKS_HEIGHT = 100
TONES = {"completed": "accent", "training": "accent", "failed": "danger", "paused": "warning", "interrupted": "warning"}


class RunMonitor(QWidget):
    """Shows the run whose number `shown` holds."""

    def __init__(self, context: Context, shown: Value[int | None]) -> None:
        super().__init__()
        self._context, self._shown = context, shown
        # A run halts only after its present step, which may be a while after it was asked to.
        self._halting = Value[dict[int, str]]({})
        self._dot, self._title, self.status = Glyph(side=20), Line(kind="title"), Label(kind="badge")
        self._about = Line(kind="small")
        self._pause = Button("Pause", partial(self._control, Client.pause_run, "pausing…"), icon="pause-fill")
        self._resume = Button("Resume", partial(self._control, Client.resume_run), icon="play-fill", kind="primary")
        self._cancel = Button("Cancel run", self._ask_cancel, icon="stop-fill")
        self._again = Button("Run again", lambda: context.go("Training", self._run()), icon="arrow-clockwise")
        self._versions = Button("Versions", self._show_versions, icon="target", tip="Benchmark and deploy")
        self._figures = Figures("Step", "Loss", "Validation loss", "Tokens/s", "Time")
        self._bar, self.outcome, self._refusal = Bar("Progress of the run"), Notice(dismissable=False), Notice()
        self._findings = Findings()
        self._remarks = Bounded(column(self._findings), REMARKS_HEIGHT)
        self.curves = Curves(context.store)
        buttons = (self._pause, self._resume, self._cancel, self._versions, self._again)
        heading = column(row(self._dot, self._title, self.status, None, *buttons), self._about, gap=2)
        notices = (self._refusal, self.outcome, self._remarks)
        progress = card(self._figures, self._bar)
        self.setLayout(column(heading, *notices, progress, (self.curves, 1), gap=12, margin=MARGIN))
        shown.changed.connect(self._refusal.hide)
        store = context.store
        store.runs.changed.connect(self._forget_halted)
        watch(self, self._draw, shown, self._halting, store.runs, store.detail, store.archetypes, pause_ms=50)

    def _forget_halted(self) -> None:
        active = {run.run for run in self._context.store.active_runs()}
        self._halting.value = {run: word for run, word in self._halting.value.items() if run in active}

    def _run(self) -> Run | None:
        return self._context.store.run(self._shown.value)

    def _draw(self) -> None:
        run, store = self._run(), self._context.store
        if run is None:
            return
        self._dot.set("dot", store.color(run.archetype))
        self._title.setText(f"Run {run.run} · {run.archetype}")
        halting = self._halting.value.get(run.run) if run.active else None
        self.status.say(halting or run.status, "warning" if halting else TONES.get(run.status, "muted"))
        rows = plural(run.train_rows, "training row") if run.train_rows else None
        skipped = f"{run.skipped_rows:,} skipped" if run.skipped_rows else None
        model = joined(model_name(run.base), QUANTIZATIONS[run.quantization])
        self._about.setText(joined(run.recipe.method.upper(), model, run.dataset_name, rows, skipped))
        resumable = run.status in RESUMABLE_STATUSES
        self._pause.setVisible(run.active and not halting)
        self._resume.setVisible(resumable)
        self._cancel.setVisible(run.active or resumable)
        self._again.setVisible(not (run.active or resumable))
        self._versions.setVisible(bool(run.version and store.archetype(run.archetype)))
        metrics = store.detail.value.metrics if store.detail.value else []
        self._figures.set(
            f"{run.step:,} / {run.total_steps:,}" if run.total_steps else None,
            number(run.loss, "{:.3f}"),
            number(run.eval_loss, "{:.3f}"),
            number(metrics[-1].tokens_per_second if metrics else None, "{:,.0f}"),
            _timing(run),
        )
        self._bar.set(run.step, None if run.status == "preparing" else run.total_steps or 1)
        self._findings.set(run.findings)
        self._remarks.setVisible(bool(run.findings))
        self._draw_outcome(run)

    def _draw_outcome(self, run: Run) -> None:
        archetype = self._context.store.archetype(run.archetype)
        if run.version and archetype:
            live = archetype.live_version == run.version
            standing = "and it is live" if live else f"while {archetype.live_version} stays live until you deploy it"
            chat = partial(self._context.go, "Chat", f"{run.archetype}@{run.version}")
            self.outcome.say(f"This run made {run.version}, {standing}.", "accent", ("Chat with it", chat))
        elif run.status == "interrupted":
            self.outcome.say(run.error or "The engine stopped during this run. It can be resumed.", "warning")
        else:
            self.outcome.error(run.error or "")

    def _control(self, method: Callable[[Client, int], Run], halting: str = "") -> None:
        if run := self._run():
            self._refusal.hide()
            self._context.bridge.call(
                lambda client: method(client, run.run),
                lambda _: self._halting.set({**self._halting.value, run.run: halting}),
                self._refusal.error,
            )

    def _ask_cancel(self) -> None:
        detail = "It will make no version, and cannot be resumed."
        answers = {"Cancel the run": partial(self._control, Client.cancel_run, "cancelling…")}
        ask(self, f"Cancel run {self._shown.value}?", detail, answers, refuse="Keep it")

    def _show_versions(self) -> None:
        if run := self._run():
            self._context.go("Archetypes", Target(run.archetype, run.version))


def _timing(run: Run) -> str | None:
    if run.active:
        return None if run.eta_seconds is None else f"{format_duration(run.eta_seconds)} left"
    return format_duration(run.finished_at - run.started_at) if run.finished_at and run.started_at else None
