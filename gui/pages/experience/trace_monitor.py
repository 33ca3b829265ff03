"""One trace set: how far it is, how each target did, and what can be made of it."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QMenu, QWidget

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.traces import Standing, Trace, TraceSet, TraceTraining

from ...bridge.calls import BackgroundCall
from ...context import Context
from ...widgets.basics import Button, Label, Line, page_buttons
from ...widgets.job_monitor import LINES_SHOWN, ExportingJobMonitor, JobExport, JobKind
from ...widgets.layout import column, row
from ...widgets.table import Column, RecordTable
from ...wording import figure, first_lines, joined, one_line
from .scored_pane import ScoredPane

PAGE_TRACES = 200
_COLUMNS: list[Column[Trace]] = [
    Column("Row", lambda one: f"{one.row:,}", figure=lambda one: one.row),
    Column("Target", lambda one: one.target),
    Column("Turns", lambda one: str(one.turns), figure=lambda one: one.turns),
    Column("Reward", lambda one: figure(one.reward, 3), figure=lambda one: one.reward),
    Column(
        "Answer",
        lambda one: one_line(one.error or one.answer),
        tone=lambda one: "danger" if one.error else None if one.completed else "muted",
        wide=True,
    ),
]


class TraceList(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._set: TraceSet | None = None
        self._opened: Trace | None = None
        self._offset = 0
        self.table = RecordTable("Traces", _COLUMNS, lambda one: one.index, "None has been played yet.")
        self.table.picked.connect(self._open)
        self._range, self._pane = Label(kind="small"), ScoredPane()
        self._back, self._on = page_buttons(lambda by: self._turn(by * PAGE_TRACES))
        listing = column((self.table, 1), row(None, self._range, self._back, self._on))
        self.setLayout(row((listing, 3), (self._pane, 2)))

    def draw(self, found: TraceSet) -> None:
        before, self._set = self._set, found
        if before is None or before.id != found.id:
            self._offset = 0
            self._arrived([])
        if before != found:
            self._turn(0)

    def _turn(self, by: int) -> None:
        if (found := self._set) is None:
            return
        self._offset = offset = self._offset + by
        total = found.played + found.failed
        paged = total > PAGE_TRACES
        self._range.say(f"{offset + 1:,}–{min(offset + PAGE_TRACES, total):,} of {total:,}" if paged else None)
        for button, possible in ((self._back, offset > 0), (self._on, offset + PAGE_TRACES < total)):
            button.setVisible(paged)
            button.setEnabled(possible)
        fetch = partial(Client.traces, number=found.id, offset=offset, limit=PAGE_TRACES)
        self._context.bridge.call(fetch, self._arrived, self._range.say, key=self)

    def _arrived(self, traces: list[Trace]) -> None:
        self.table.set_rows(traces)
        self._open()

    def _open(self) -> None:
        if (one := self.table.selected) == self._opened:
            return
        self._opened = one
        if one is None:
            self._pane.hide()
            return
        outcome = "Failed" if one.error else "Unscored" if one.reward is None else f"Reward {figure(one.reward, 3)}"
        parts = [f"{name} {figure(score, 3)}" for name, score in one.rewards.items()] * (len(one.rewards) > 1)
        ending = "cut off" if one.is_cut_off else None if one.completed or one.error else "no final answer"
        heading = joined(outcome, *parts, ending, one.backend)
        why = "\n".join(filter(None, [one.error, one.explanation, one.fallback]))
        self._pane.draw(heading, why, one.prompt + one.messages)


_KIND = JobKind(
    name="trace set",
    activity="Tracing",
    after_delete="Its trajectories and any pairs stay.",
    stop=Client.stop_trace_set,
    delete=Client.delete_trace_set,
)
_EXPORT = JobExport(
    item="trace",
    stem="tasks",
    formats={"csv": "CSV, as npcpy writes it", "jsonl": "JSON Lines, in full"},
    write=Client.export_traces,
)


def _count(title: str, count: Callable[[Standing], int]) -> Column[Standing]:
    return Column(title, lambda one: f"{count(one):,}", figure=count)


_STANDINGS: list[Column[Standing]] = [
    Column("Target", lambda one: one.target, wide=True),
    _count("Played", lambda one: one.played),
    _count("Final answers", lambda one: one.completed),
    _count("Cut off", lambda one: one.cut_off),
    _count("Scored", lambda one: one.scored),
    _count("Failed", lambda one: one.failed),
    Column("Mean reward", lambda one: figure(one.reward, 3), figure=lambda one: one.reward),
]


class TraceMonitor(ExportingJobMonitor[TraceSet]):
    def __init__(self, context: Context, run: Callable[[int], None]) -> None:
        super().__init__(context, run, _KIND, _EXPORT)
        self._about = Line()
        self._train = Button("Train by DPO", icon="graduation-cap", tip="Pair each task's best and worst, and train")
        self._learners = QMenu(self)
        self._train.setMenu(self._learners)
        self.standings, self.traces = RecordTable("Standings", _STANDINGS, lambda one: one.target), TraceList(context)
        heading = row(self._status, (self._about, 1), self._resume, self._train, self._export, self._delete)
        news = (self._remarks, self._progress, self._job, self.problems, self.notice)
        self.setLayout(column(heading, *news, self.standings, (self.traces, 1)))

    def draw(self, found: TraceSet, job: BackgroundCall | None, error: str) -> None:
        status, request = self._draw_state(found, job, found.played + found.failed), found.request
        tally = f"{found.played:,} of {plural(found.total, 'trace')} played"
        self._about.setText(joined(tally, " + ".join(request.rewards) or "no reward", ", ".join(request.tools)))
        self.problems.error("\n".join(filter(None, [error, *first_lines(found.problems, LINES_SHOWN)])))
        unscored = bool(request.rewards) and found.scored < found.played
        self._resume.relabel("Resume" if status == "stopped" else "Retry the rest")
        self._resume.setVisible(status == "stopped" or (status == "completed" and (found.failed > 0 or unscored)))
        self._offer_learners()
        self._train.setEnabled(status != "running" and found.scored > 1 and not self._learners.isEmpty())
        self.standings.set_rows(found.standings)
        self.standings.setFixedHeight(34 + 30 * min(len(request.targets), LINES_SHOWN))
        self.traces.draw(found)

    def _offer_learners(self) -> None:
        names = [archetype.name for archetype in self._context.store.archetypes.value]
        if names != [action.text() for action in self._learners.actions()]:
            self._learners.clear()
            for name in names:
                self._learners.addAction(name, partial(self._train_shown, name))

    def _train_shown(self, name: str) -> None:
        if self._shown:
            self.train(self._shown.id, name)

    def train(self, number: int, name: str) -> None:
        self._job.start("Making the pairs", lambda c, **hooks: c.train_on_traces(number, name, **hooks), self._queued)

    def _queued(self, made: TraceTraining) -> None:
        run = made.run
        told = " ".join([f"Run {run.run} trains {run.archetype} on {plural(made.pairs, 'pair')}.", *made.remarks])
        self.notice.say(told, "accent", ("Watch the run", partial(self._context.go, "Training", run.run)))
