"""The Trajectories tab: browses, imports and exports trajectories, and makes datasets of them."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, NotFoundError
from greenroom.core.schema.trajectories import Trajectory, count_trajectories

from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import watch
from ...widgets.basics import Button
from ...widgets.files import FileDialogs, dropped_path, tell_written
from ...widgets.layout import column, frame, row, stack
from ...widgets.notices import PATIENCE_MS, Empty, JobStarter, Notice, ask
from ..page import Page
from .trajectory_dialogs import DatasetDialog, ImportDialog, OutcomesDialog, RewardDialog
from .trajectory_list import TrajectoryList
from .trajectory_view import TrajectoryView

REFRESH_MS = 700
_FORMATS = {"art": "As ART lines…", "groups": "As groups…", "full": "In full, with their steps…"}
_PURPOSE = (
    "A trajectory is a record of what an archetype did, with its reward. Pick, rate or correct replies in Chat, "
    "turn on recording for an archetype, send them from your own program, or drop a file of them here."
)


class TrajectoriesTab(Page):
    """Opens a `Path` to import, or an archetype's name to train it on the feedback given in Chat."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.notice = Notice()
        self._job = JobStarter(context.bridge, self.notice, patience_ms=PATIENCE_MS)
        self._files = FileDialogs(self, context.preferences)
        self._importer, self._outcomes = ImportDialog(context, self), OutcomesDialog(context, self)
        self._rewarder, self._trainer = RewardDialog(context, self), DatasetDialog(context, self)
        for dialog in (self._importer, self._outcomes):
            dialog.told.connect(self.notice.report)
        self.list = TrajectoryList(context, self, self.notice)
        self.view = TrajectoryView(
            Button("", self._reward, icon="star", kind="quiet", tip="Give a late reward"),
            Button("", self._remove_shown, icon="trash", kind="quiet", tip="Remove this trajectory"),
        )
        formats = {label: partial(self._export, form) for form, label in _FORMATS.items()}
        export = Button("Export", icon="export", tip="All that pass the filters").with_menu(formats)
        train = Button("Train on these", self._train, icon="graduation-cap", kind="primary")
        remove = Button("Remove these", self._remove_listed, kind="quiet", tip="All that pass the filters")
        self._need_rows = (export, train, remove)
        outcomes = Button("Apply outcomes…", self._choose_outcomes, tip="Back-fill rewards from a JSON file")
        actions = row(Button("Import…", self._choose_import, tip="Ctrl+O"), outcomes, None, remove, export, train)
        panes = row((self.list.card, 3), (self.view, 2), gap=10)
        self._browser = frame(column(self.list.bar, (panes, 1), actions, gap=10))
        chat = Button("Go to Chat", lambda: context.go("Chat", None), kind="primary")
        self._empty = Empty("path", "Nothing recorded yet", _PURPOSE, chat, Button("Import…", self._choose_import))
        self._stack = stack(QWidget(), self._empty, self._browser)
        self.setLayout(column(self.notice, self._job, (self._stack, 1)))
        self.setAcceptDrops(True)
        self.list.changed.connect(self._draw)
        self.list.table.picked.connect(self._fetch_selected)
        ActionBinding(self, Command.FIND, self.list.search.setFocus, "Find in trajectories")
        ActionBinding(self, Command.IMPORT, self._choose_import, "Import trajectories…")
        watch(self, self.list.refresh, context.store.changes("trajectories"), pause_ms=REFRESH_MS)

    def open(self, subject: object) -> None:
        if isinstance(subject, Path):
            self._importer.offer(subject)
        elif isinstance(subject, str):
            self.list.narrow_to(subject, "chat")
            self._train()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(dropped_path(event) is not None)

    def dropEvent(self, event: QDropEvent) -> None:
        self.open(dropped_path(event))

    def _draw(self) -> None:
        self._stack.setCurrentWidget(self._browser if self.list.windows else self._empty)
        for button in self._need_rows:
            button.setEnabled(bool(self.list.page and self.list.page.total))
        self._fetch_selected()

    def _fetch_selected(self) -> None:
        bridge, view = self.context.bridge, self.view
        if (selected := self.list.table.selected) is None:
            bridge.forget(view)
            view.show_trajectory(None)
            return

        def fetch(client: Client) -> Trajectory | None:
            # One that has just been removed is about to leave the list.
            with contextlib.suppress(NotFoundError):
                return client.trajectory(selected.trajectory_id)
            return None

        bridge.call(fetch, view.show_trajectory, self.notice.error, key=view)

    def _choose_import(self) -> None:
        self.open(self._files.file("Choose a file of trajectories"))

    def _choose_outcomes(self) -> None:
        if path := self._files.file("Choose a file of outcomes", "JSON (*.json)"):
            self._outcomes.offer(path, [window.window_id for window in self.list.windows], self.list.window.value)

    def _train(self) -> None:
        self._trainer.offer(self.list.filters)

    def _reward(self) -> None:
        if self.view.trajectory:
            self._rewarder.offer(self.view.trajectory.trajectory_id)

    def _export(self, form: str) -> None:
        filters = self.list.filters
        if not self._job.busy and (path := self._files.new_file("Export to", f"trajectories-{form}.jsonl")):
            export = partial(Client.export_trajectories, out=path, format=form, **filters)
            self._job.start(f"Writing {path.name}", export, partial(tell_written, self.notice, "line", path))

    def _remove_shown(self) -> None:
        if self.view.trajectory:
            self._ask_remove("this trajectory", {"trajectory_ids": [self.view.trajectory.trajectory_id]})

    def _remove_listed(self) -> None:
        filters = self.list.filters
        # Counted afresh, since the list may have been holding still.
        self.context.bridge.call(
            lambda client: client.trajectories(limit=0, **filters).total,
            lambda total: self._ask_remove(count_trajectories(total), {"everything": True, **filters}),
            self.notice.error,
        )

    def _ask_remove(self, what: str, filters: dict[str, Any]) -> None:
        work = partial(Client.remove_trajectories, **filters)
        remove = partial(self.context.bridge.call, work, lambda _: self.list.reload(), self.notice.error)
        ask(self, f"Remove {what}?", "This cannot be undone. Datasets made earlier stay.", {"Remove": remove})
