"""One run: where it stands, what to do next, and the tabs that look into it."""

from functools import partial

from PySide6.QtWidgets import QTabWidget, QWidget

from greenroom.core.client import Run
from greenroom.core.client.run_text import (
    describe_episodes,
    describe_roles,
    describe_spending,
    describe_waiting,
    why_paused,
)
from greenroom.core.common.units import format_duration, plural
from greenroom.core.schema.budget import BudgetKeys, CapReachedError
from greenroom.core.schema.evaluation import EXACT, JSON_FIELDS
from greenroom.core.schema.launching import LEAVES_MACHINE
from greenroom.core.schema.recipe import Method

from ...context import Context
from ...observe import Value, watch
from ...theme import GAP, MARGIN, PAD
from ...widgets.basics import Glyph, Label, Line
from ...widgets.layout import Bounded, card, column, frame, row
from ...widgets.notices import Bar, Notice
from ...widgets.stat_row import StatRow
from ...wording import QUANTIZATIONS, joined, model_name, number, reward_averages, run_methods, time_left
from .actions import RunActions
from .checkpoints import CheckpointsTab
from .comparison import Differences, RunComparison
from .curves import Curves
from .details import RunDetails, RunLog
from .findings import told
from .rollouts import RolloutBrowser

REMARKS_HEIGHT = 150
TONES = {"completed": "accent", "training": "accent", "failed": "danger", "paused": "warning", "interrupted": "warning"}
# The two figures that say most about each method: caption, name and pattern.
_HEADLINES: dict[Method, tuple[tuple[str, str, str], ...]] = {
    "sft": (("Loss", "loss", "{:.3f}"), ("Validation loss", "eval_loss", "{:.3f}")),
    "dpo": (("Loss", "loss", "{:.3f}"), ("Validation accuracy", "eval_accuracy", "{:.0%}")),
    "grpo": (("Reward", "reward", "{:.3f}"), ("Validation reward", "eval_reward", "{:.3f}")),
    "distill": (("Divergence", "loss", "{:.3f}"), ("Agreement", "eval_score", "{:.1%}")),
}


class RunMonitor(QWidget):
    """Shows the run whose number `shown` holds."""

    def __init__(self, context: Context, shown: Value[int | None]) -> None:
        super().__init__()
        self._context, self._shown, store = context, shown, context.store
        self._comparison = RunComparison(store, shown)
        self._actions = RunActions(context, shown)
        self._dot, self._title, self.status = Glyph(side=20), Line(kind="title"), Label(kind="badge")
        self._about, self._notes = Line(kind="small"), Line(kind="small")
        self._roles, self._spending = Line(kind="small"), Line(kind="small")
        self.figures = StatRow("Step", "Loss", "Validation loss", "Tokens/s", "Time")
        self._bar = Bar("Progress of the run")
        self.outcome, self.warning = Notice(dismissable=False), Notice()
        self._dismissed: set[tuple[int, str]] = set()
        self.warning.dismiss.clicked.connect(self._dismiss_warnings)
        self._remarks = Bounded(column(self.outcome, self.warning, gap=6), REMARKS_HEIGHT)

        self.curves, self.browser = Curves(context, self._comparison), RolloutBrowser(context, shown)
        self.differences, self.log = Differences(store, self._comparison), RunLog(store, shown)
        pages = {
            "Plots": self.curves,
            "Samples": self.browser,
            "Checkpoints": CheckpointsTab(context, shown),
            "Details": RunDetails(store, shown),
            "Log": card(self.log),
            "Differences": self.differences,
        }
        self.tabs = QTabWidget()
        self.tabs.tabBar().setAccessibleName("Run sections")
        self._places = {
            title: self.tabs.addTab(frame(column(page, margin=(0, GAP, 0, 0))), title) for title, page in pages.items()
        }
        heading = column(row(self._dot, (self._title, 1), self._actions), row(self.status, (self._about, 1)), gap=2)
        lines = column(self._roles, self._spending, self._notes, gap=2)
        progress = frame(column(self.figures, self._bar, lines, gap=6, margin=(PAD, 10) * 2), "card")
        parts = (heading, self._actions.notice, self._remarks, progress, (self.tabs, 1))
        self.setLayout(column(*parts, margin=(MARGIN, MARGIN, MARGIN, 12)))
        sources = (shown, self._comparison, self._actions.halting, store.runs, store.run_metrics, store.archetypes)
        watch(self, self._draw, *sources, pause_ms=50)

    def _draw(self) -> None:
        store = self._context.store
        if not (run := store.run(self._shown.value)):
            return
        self._dot.set("dot", store.color(run.archetype))
        self._title.setText(f"{run.title} · {run.archetype}")
        halting = self._actions.halting.value.get(run.run)
        self.status.say(halting or run.state, "warning" if halting else TONES.get(run.status, "muted"))
        methods = [stage.method for stage in run.stages] or [run.recipe.method]
        rows = plural(run.train_rows, "training row") if run.train_rows else None
        skipped = f"{run.skipped_rows:,} skipped" if run.skipped_rows else None
        model = joined(model_name(run.base), QUANTIZATIONS[run.quantization])
        origin = run.recipe.start_from and f"from {run.recipe.start_from}"
        taught = f"taught by {', '.join(run.teachers)}" if run.teachers else None
        self._about.setText(joined(run_methods(run), model, origin, taught, run.dataset_name, rows, skipped))
        self._actions.refresh(run)
        self._draw_progress(run, methods)
        self._draw_outcome(run)
        self._draw_warning(run)
        self._remarks.setVisible(bool(self.outcome.text or self.warning.text))
        self.tabs.setTabText(
            self._places["Samples"], "Rollouts" if {"grpo", "distill"}.intersection(methods) else "Samples"
        )
        if self.tabs.isTabVisible(self._places["Differences"]) != bool(self._comparison.others):
            self.tabs.setTabVisible(self._places["Differences"], bool(self._comparison.others))

    def _draw_progress(self, run: Run, methods: list[Method]) -> None:
        metrics, stage = self._context.store.metrics(run.run), min(run.stage, len(methods))
        # An earlier stage's loss is another method's.
        since = run.stages[stage - 1].first_step if run.stages else 0
        readings = (*_HEADLINES[methods[stage - 1]], ("Tokens/s", "tokens_per_second", "{:,.0f}"))
        if run.metric in (EXACT, JSON_FIELDS):
            # From any stage, as a refit has no score of its own.
            readings = (readings[0], ("Held-out score", "", ""), readings[2])
        step = f"Step (stage {stage} of {len(methods)})" if len(methods) > 1 and not run.version else "Step"
        self.figures.recaption(step, *(caption for caption, _, _ in readings), "Time")
        self.figures.set(
            f"{run.step:,} / {run.total_steps:,}" if run.total_steps else None,
            *(
                number(metrics.latest(name, since) if metrics else None, pattern) if name else run.shown(run.score)
                for _, name, pattern in readings
            ),
            _timing(run),
        )
        self._bar.set(run.step, None if run.status in ("preparing", "scoring") else run.total_steps or 1)
        self._bar.setVisible(run.status != "completed")
        self._roles.say(joined(describe_roles(run), describe_episodes(run)))
        spending = describe_spending(run)
        # A line that came and went with every batch would shake the plots.
        pulling = run.exploration and run.exploration.atropos and run.exploration.trainer == "running"
        learning = "Learning from a batch" if run.active and pulling else None
        self._spending.say(describe_waiting(run) or learning or (spending and f"Spent {spending}"))
        averages = run.reward_averages and f"{'Final' if run.version else 'Latest'} averages: {reward_averages(run)}."
        self._notes.say("  ".join(note for note in (averages, None if run.version else run.fast_path) if note))

    def _draw_outcome(self, run: Run) -> None:
        archetype = self._context.store.archetype(run.archetype)
        if run.version and archetype and any(listed.version == run.version for listed in archetype.versions):
            live = archetype.live_version == run.version
            standing = "and it is live" if live else f"while {archetype.live_version} stays live until you deploy it"
            chat = partial(self._context.go, "Chat", f"{run.archetype}@{run.version}")
            is_held = run.held and not live
            said = f"but it is held. {run.held}" if is_held else f"{standing}."
            tone = "warning" if is_held else "accent"
            made = " ".join(filter(None, [f"This run made {run.version}{run.which_step}, {said}", run.result]))
            self.outcome.say(made, tone, ("Chat with it", chat))
        elif run.version:
            # It has been pruned, or the listing that has it is still on its way.
            self.outcome.say(f"This run made {run.version}.")
        elif run.status == "pruned" and not run.error:
            self.outcome.say(f"Sweep {run.sweep} stopped this run at step {run.step:,}, as others scored better.")
        elif run.status == "interrupted":
            self.outcome.say(run.error or "The engine stopped during this run. It can be resumed.", "warning")
        elif reason := why_paused(run):
            capped = any(getattr(run.recipe, key) for key in BudgetKeys.model_fields)
            offer = ("Change the caps…", self._actions.change_caps.trigger) if capped else None
            self.outcome.say(reason, "warning", offer)
        else:
            self.outcome.error(run.error or "")

    def _draw_warning(self, run: Run) -> None:
        """Show only the newest warning, so that the plots keep their room. Details has them all."""
        # A spent cap is told as the outcome.
        told_elsewhere = (CapReachedError.code, LEAVES_MACHINE)
        grave = [one for one in run.findings if one.severity != "info" and one.code not in told_elsewhere]
        fresh = [finding for finding in grave if (run.run, finding.code) not in self._dismissed]
        rest = (f"{len(grave) - 1} more", partial(self.tabs.setCurrentIndex, self._places["Details"]))
        text, tone = told(fresh[-1]) if fresh else ("", "warning")
        self.warning.say(text.replace("\n", " "), tone, rest if len(grave) > 1 else None)

    def _dismiss_warnings(self) -> None:
        if run := self._context.store.run(self._shown.value):
            self._dismissed |= {(run.run, finding.code) for finding in run.findings}
            self._draw()


def _timing(run: Run) -> str | None:
    if run.active:
        return time_left(run.eta_seconds)
    return format_duration(run.finished_at - run.started_at) if run.finished_at and run.started_at else None
