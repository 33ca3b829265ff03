"""Imports a file of trajectories. Importing it again, or after a stop, adds only what is missing."""

from ...common.errors import ConflictError, InvalidInputError
from ...common.operation import OperationContext
from ...common.text import keyed
from ...data.dialects.trajectories import members_of
from ...data.dialects.values import BadRowError
from ...data.readers.records import Record, SourceFile, Unreadable
from ...data.scanning import DataSource
from ...data.trajectory_files import TrajectoryReader, whole_trajectories
from ...schema.data import SkippedRow
from ...schema.trajectories import NewTrajectory, TrajectoryImport, TrajectoryImportRequest, count_trajectories
from ...store.store import Store

_AT_ONCE = 200
_SKIPS_LISTED = 1000


class _Import:
    def __init__(self, store: Store, archetype: str | None) -> None:
        self._trajectories = store.trajectories
        self.reader, self.report = TrajectoryReader(archetype), TrajectoryImport()
        self.ownerless = 0
        self._waiting: list[tuple[int, NewTrajectory]] = []

    def take(self, row: int, record: Record) -> None:
        if isinstance(record, Unreadable):
            self._skip(row, record.reason)
            return
        fields = keyed(record)
        try:
            members = members_of(fields) if "trajectories" in fields else [record]
        except BadRowError as error:
            self._skip(row, str(error))
            return
        for number, member in enumerate(members, start=1):
            try:
                self._waiting.append((row, self.reader.read(member, fields)))
            except BadRowError as error:
                self._skip(row, f"in trajectory {number}, {error}" if "trajectories" in fields else str(error))
            if len(self._waiting) >= _AT_ONCE:
                self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        with self._trajectories.batch():
            for row, new in waiting:
                try:
                    added = self._trajectories.add(new)
                except ConflictError:
                    self._skip(row, f"a different trajectory already has the id {new.trajectory_id!r}")
                    continue
                self.report.imported += added
                self.report.duplicates += not added
                self.ownerless += added and new.archetype is None

    def _skip(self, row: int, reason: str) -> None:
        self.report.skipped_rows += 1
        if len(self.report.skipped) < _SKIPS_LISTED:
            self.report.skipped.append(SkippedRow(row=row, reason=reason))


def import_trajectories(store: Store, request: TrajectoryImportRequest, task: OperationContext) -> TrajectoryImport:
    name, work = request.file.name, _Import(store, request.archetype)
    with store.staging.take_transfer(request.file.upload) as path, store.staging.folder() as scratch:
        source = DataSource([SourceFile(name, path, request.encoding)], scratch, task)
        for row, record in whole_trajectories((record for *_, record in source.records(f"Importing {name}")), scratch):
            task.check()
            work.take(row, record)
        work.flush()
    report = work.report
    report.skipped.sort(key=lambda skipped: skipped.row)
    if not report.imported and not report.duplicates:
        cause = "".join(f" {first.describe()}" for first in report.skipped[:1])
        raise InvalidInputError(f"{name} has no usable trajectory.{cause} Check that it is the file you meant.")
    report.warnings = source.remarks()
    if work.reader.dropped:
        report.warnings.append(f"Not kept: {', '.join(sorted(work.reader.dropped))}.")
    if work.ownerless:
        report.warnings.append(
            f"No archetype is named in {work.ownerless:,} of them, so no rubric can judge those. "
            "To give them one, remove them and import the file again for an archetype."
        )
    if report.imported:
        store.events.note("trajectory", f"Imported {count_trajectories(report.imported)} from {name}.")
    return report
