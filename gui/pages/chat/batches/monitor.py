"""One batch: how far it is, what can be done with it, and its items."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath

from PySide6.QtWidgets import QMenu, QWidget

from greenroom.core.common.units import plural
from greenroom.core.schema.batches import Batch

from ....bridge.calls import BackgroundCall
from ....context import Context
from ....theme import MARGIN
from ....widgets.basics import Button, Label, Line
from ....widgets.files import FileDialogs, file_stem, tell_written
from ....widgets.layout import column, frame, row
from ....widgets.notices import PATIENCE_MS, JobRow, Notice, ProgressRow, ask
from ....wording import first_lines, joined, skips, time_left
from .items import Items

_FORMATS = {"jsonl": "JSON Lines", "csv": "CSV"}
_TONES = {"running": "accent", "stopped": "warning", "completed": ""}
_PROBLEMS_SHOWN = 3


def _tally(batch: Batch) -> str:
    failed = f"{batch.failed:,} failed" if batch.failed else None
    cut = f"{batch.cut_off:,} cut off at the length limit" if batch.cut_off else None
    return joined(f"{batch.answered:,} of {batch.total:,} answered", failed, cut)


class BatchMonitor(QWidget):
    def __init__(self, context: Context, run: Callable[[int], None]) -> None:
        super().__init__()
        self._context = context
        self._batch: Batch | None = None
        self._title, self._status, self._tally = Line(kind="title"), Label(kind="badge"), Line(kind="small")
        self._who, self._options, self._remarks = Line(), Line(kind="small"), Label(kind="small", wrap=True)
        self._resume = Button("Resume", lambda: run(self._batch.id) if self._batch else None, kind="primary")
        self._export = Button("Export", icon="export", tip="Write the results so far to a file")
        menu = QMenu(self._export)
        for form, name in _FORMATS.items():
            menu.addAction(f"{name}…", partial(self._write, form))
        self._export.setMenu(menu)
        self._delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip="Delete this batch")
        self._progress, self._writing = ProgressRow(self._stop), JobRow(PATIENCE_MS)
        self.problems, self.notice, self.items = Notice(dismissable=False), Notice(), Items(context)
        heading = row(self._title, self._status, (self._tally, 1), self._resume, self._export, self._delete)
        about = frame(column(self._who, self._options, self._remarks, gap=2))
        parts = (heading, about, self._progress, self._writing, self.problems, self.notice, (self.items, 1))
        self.setLayout(column(*parts, margin=MARGIN))

    def draw(self, batch: Batch, job: BackgroundCall | None, error: str) -> None:
        """`job` is there if this window runs it, and knows more than the listing does."""
        if self._batch and self._batch.id != batch.id:
            self.notice.hide()
        self._batch = batch
        status = "running" if job else batch.status
        self._title.setText(f"Batch {batch.id}")
        self._status.say(status, _TONES[status])
        self._tally.setText(_tally(batch))
        self._who.setText(f"{plural(batch.rows, 'row')} of {batch.dataset_name} to {batch.names}")
        options = batch.sampling.model_dump(exclude_defaults=True)
        self._options.setText(joined(*(f"{key.replace('_', ' ')} {value}" for key, value in options.items())))
        self._remarks.say(
            "\n".join([*skips(batch.skipped, batch.skipped_rows), *first_lines(batch.warnings, _PROBLEMS_SHOWN)])
        )
        problems = batch.problems[:_PROBLEMS_SHOWN]
        if rest := len(batch.problems) - len(problems):
            problems.append(f"The items of {plural(rest, 'more target')} wait too.")
        self.problems.error("\n".join(filter(None, [error, *problems])))
        self._resume.relabel("Resume" if status == "stopped" else "Retry the failed")
        self._resume.setVisible(status != "running" and batch.answered < batch.total)
        self._export.setEnabled(batch.answered + batch.failed > 0)
        self._delete.setEnabled(status != "running")
        self._progress.setVisible(status == "running")
        self._draw_progress(batch, job)
        self.items.draw(batch)

    def _draw_progress(self, batch: Batch, job: BackgroundCall | None) -> None:
        done, total = (job.progress.done, job.progress.total) if job else (batch.answered + batch.failed, batch.total)
        self._progress.label.setText(job.progress.message if job else "Answering, for another client")
        share = f"{(done or 0) / total:.0%}" if total else None
        self._progress.figures.setText(joined(share, time_left(job.seconds_left) if job else None))
        self._progress.bar.set(done, total)

    def _stop(self) -> None:
        if batch := self._batch:
            self._context.bridge.call(lambda client: client.stop_batch(batch.id), failed=self.notice.error)

    def _write(self, form: str) -> None:
        if (batch := self._batch) is None:
            return
        name = f"{file_stem(PurePath(batch.dataset_name).stem, 'batch')}-results.{form}"
        if path := FileDialogs(self, self._context.preferences).new_file("Export to", name):
            started = self._context.bridge.start(
                f"Writing {path.name}",
                lambda client, job: client.export_batch(
                    batch.id, path, format=form, on_progress=job.report, cancel=job.cancel
                ),
                partial(tell_written, self.notice, "result", path),
                self.notice.error,
            )
            self._writing.follow(started)

    def _ask_delete(self) -> None:
        if batch := self._batch:
            delete = partial(
                self._context.bridge.call, lambda client: client.delete_batch(batch.id), failed=self.notice.error
            )
            ask(self, f"Delete batch {batch.id}?", "Results that were not exported are lost.", {"Delete": delete})
