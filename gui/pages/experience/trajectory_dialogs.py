"""The dialogs of the Trajectories tab."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.outcomes import BackFill
from greenroom.core.schema.trajectories import (
    LateReward,
    TrajectoryDataset,
    TrajectoryDatasetRequest,
    TrajectoryImport,
    count_trajectories,
)

from ...bridge.data_inspection import MappedData, TrainingFormSeed
from ...context import Context
from ...widgets.basics import Choice, Label, check_box
from ...widgets.dialog import JobDialog
from ...widgets.form import FieldInput, captioned
from ...widgets.layout import Item, frame
from ...wording import skips

T = TypeVar("T")
_KINDS = {
    "preference": ("Pairs, for DPO", "Each answer against a best one to the same prompt."),
    "chat": ("Examples, for SFT", "The answers that scored well, to imitate."),
    "scored": (
        "Scored groups, for GRPO",
        "Every answer with its score, compared within its scenario or else its hour.",
    ),
}


class _WorkDialog(JobDialog):
    """A dialog that stays open while its work runs, and shows an error in place."""

    told = Signal(str, list)
    """What was done, and any warnings."""

    def __init__(self, context: Context, parent: QWidget, title: str, verb: str) -> None:
        super().__init__(context, parent, title, verb)
        self._about = Label(tone="muted", wrap=True)

    def fill(self, *body: Item) -> None:
        super().fill(self._about, *body, None, self._job)

    def _offer(self, about: str) -> None:
        self._about.setText(about)
        self.notice.hide()
        self.open()

    def _start(self, work: Callable[..., T], done: Callable[[T], object]) -> None:
        if not self._job.busy:
            self._job.start("Working", work, done)

    def _finish(self, summary: str, remarks: list[str]) -> None:
        self.told.emit(summary, remarks)
        self.accept()


class ImportDialog(_WorkDialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Import trajectories", "Import")
        self._path, self._who = Path(), Choice("Assign to")
        self.fill(captioned("Assign to", self._who))

    def offer(self, path: Path) -> None:
        self._path = path
        names = [(archetype.name, archetype.name) for archetype in self._context.store.archetypes.value]
        self._who.offer([("The archetypes that the file names", None), *names])
        self._offer(f"From {path.name}. Any that are stored already are not added again.")

    def proceed(self) -> None:
        self._start(partial(Client.import_trajectories, file=self._path, archetype=self._who.value), self._done)

    def _done(self, made: TrajectoryImport) -> None:
        summary = f"Imported {count_trajectories(made.imported)}; {made.duplicates:,} already stored."
        self._finish(summary, [*made.warnings, *skips(made.skipped, made.skipped_rows)])


class OutcomesDialog(_WorkDialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Apply outcomes", "Apply")
        self._path, self._window = Path(), Choice("Window")
        self.fill(captioned("Window (UTC)", self._window))

    def offer(self, path: Path, windows: list[str], chosen: str | None) -> None:
        self._path = path
        self._window.offer([("The one that the file names, else all", None), *((name, name) for name in windows)])
        self._window.choose(chosen)
        self._offer(f"The predictions and positions that {path.name} settles get their rewards.")

    def proceed(self) -> None:
        self._start(partial(Client.apply_outcomes, outcomes=self._path, window_id=self._window.value), self._done)

    def _done(self, made: BackFill) -> None:
        remarks = [f"Still unresolved: {plural(made.unresolved, 'step')}."] if made.unresolved else []
        self._finish(f"Changed {plural(made.steps, 'reward')} in {count_trajectories(made.trajectories)}.", remarks)


class RewardDialog(_WorkDialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Give a late reward", "Save")
        self._id, self._reward = "", FieldInput(LateReward, "reward", "Reward", unset="such as 1 or -0.5")
        self._reward.edited.connect(lambda: self.submit.setEnabled(self._reward.value is not None))
        self.fill(captioned("Reward", self._reward))

    def offer(self, trajectory_id: str) -> None:
        self._id = trajectory_id
        self._reward.set(None)
        self.submit.setEnabled(False)
        self._offer("It takes the place of this trajectory’s total, and later outcomes leave it alone.")

    def proceed(self) -> None:
        trajectory_id, reward = self._id, self._reward.value
        self._start(lambda client, **_: client.reward_trajectory(trajectory_id, reward), lambda _: self.accept())


class DatasetDialog(_WorkDialog):
    """Makes a dataset, and hands it to the Training form."""

    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Train on these trajectories", "Make the dataset")
        self._filters: dict[str, Any] = {}
        self._made: TrajectoryDataset | None = None
        self._kind = Choice("Make", [(label, kind) for kind, (label, _) in _KINDS.items()])
        self._meaning = Label(kind="small", wrap=True)
        self._limits = {
            "chat": FieldInput(TrajectoryDatasetRequest, "min_reward"),
            "preference": FieldInput(TrajectoryDatasetRequest, "min_gap"),
        }
        self._rows = {kind: frame(captioned(field.title, field)) for kind, field in self._limits.items()}
        self._judge = check_box("Use the judge’s scores where it has given any")
        self._unused = check_box("Only those that no run has trained on")
        self._judge.setChecked(True)
        for signal in (self._kind.activated, self._judge.clicked, self._unused.clicked):
            signal.connect(self._reset)
        for field in self._limits.values():
            field.edited.connect(self._reset)
        self.fill(captioned("Make", self._kind, self._meaning), *self._rows.values(), self._judge, self._unused)

    def offer(self, filters: dict[str, Any]) -> None:
        self._filters = filters
        from_chat = filters.get("source") == "chat"
        self._kind.choose("preference" if from_chat else "scored")
        self._judge.setVisible(not from_chat)
        self._reset()
        source = "your picks, thumbs and corrections in Chat" if from_chat else "all that pass the filters"
        self._offer(f"From {source}.")

    def _reset(self) -> None:
        kind, self._made = self._kind.value, None
        self._meaning.setText(_KINDS[kind][1])
        for own, part in self._rows.items():
            part.setVisible(own == kind)
        self.notice.hide()
        self.submit.relabel("Make the dataset")
        self.submit.setEnabled(kind not in self._limits or self._limits[kind].valid)

    def proceed(self) -> None:
        if self._made:
            self.accept()
            data = MappedData(self._made.dataset, self._made.dataset.guess)
            self._context.go("Training", TrainingFormSeed(data, self._made.archetype, None, self._made.start_from))
            return
        kind = self._kind.value
        fields = self._filters | {field.name: field.value for field in self._limits.values()}
        fields["use_judge"] = self._judge.isChecked()
        fields["used_in_training"] = False if self._unused.isChecked() else None
        self._start(partial(Client.trajectory_dataset, kind=kind, **fields), self._done)

    def _done(self, made: TrajectoryDataset) -> None:
        self._made = made
        told = f"Made “{made.dataset.name}”, with {plural(made.rows, 'row')}. It is on the Data page."
        self.notice.report(told, made.warnings)
        self.submit.relabel("Go on to Training")
