"""One trace set: how far it is, how each target did, and what can be made of it."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath

from PySide6.QtWidgets import QMenu, QWidget

from greenroom.core.common.units import plural
from greenroom.core.schema.traces import Standing, TraceSet, TraceTraining

from ...bridge.calls import BackgroundCall
from ...context import Context
from ...widgets.basics import Button, Label, Line
from ...widgets.files import FileDialogs, file_stem, tell_written
from ...widgets.layout import column, row
from ...widgets.notices import PATIENCE_MS, JobRow, Notice, ProgressRow, ask
from ...widgets.table import Column, RecordTable
from ...wording import figure, first_lines, joined, skips, time_left
from .trace_list import TraceList

_FORMATS = {"csv": "CSV, as npcpy writes it", "jsonl": "JSON Lines, in full"}
_TONES = {"running": "accent", "stopped": "warning", "completed": ""}
_LINES_SHOWN = 3


def _count(title: str, count: Callable[[Standing], int]) -> Column[Standing]:
    return Column(title, lambda one: f"{count(one):,}", figure=count)


_COLUMNS: list[Column[Standing]] = [
    Column("Target", lambda one: one.target, wide=True),
    _count("Played", lambda one: one.played),
    _count("Final answers", lambda one: one.completed),
    _count("Cut off", lambda one: one.cut_off),
    _count("Scored", lambda one: one.scored),
    _count("Failed", lambda one: one.failed),
    Column("Mean reward", lambda one: figure(one.reward, 3), figure=lambda one: one.reward),
]


class TraceMonitor(QWidget):
    def __init__(self, context: Context, run: Callable[[int], None]) -> None:
        super().__init__()
        self._context = context
        self._set: TraceSet | None = None
        self._status, self._about, self._remarks = Label(kind="badge"), Line(), Label(kind="small", wrap=True)
        self._resume = Button("Resume", lambda: run(self._set.id) if self._set else None, kind="primary")
        self._train = Button("Train by DPO", icon="graduation-cap", tip="Pair each task's best and worst, and train")
        self._learners, formats = QMenu(self), QMenu(self)
        self._train.setMenu(self._learners)
        self._export = Button("Export", icon="export", tip="Write the traces so far to a file")
        for form, name in _FORMATS.items():
            formats.addAction(f"{name}…", partial(self._write, form))
        self._export.setMenu(formats)
        self._delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip="Delete this trace set")
        self._progress, self._job = ProgressRow(self._stop), JobRow(PATIENCE_MS)
        self.problems, self.notice = Notice(dismissable=False), Notice()
        self.standings, self.traces = RecordTable("Standings", _COLUMNS, lambda one: one.target), TraceList(context)
        heading = row(self._status, (self._about, 1), self._resume, self._train, self._export, self._delete)
        news = (self._remarks, self._progress, self._job, self.problems, self.notice)
        self.setLayout(column(heading, *news, self.standings, (self.traces, 1)))

    def draw(self, found: TraceSet, job: BackgroundCall | None, error: str) -> None:
        """`job` is there if this window runs it, and knows more than the listing does."""
        if self._set and self._set.id != found.id:
            self.notice.hide()
        self._set, request = found, found.request
        status = "running" if job else found.status
        self._status.say(status, _TONES[status])
        tally = f"{found.played:,} of {plural(found.total, 'trace')} played"
        self._about.setText(joined(tally, " + ".join(request.rewards) or "no reward", ", ".join(request.tools)))
        self._remarks.say(
            "\n".join([*skips(found.skipped, found.skipped_rows), *first_lines(found.warnings, _LINES_SHOWN)])
        )
        self.problems.error("\n".join(filter(None, [error, *first_lines(found.problems, _LINES_SHOWN)])))
        unscored = bool(request.rewards) and found.scored < found.played
        self._resume.relabel("Resume" if status == "stopped" else "Retry the rest")
        self._resume.setVisible(status == "stopped" or (status == "completed" and (found.failed > 0 or unscored)))
        self._offer_learners()
        self._train.setEnabled(status != "running" and found.scored > 1 and not self._learners.isEmpty())
        self._export.setEnabled(found.played + found.failed > 0)
        self._delete.setEnabled(status != "running")
        self._progress.setVisible(status == "running")
        done, total = (job.progress.done, job.progress.total) if job else (found.played + found.failed, found.total)
        self._progress.label.setText(job.progress.message if job else "Tracing, for another client")
        self._progress.figures.setText(joined(time_left(job.seconds_left) if job else None))
        self._progress.bar.set(done, total)
        self.standings.set_rows(found.standings)
        self.standings.setFixedHeight(34 + 30 * min(len(request.targets), _LINES_SHOWN))
        self.traces.draw(found)

    def _offer_learners(self) -> None:
        names = [archetype.name for archetype in self._context.store.archetypes.value]
        if names != [action.text() for action in self._learners.actions()]:
            self._learners.clear()
            for name in names:
                self._learners.addAction(name, partial(self._train_shown, name))

    def _train_shown(self, name: str) -> None:
        if self._set:
            self.train(self._set.id, name)

    def train(self, number: int, name: str) -> None:
        self.notice.hide()
        started = self._context.bridge.start(
            "Making the pairs",
            lambda client, job: client.train_on_traces(number, name, on_progress=job.report, cancel=job.cancel),
            self._queued,
            self.notice.error,
        )
        self._job.follow(started)

    def _queued(self, made: TraceTraining) -> None:
        run = made.run
        told = " ".join([f"Run {run.run} trains {run.archetype} on {plural(made.pairs, 'pair')}.", *made.remarks])
        self.notice.say(told, "accent", ("Watch the run", partial(self._context.go, "Training", run.run)))

    def _stop(self) -> None:
        if found := self._set:
            self._context.bridge.call(lambda client: client.stop_trace_set(found.id), failed=self.notice.error)

    def _write(self, form: str) -> None:
        if (found := self._set) is None:
            return
        name = f"{file_stem(PurePath(found.dataset_name).stem, 'tasks')}-traces.{form}"
        if path := FileDialogs(self, self._context.preferences).new_file("Export to", name):
            started = self._context.bridge.start(
                f"Writing {path.name}",
                lambda client, job: client.export_traces(
                    found.id, path, format=form, on_progress=job.report, cancel=job.cancel
                ),
                partial(tell_written, self.notice, "trace", path),
                self.notice.error,
            )
            self._job.follow(started)

    def _ask_delete(self) -> None:
        if found := self._set:
            delete = partial(
                self._context.bridge.call, lambda client: client.delete_trace_set(found.id), failed=self.notice.error
            )
            ask(self, f"Delete trace set {found.id}?", "Its trajectories and any pairs stay.", {"Delete": delete})
