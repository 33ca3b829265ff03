"""A dataset with a column map, and the engine's report on it."""

from typing import NamedTuple

from greenroom.core.client import DataReport, Dataset

from ..observe import Observable
from .calls import BackgroundCall, Bridge
from .store import WindowState


class MappedData(NamedTuple):
    dataset: Dataset
    columns: dict[str, str]
    """Role -> column."""


class TrainingFormSeed(NamedTuple):
    """What another page passes to the Training form, so that the run trains on the data that was shown."""

    data: MappedData
    archetype: str | None
    max_length: int | None
    start_from: str | None = None


class DataInspection(Observable):
    def __init__(self, bridge: Bridge, store: WindowState) -> None:
        super().__init__()
        self._bridge, self._store = bridge, store
        self.dataset: Dataset | None = None
        self.columns: dict[str, str] = {}
        self.confirmed = False
        """False while the map is only the engine's hint."""
        self.report: DataReport | None = None
        self.problem = ""
        self.job: BackgroundCall | None = None
        bridge.link.changed.connect(self._link_changed)

    @property
    def data(self) -> MappedData | None:
        """Return the mapped data once it has been inspected, after which further calls about it are quick."""
        return MappedData(self.dataset, self.columns) if self.dataset and self.report else None

    @property
    def lacks_responses(self) -> bool:
        """Tell whether inspection failed because the column of responses is empty."""
        return "was skipped because the response is empty" in self.problem

    def open(self, dataset: Dataset | None, columns: dict[str, str] | None = None) -> None:
        self.dataset, self.report = dataset, None
        known = (columns or self._store.maps.get(dataset.id) or dataset.guess) if dataset else None
        self.confirmed = bool(known)
        self.columns = known or (dataset.hint if dataset else {})
        self.read()

    def remap(self, columns: dict[str, str]) -> None:
        """Apply the user's own column map, which needs no confirming."""
        if columns != self.columns:
            self.report = None
        self.columns, self.confirmed = columns, True
        self.read()

    def follow_edit(self, edited: Dataset) -> None:
        """Switch to an edited dataset. The old report stays until the new one comes, so views keep their places."""
        self.dataset = edited
        self.read()

    def read(self) -> None:
        self._bridge.abandon(self.job, self)
        self.job, self.problem = None, ""
        if dataset := self.dataset:
            columns = self.columns
            self.job = self._bridge.start(
                f"Reading {dataset.name}",
                lambda client, job: client.inspect_data(dataset, map=columns, **job.hooks),
                self._arrived,
                self._failed,
                key=self,
            )
        self.changed.emit()

    def _arrived(self, report: DataReport) -> None:
        self.report = report
        if self.dataset and self.confirmed:
            self._store.maps[self.dataset.id] = report.map
        self.changed.emit()

    def _failed(self, message: str) -> None:
        self.report, self.problem = None, message
        self.changed.emit()

    def _link_changed(self) -> None:
        if self.problem and self._bridge.connected:
            self.read()
