"""Saving the home as one file, and putting one back."""

import time
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Restored, restore

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Button, Label
from ...widgets.dialog import Dialog
from ...widgets.files import FileDialogs
from ...widgets.layout import Card, column, row
from ...widgets.notices import JobRow, JobStarter, Notice

_ABOUT = "One file with the database, versions, data, plug-ins and settings. It holds no tokens, keys or base models."
_REMOTE = "To restore, run `greenroom restore FILE` on the engine’s machine."


class RestoreDialog(Dialog):
    """Restores a backup. Its parent is the window, since the pages are rebuilt while it is open."""

    def __init__(self, context: Context, window: QWidget, file: Path) -> None:
        super().__init__(window, "Restore this backup?", "Restore")
        self._bridge, self._file = context.bridge, file
        self._progress, self._restored = JobRow(), False
        self._progress.cancel.hide()
        self._detail = Label(
            f"{file.name} is checked first. Then the engine stops, interrupting any run, and what the home holds is "
            "moved aside, not deleted. A backup’s plug-ins are code, so restore only one that you trust.",
            wrap=True,
        )
        self.submit.setDefault(False)
        self.fill(self._detail, self._progress, None)

    def proceed(self) -> None:
        if self._restored:
            self.accept()
            return
        file, home = self._file, self._bridge.home.root
        self.notice.hide()

        job = self._bridge.start_without_client(
            "Checking the backup", lambda job: restore(file, home, **job.hooks), self._done, self.notice.error
        )
        self._progress.follow(job, lambda: self.submit.setEnabled(not self._progress.busy))

    def reject(self) -> None:
        # It stays until the work has stopped, as the last step cannot be.
        if self._progress.busy:
            self._progress.stop()
        else:
            super().reject()

    def _done(self, restored: Restored) -> None:
        self._restored = True
        self.title.setText("Restored")
        self._detail.setText(restored.summary)
        self.notice.say("\n".join(restored.warnings), "warning")
        self.submit.relabel("Close")
        self.cancel.hide()
        # A run's number or a conversation's id may now mean something else.
        self._bridge.moved.emit(None)


class BackupCard(Card):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._files = context, FileDialogs(self, context.preferences)
        self._notice = Notice()
        self._progress = JobStarter(
            context.bridge, self._notice, lambda: self._save.setEnabled(not self._progress.busy)
        )
        self._save = Button("Back up…", self.back_up, icon="archive")
        put_back, remote = Button("Restore…", self.restore, icon="clock-counter-clockwise"), context.bridge.remote
        put_back.setEnabled(remote is None)
        about = Label(f"{_ABOUT} {_REMOTE}" if remote else _ABOUT, "small", wrap=True)
        words = column(Label("Backup", "heading"), about, gap=2)
        self.setLayout(column(row((words, 1), put_back, self._save), self._progress, self._notice, margin=PAD))

    def back_up(self) -> None:
        if self._progress.busy:
            return
        if file := self._files.new_file("Save a backup", time.strftime("greenroom-%Y-%m-%d.zip")):
            # The file dialog has asked already.
            save = partial(Client.backup, out=file, overwrite=True)
            self._progress.start(
                "Copying the database", save, lambda made: self._notice.report(made.summary, made.warnings)
            )

    def restore(self) -> None:
        if file := self._files.file("Choose a backup", "Backups (*.zip)"):
            RestoreDialog(self._context, self.window(), file).open()
