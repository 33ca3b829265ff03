"""Reads the trajectories of an export or a dataset one at a time, and counts those left out."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...common.errors import NotFoundError
from ...common.operation import OperationContext
from ...data.dialects.messages import conversation, trained_turns
from ...data.dialects.values import BadRowError
from ...schema.trajectories import Trajectory, TrajectoryFilter, is_cut_off
from ...store.tables.trajectories import TrajectoryStore

_REPORT_EVERY = 200


class TrajectorySelection:
    def __init__(
        self, store: TrajectoryStore, wanted: TrajectoryFilter, task: OperationContext, *, rivals: bool = False
    ) -> None:
        self._store, self._task = store, task
        self.groups = store.groups(wanted, rivals=rivals)
        self._done, self._total = 0, sum(map(len, self.groups.values()))
        self.left_out = Counter[str]()
        """By cause, which completes "Left out: 3 …"."""
        if wanted.state in (None, "open"):
            self.left_out["still being recorded"] = len(store.ids(wanted.model_copy(update={"state": "open"})))

    def read(self, ids: Iterable[str]) -> Iterator[Trajectory]:
        for trajectory_id in ids:
            if self._done % _REPORT_EVERY == 0:
                self._task.check()
                self._task.report("Reading trajectories", self._done, self._total)
            self._done += 1
            try:
                yield self._store.get(trajectory_id)
            except NotFoundError:
                self.left_out["removed meanwhile"] += 1

    def conversations(self, ids: Iterable[str]) -> Iterator[Trajectory]:
        """Yield the trajectories whose messages would be a usable row of a dataset."""
        for trajectory in self.read(ids):
            if is_cut_off(trajectory):
                self.left_out["with a reply that was cut off before its end"] += 1
                continue
            try:
                trajectory.messages = conversation(trajectory.messages, "")
            except BadRowError:
                trajectory.messages = []
            if trained_turns(trajectory.messages):
                yield trajectory
            else:
                self.left_out["with no reply, or with an empty or unreadable message"] += 1

    @property
    def warnings(self) -> list[str]:
        return [f"Left out: {count:,} {cause}." for cause, count in self.left_out.items() if count]

    def why_empty(self) -> str:
        return " ".join(self.warnings) or "No trajectory passes the filter. Widen it, or record some first."
