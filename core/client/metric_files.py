"""A run's metrics as files."""

import csv
import io
from pathlib import Path

from ..common.errors import InvalidInputError
from ..common.extras import missing_extra
from ..common.home import user_path
from ..schema.training import RunDetail
from .files import StrPath, writing


def write_metrics(run: RunDetail, out: StrPath, format: str) -> None:
    if format not in ("csv", "tensorboard"):
        raise InvalidInputError(f"Metrics cannot be written as {format!r:.40}. Use csv or tensorboard.")
    (_write_csv if format == "csv" else _write_events)(run, user_path(out))


def _write_csv(run: RunDetail, path: Path) -> None:
    rows = [{"step": m.step, "stage": m.stage, "time": m.time, **m.figures()} for m in run.metrics]
    columns = dict.fromkeys(("step", "stage", "time", "loss", *(key for row in rows for key in row)))
    text = io.StringIO()
    table = csv.DictWriter(text, list(columns))
    table.writeheader()
    table.writerows(rows)
    with writing(path) as file:
        file.write(text.getvalue().encode())


def _write_events(run: RunDetail, folder: Path) -> None:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise missing_extra("Exporting to TensorBoard", "tensorboard") from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another place.") from None
    # Named for the run, so that exporting it again replaces its curves and does not double them.
    with writing(folder / f"events.out.tfevents.{int(run.created_at)}.greenroom-run-{run.run}") as file:
        records = RecordWriter(file)
        records.write(Event(wall_time=run.created_at, file_version="brain.Event:2").SerializeToString())
        for metric in run.metrics:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metric.figures().items()]
            event = Event(wall_time=metric.time, step=metric.step, summary=Summary(value=values))
            records.write(event.SerializeToString())
