"""The controls that the views of stored jobs share: status, progress, resume, delete and export."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Generic, NamedTuple, TypeVar

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Batch, Client, GenerationJob, Progress, TraceSet, Written

from ..bridge.calls import BackgroundCall
from ..context import Context
from ..wording import first_lines, skips
from .basics import Button, Label
from .files import FileDialogs, file_stem, tell_written
from .notices import PATIENCE_MS, JobStarter, Notice, ProgressRow, ask

T = TypeVar("T", bound=Batch | TraceSet | GenerationJob)
Exported = TypeVar("Exported", bound=Batch | TraceSet)
LINES_SHOWN = 3
_TONES = {"running": "accent", "stopped": "warning", "completed": ""}


class JobKind(NamedTuple):
    name: str
    activity: str
    after_delete: str
    stop: Callable[[Client, int], object]
    delete: Callable[[Client, int], object]


class JobExport(NamedTuple):
    item: str
    stem: str
    """Starts an exported file's name, if the dataset's name cannot."""
    formats: dict[str, str]
    write: Callable[..., Written]


class JobMonitor(QWidget, Generic[T]):
    """Builds and runs the shared controls, which a subclass lays out."""

    def __init__(self, context: Context, run: Callable[[int], None], kind: JobKind) -> None:
        super().__init__()
        self._context, self._kind = context, kind
        self._shown: T | None = None
        self._stopping: set[int] = set()
        self._status, self._remarks = Label(kind="badge"), Label(kind="small", wrap=True)
        self._resume = Button("Resume", lambda: run(self._shown.id) if self._shown else None, kind="primary")
        self._delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip=f"Delete this {kind.name}")
        self.problems, self.notice = Notice(dismissable=False), Notice()
        self._progress = ProgressRow(self._stop)
        self._job = JobStarter(context.bridge, self.notice, patience_ms=PATIENCE_MS)

    def _draw_state(self, found: T, job: BackgroundCall | None, done: int) -> str:
        """Draw the shared controls, and return the status. A `job` of this window's is fresher than the listing."""
        if self._shown and self._shown.id != found.id:
            self.notice.hide()
        self._shown, status = found, "running" if job else found.status
        self._status.say(status, _TONES[status])
        self._remarks.say("\n".join(self._remarks_on(found)))
        self._delete.setEnabled(status != "running")
        self._progress.setVisible(status == "running")
        elsewhere = Progress(message=f"{self._kind.activity}, for another client", done=done, total=found.total)
        self._progress.set(job.progress if job else elsewhere, job.seconds_left if job else None)
        self._draw_stopping()
        return status

    def _draw_stopping(self) -> None:
        is_stopping = self._shown is not None and self._shown.id in self._stopping
        self._progress.cancel.setEnabled(not is_stopping)
        if is_stopping:
            self._progress.label.setText("Stopping, once the requests under way have ended…")

    def _stop(self) -> None:
        if (found := self._shown) is None:
            return

        def stopped() -> None:
            self._stopping.discard(found.id)
            self._draw_stopping()

        self._stopping.add(found.id)
        self._draw_stopping()
        self._context.bridge.call(lambda c: self._kind.stop(c, found.id), failed=self.notice.error, always=stopped)

    def _remarks_on(self, found: T) -> list[str]:
        return first_lines(found.warnings, LINES_SHOWN)

    def _ask_delete(self) -> None:
        if found := self._shown:
            delete = partial(
                self._context.bridge.call, lambda c: self._kind.delete(c, found.id), None, self.notice.error
            )
            ask(self, f"Delete {self._kind.name} {found.id}?", self._kind.after_delete, {"Delete": delete})


class ExportingJobMonitor(JobMonitor[Exported]):
    """Adds Export and the skipped rows, for a job that goes through a file and keeps its own results."""

    def __init__(self, context: Context, run: Callable[[int], None], kind: JobKind, how: JobExport) -> None:
        super().__init__(context, run, kind)
        self._how = how
        self._export = Button("Export", icon="export", tip=f"Write the {how.item}s so far to a file")
        self._export.with_menu({f"{name}…": partial(self._write, form) for form, name in how.formats.items()})

    def _draw_state(self, found: Exported, job: BackgroundCall | None, done: int) -> str:
        self._export.setEnabled(done > 0)
        return super()._draw_state(found, job, done)

    def _remarks_on(self, found: Exported) -> list[str]:
        return [*skips(found.skipped, found.skipped_rows), *super()._remarks_on(found)]

    def _write(self, form: str) -> None:
        if (found := self._shown) is None:
            return
        name = f"{file_stem(PurePath(found.dataset_name).stem, self._how.stem)}-{self._how.item}s.{form}"
        if path := FileDialogs(self, self._context.preferences).new_file("Export to", name):
            export = partial(self._how.write, out=path, format=form)
            written = partial(tell_written, self.notice, self._how.item, path)
            self._job.start(f"Writing {path.name}", lambda c, **hooks: export(c, found.id, **hooks), written)
