"""One batch: how far it is, what can be done with it, and its items."""

from collections.abc import Callable

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.batches import Batch

from ....bridge.calls import BackgroundCall
from ....context import Context
from ....theme import MARGIN
from ....widgets.basics import Line
from ....widgets.job_monitor import LINES_SHOWN, JobKind, JobMonitor
from ....widgets.layout import column, frame, row
from ....wording import joined
from .items import Items

_KIND = JobKind(
    name="batch",
    item="result",
    activity="Answering",
    stem="batch",
    formats={"jsonl": "JSON Lines", "csv": "CSV"},
    after_delete="Results that were not exported are lost.",
    calls=(Client.stop_batch, Client.export_batch, Client.delete_batch),
)


def _tally(batch: Batch) -> str:
    failed = f"{batch.failed:,} failed" if batch.failed else None
    cut = f"{batch.cut_off:,} cut off at the length limit" if batch.cut_off else None
    return joined(f"{batch.answered:,} of {batch.total:,} answered", failed, cut)


class BatchMonitor(JobMonitor[Batch]):
    def __init__(self, context: Context, run: Callable[[int], None]) -> None:
        super().__init__(context, run, _KIND)
        self._title, self._tally, self._who, self._options = (
            Line(kind="title"),
            Line(kind="small"),
            Line(),
            Line(kind="small"),
        )
        self.items = Items(context)
        heading = row(self._title, self._status, (self._tally, 1), self._resume, self._export, self._delete)
        about = frame(column(self._who, self._options, self._remarks, gap=2))
        parts = (heading, about, self._progress, self._job, self.problems, self.notice, (self.items, 1))
        self.setLayout(column(*parts, margin=MARGIN))

    def draw(self, batch: Batch, job: BackgroundCall | None, error: str) -> None:
        status = self._draw_state(batch, job, batch.answered + batch.failed)
        self._title.setText(f"Batch {batch.id}")
        self._tally.setText(_tally(batch))
        self._who.setText(f"{plural(batch.rows, 'row')} of {batch.dataset_name} to {batch.names}")
        options = batch.sampling.model_dump(exclude_defaults=True)
        self._options.setText(joined(*(f"{key.replace('_', ' ')} {value}" for key, value in options.items())))
        problems = batch.problems[:LINES_SHOWN]
        if rest := len(batch.problems) - len(problems):
            problems.append(f"The items of {plural(rest, 'more target')} wait too.")
        self.problems.error("\n".join(filter(None, [error, *problems])))
        self._resume.relabel("Resume" if status == "stopped" else "Retry the failed")
        self._resume.setVisible(status != "running" and batch.answered < batch.total)
        self.items.draw(batch)
