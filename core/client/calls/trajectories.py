"""The client's calls for trajectories. Wherever there are `filters`, they are the fields of `TrajectoryFilter`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from ...common.errors import InvalidInputError
from ...schema.chat import Conversation, Thumb, Written
from ...schema.outcomes import BackFill
from ...schema.trajectories import (
    Trajectory,
    TrajectoryDataset,
    TrajectoryImport,
    TrajectoryPage,
    TrajectorySummary,
    WindowSummary,
)
from ..files import StrPath, label, read_text
from ..transport import Cancel, OnProgress
from .base import Calls


class TrajectoryCalls(Calls):
    def start_trajectory(self, archetype: str | None = None, **fields: Any) -> TrajectorySummary:
        """Start a trajectory with the fields of `TrajectoryStart`. With a `trajectory_id`, it is safe to repeat."""
        return self._record("/trajectories/start", archetype=archetype, **fields)

    def record_step(self, trajectory_id: str, step_number: int, **fields: Any) -> TrajectorySummary:
        """Record a `TrajectoryStep`. It is on disk when this returns, and a repeat stores nothing."""
        return self._record(f"{_path(trajectory_id)}/steps", step_number=step_number, **fields)

    def end_trajectory(self, trajectory_id: str, **fields: Any) -> TrajectorySummary:
        """End a trajectory with the fields of `TrajectoryEnd`."""
        return self._record(f"{_path(trajectory_id)}/end", **fields)

    def add_trajectory(self, archetype: str | None = None, **fields: Any) -> TrajectorySummary:
        """Store a finished trajectory in one call, with the fields of `NewTrajectory`."""
        return self._record("/trajectories", archetype=archetype, **fields)

    def reward_trajectory(self, trajectory_id: str, reward: float) -> TrajectorySummary:
        """Set its total reward, however long ago it ended."""
        return self._record(f"{_path(trajectory_id)}/reward", reward=reward)

    def _record(self, path: str, /, **fields: Any) -> TrajectorySummary:
        return self._transport.one(TrajectorySummary, "POST", path, _plain(fields))

    def trajectories(self, **query: Any) -> TrajectoryPage:
        """Return a page of trajectories, newest first. `query` takes filters, sort, descending, offset and limit."""
        return self._transport.one(TrajectoryPage, "POST", "/trajectories/query", query)

    def trajectory(self, trajectory_id: str) -> Trajectory:
        return self._transport.one(Trajectory, "GET", _path(trajectory_id))

    def trajectory_windows(self, **filters: Any) -> list[WindowSummary]:
        """List the hours that have trajectories, newest first."""
        return self._transport.many(WindowSummary, "POST", "/trajectories/windows", filters)

    def remove_trajectories(self, *, everything: bool = False, **filters: Any) -> int:
        """Delete the matching trajectories, and return their count. With no filter, `everything` must be true."""
        return int(self._transport.call("POST", "/trajectories/remove", {"everything": everything, **filters}))

    def import_trajectories(
        self,
        file: StrPath,
        archetype: str | None = None,
        *,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> TrajectoryImport:
        """Import a file, skipping trajectories already stored. `archetype` overrides the one that each names."""
        upload = {"upload": self._upload(file, on_progress, cancel).id, "name": label(Path(file).name)}
        body = {"file": upload, "archetype": archetype, "encoding": encoding}
        return self._transport.long(TrajectoryImport, "/trajectories/import", body, on_progress, cancel)

    def export_trajectories(
        self,
        out: StrPath | BinaryIO,
        *,
        format: str = "art",
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **filters: Any,
    ) -> Written:
        """Write JSON Lines of `art` lines, of `groups`, or of `full` records with their steps."""
        return self._write("/trajectories/export", {"format": format, **filters}, out, on_progress, cancel)

    def trajectory_dataset(
        self,
        kind: str = "scored",
        *,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
        **fields: Any,
    ) -> TrajectoryDataset:
        """Make `scored`, `chat` or `preference` data, with the fields of `TrajectoryDatasetRequest`."""
        body = {"kind": kind, **fields}
        return self._transport.long(TrajectoryDataset, "/trajectories/dataset", body, on_progress, cancel)

    def apply_outcomes(
        self,
        outcomes: Mapping[str, Any] | StrPath,
        *,
        window_id: str | None = None,
        archetype: str | None = None,
        encoding: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> BackFill:
        """Back-fill step rewards from `{stocks, predictions}`, or from a JSON file of that."""
        body = dict(outcomes) if isinstance(outcomes, Mapping) else _read_object(outcomes, encoding)
        body |= {key: value for key, value in (("windowId", window_id), ("archetype", archetype)) if value}
        return self._transport.long(BackFill, "/trajectories/outcomes", _plain(body), on_progress, cancel)

    def rate_reply(self, conversation: int, turn: int, thumb: Thumb | None) -> Conversation:
        """Rate a reply `up` or `down`, which makes it a scored trajectory. None removes the rating."""
        path = f"/conversations/{conversation:d}/turns/{turn:d}/rate"
        return self._transport.one(Conversation, "POST", path, {"thumb": thumb})

    def correct_reply(self, conversation: int, turn: int, text: str | None) -> Conversation:
        """Say what the reply should have been; None takes it back. The conversation goes on from the reply itself."""
        path = f"/conversations/{conversation:d}/turns/{turn:d}/correct"
        return self._transport.one(Conversation, "POST", path, {"text": text})


def _path(trajectory_id: str) -> str:
    # Dots too, or an id such as ".." would be read as a way up.
    return "/trajectories/" + quote(trajectory_id, safe="", errors="replace").replace(".", "%2E")


def _plain(fields: dict[str, Any]) -> Any:
    """Convert fields to JSON values. They may hold the schema's types, and NumPy's or torch's numbers."""
    try:
        return to_jsonable_python(
            fields, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
        )
    except ValueError as error:
        raise InvalidInputError(f"This cannot be sent as JSON ({error}). Give plain values and valid text.") from None


def _read_object(path: StrPath, encoding: str | None) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path, encoding))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise InvalidInputError(f"{path} is not a JSON object. Write one with `stocks`, `predictions` or both.")
    return found
