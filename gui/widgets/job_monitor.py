"""The controls that the views of a batch and of a trace set share: status, progress, resume, export and delete."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Generic, NamedTuple, TypeVar

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Batch, Client, Progress, TraceSet, Written

from ..bridge.calls import BackgroundCall
from ..context import Context
from ..wording import first_lines, skips
from .basics import Button, Label
from .files import FileDialogs, file_stem, tell_written
from .notices import PATIENCE_MS, JobStarter, Notice, ProgressRow, ask

T = TypeVar("T", bound=Batch | TraceSet)
LINES_SHOWN = 3
_TONES = {"running": "accent", "stopped": "warning", "completed": ""}


class JobKind(NamedTuple):
    name: str
    item: str
    activity: str
    stem: str
    """Starts an exported file's name, if the dataset's name cannot."""
    formats: dict[str, str]
    after_delete: str
    calls: tuple[Callable[[Client, int], object], Callable[..., Written], Callable[[Client, int], object]]
    """The client's methods that stop, export and delete it."""


class JobMonitor(QWidget, Generic[T]):
    """Builds and runs the shared controls, which a subclass lays out."""

    def __init__(self, context: Context, run: Callable[[int], None], kind: JobKind) -> None:
        super().__init__()
        self._context, self._kind = context, kind
        self._stop_call, self._export_call, self._delete_call = kind.calls
        self._shown: T | None = None
        self._status, self._remarks = Label(kind="badge"), Label(kind="small", wrap=True)
        self._resume = Button("Resume", lambda: run(self._shown.id) if self._shown else None, kind="primary")
        self._export = Button("Export", icon="export", tip=f"Write the {kind.item}s so far to a file")
        self._export.with_menu({f"{name}…": partial(self._write, form) for form, name in kind.formats.items()})
        self._delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip=f"Delete this {kind.name}")
        self.problems, self.notice = Notice(dismissable=False), Notice()
        self._progress = ProgressRow(lambda: self._call(self._stop_call, self._shown.id) if self._shown else None)
        self._job = JobStarter(context.bridge, self.notice, patience_ms=PATIENCE_MS)

    def _draw_state(self, found: T, job: BackgroundCall | None, done: int) -> str:
        """Draw the shared controls, and return the status. A `job` of this window's is fresher than the listing."""
        if self._shown and self._shown.id != found.id:
            self.notice.hide()
        self._shown, status = found, "running" if job else found.status
        self._status.say(status, _TONES[status])
        warnings = first_lines(found.warnings, LINES_SHOWN)
        self._remarks.say("\n".join([*skips(found.skipped, found.skipped_rows), *warnings]))
        self._export.setEnabled(done > 0)
        self._delete.setEnabled(status != "running")
        self._progress.setVisible(status == "running")
        elsewhere = Progress(message=f"{self._kind.activity}, for another client", done=done, total=found.total)
        self._progress.set(job.progress if job else elsewhere, job.seconds_left if job else None)
        return status

    def _call(self, method: Callable[[Client, int], object], number: int) -> None:
        self._context.bridge.call(lambda client: method(client, number), failed=self.notice.error)

    def _write(self, form: str) -> None:
        if (found := self._shown) is None:
            return
        name = f"{file_stem(PurePath(found.dataset_name).stem, self._kind.stem)}-{self._kind.item}s.{form}"
        if path := FileDialogs(self, self._context.preferences).new_file("Export to", name):
            export = partial(self._export_call, out=path, format=form)
            written = partial(tell_written, self.notice, self._kind.item, path)
            self._job.start(f"Writing {path.name}", lambda c, **hooks: export(c, found.id, **hooks), written)

    def _ask_delete(self) -> None:
        if found := self._shown:
            delete = partial(self._call, self._delete_call, found.id)
            ask(self, f"Delete {self._kind.name} {found.id}?", self._kind.after_delete, {"Delete": delete})
