"""The client's calls for runs, and writing their metrics as CSV or for TensorBoard."""

import csv
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ...common.errors import InvalidInputError
from ...common.extras import missing_extra
from ...common.home import user_path
from ...schema.archetypes import Version
from ...schema.budget import BudgetKeys
from ...schema.data import Dataset
from ...schema.names import clean_name
from ...schema.recipe import DATA_KEYS, Preset, Recipe, with_preset
from ...schema.training import Figures, RewardInfo, RolloutKind, RolloutPage, RolloutQuery, Run, RunDetail, TrainingPlan
from ..files import StrPath, writing
from ..recipes import as_asked
from ..transport import Cancel, OnProgress
from .data import Columns, Data, DataCalls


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


class TrainingCalls(DataCalls):
    def presets(self) -> list[Preset]:
        return self._transport.many(Preset, "GET", "/presets")

    def rewards(self) -> list[RewardInfo]:
        """List the built-in rewards, then the plug-ins."""
        return self._transport.many(RewardInfo, "GET", "/rewards")

    def _train_request(
        self, name: str, data: Data | None, validation: Data | None, columns: Columns, recipe: Mapping[str, Any]
    ) -> dict[str, Any]:
        keys = with_preset(recipe)
        if isinstance(stages := keys.get("stages"), list):
            keys["stages"] = [self._with_ids(stage) if isinstance(stage, Mapping) else stage for stage in stages]
        named = {"name": title} if (title := keys.pop("run_name", "")) else {}
        # Only what differs from the defaults, so that an engine which lacks a newer key can still train.
        changed = Recipe.parse(keys).model_dump(exclude_defaults=True)
        request = {"archetype": clean_name(name), "map": dict(columns or {}), "recipe": changed, **named}
        held_out = None if validation is None else self.dataset_id(validation)
        return {**request, "dataset": None if data is None else self.dataset_id(data), "validation_dataset": held_out}

    def _with_ids(self, stage: Mapping[str, Any]) -> dict[str, Any]:
        sources = {key: stage[key] for key in DATA_KEYS if isinstance(stage.get(key), Dataset | str | os.PathLike)}
        return {**stage, **{key: self.dataset_id(source) for key, source in sources.items()}}

    def plan_training(
        self,
        name: str,
        data: Data | None = None,
        /,
        *,
        map: Columns = None,
        validation: Data | None = None,
        **recipe: Any,
    ) -> TrainingPlan:
        """Check a run without starting it: report what `train` would do, and what is wrong."""
        body = self._train_request(name, data, validation, map, recipe)
        return self._transport.one(TrainingPlan, "POST", "/runs/plan", body)

    def train(
        self,
        name: str,
        data: Data | None = None,
        /,
        *,
        map: Columns = None,
        validation: Data | None = None,
        **recipe: Any,
    ) -> Run:
        """Check and queue a run, without waiting for it.

        `recipe` holds the keys of `Recipe`, or `preset`. A stage's `data` is given as `data` is. With an
        `environment` there need be no data. `method="distill"` takes a `teacher`. `run_name` names the run.
        """
        return self._transport.one(Run, "POST", "/runs", self._train_request(name, data, validation, map, recipe))

    def train_again(self, run: int, /, **changes: Any) -> Run:
        """Queue a new run with an earlier one's data and recipe, and these keys changed."""
        old = as_asked(self.run(run, metrics=False))
        recipe = old.recipe.model_dump() | with_preset(changes)
        return self.train(old.archetype, old.dataset or None, map=old.map, validation=old.validation_dataset, **recipe)

    def runs(self) -> list[Run]:
        """List the runs, newest first."""
        return self._transport.many(Run, "GET", "/runs")

    def run(self, run: int, *, metrics: bool = True) -> RunDetail:
        return self._transport.one(RunDetail, "GET", f"/runs/{run:d}{'' if metrics else '?metrics=false'}")

    def figures(self, run: int, *, after: int = 0) -> Iterator[Figures]:
        """Yield a run's metrics as columns, a page of steps at a time."""
        while (page := self._transport.one(Figures, "GET", f"/runs/{run:d}/figures/{after:d}")).columns:
            after = page.last_step
            yield page

    def rollouts(
        self,
        run: int,
        *,
        kind: RolloutKind | None = None,
        step: int | None = None,
        search: str = "",
        order: Literal["newest", "best", "worst"] = "newest",
        offset: int = 0,
        limit: int = 100,
    ) -> RolloutPage:
        """Return a page of a run's completions. A step's rollouts are stored before its metric is published."""
        query = {"kind": kind, "step": step, "search": search, "order": order, "offset": offset, "limit": limit}
        body = RolloutQuery.parse(query).model_dump()
        return self._transport.one(RolloutPage, "POST", f"/runs/{run:d}/rollouts", body)

    def export_metrics(self, run: int, out: StrPath, *, format: Literal["csv", "tensorboard"] = "csv") -> int:
        """Write a CSV file, or a folder for TensorBoard. Returns the number of steps."""
        found = self.run(run)
        write_metrics(found, out, format)
        return len(found.metrics)

    def wait_for_run(self, run: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Run:
        """Block until the run has ended or paused. Cancelling ends the wait, not the run."""
        return self._transport.long(Run, f"/runs/{run:d}/wait", {}, on_progress, cancel)

    def pause_run(self, run: int) -> Run:
        """Ask for a checkpoint of the last whole step, and a halt; `wait_for_run` returns when it has happened."""
        return self._transport.one(Run, "POST", f"/runs/{run:d}/pause")

    def resume_run(self, run: int) -> Run:
        return self._transport.one(Run, "POST", f"/runs/{run:d}/resume")

    def set_run_caps(self, run: int, /, **caps: float | None) -> Run:
        """Change `cap_calls`, `cap_tokens` or `cap_cost` before resuming a run. None lifts a cap."""
        body = BudgetKeys.parse(caps).model_dump(exclude_unset=True)
        return self._transport.one(Run, "PATCH", f"/runs/{run:d}/caps", body)

    def cancel_run(self, run: int) -> Run:
        """Ask for an end with no version; `wait_for_run` returns when it has happened."""
        return self._transport.one(Run, "POST", f"/runs/{run:d}/cancel")

    def keep_checkpoint(self, run: int, step: int) -> Version:
        """Make a version of one of a run's `checkpoints`."""
        return self._transport.one(Version, "POST", f"/runs/{run:d}/keep", {"step": step})

    def set_tinker_key(self, key: str) -> None:
        """Store Tinker's key in the system keyring of the engine's machine."""
        self._transport.call("PUT", "/tinker/key", {"key": key})

    def remove_tinker_key(self) -> None:
        self._transport.call("DELETE", "/tinker/key")
