"""The Storage tab."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt

from greenroom.core.client import Client, StorageListing, StorageResult, StoredItem

from ...bridge.calls import BackgroundCall
from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Label, check_box, line_edit
from ...widgets.files import FileDialogs
from ...widgets.layout import card, row
from ...widgets.notices import PATIENCE_MS, JobRow, Notice, ask
from ...widgets.table import Column, RecordTable
from ...wording import DASH, moment, size
from ..page import Page
from .disk import DiskCard

_STATUS_TIPS = {"deployed": "It answers requests.", "ready": "It is in this home.", "archived": "Only at the store."}
_COPY_TIPS = {
    "none": "The store has no copy.",
    "whole": "Its manifest is there, and the sizes agree. A push or a pull checks every byte.",
    "incomplete": "Its upload was cut short, or a file has changed. Push it again.",
    "different": "The store has another version under this name, which is never overwritten.",
}


def _flaw(item: StoredItem) -> str | None:
    return "warning" if item.stored in ("incomplete", "different") else "muted" if item.stored == "none" else None


_COLUMNS: list[Column[StoredItem]] = [
    Column(
        "Version or window",
        lambda item: item.target,
        icon=lambda item: ("package" if item.kind == "version" else "clock", "muted"),
        wide=True,
    ),
    Column(
        "Status",
        lambda item: item.status,
        tone=lambda item: "accent" if item.status == "deployed" else None,
        tip=lambda item: _STATUS_TIPS[item.status],
    ),
    Column("Copy", lambda item: item.copy_in_words, tone=_flaw, tip=lambda item: _COPY_TIPS[item.stored]),
    Column("Size", lambda item: size(item.bytes), lambda item: item.bytes),
    Column("Pushed", lambda item: moment(item.pushed_at) if item.pushed_at else DASH, lambda item: item.pushed_at),
]


class StorageTab(Page):
    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name = name
        self._listing: StorageListing | None = None
        self._reading: BackgroundCall | None = None
        self._asked = ""
        """The text of the URL that the listing is of."""
        folder = "A folder on the engine’s machine" if context.bridge.remote else "A folder"
        self.url = line_edit("Store", f"{folder}, s3://bucket/path or vercel://path")
        self.url.returnPressed.connect(self._open)
        self.url.textChanged.connect(self._draw)
        self._everyone = check_box("All archetypes")
        self._everyone.toggled.connect(self._refresh)
        self._where = Label(kind="small", wrap=True)
        self.table = RecordTable("Versions and windows", _COLUMNS, lambda item: item.target)
        # The version is at the end.
        self.table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.table.picked.connect(self._draw)
        self._push = Button("Push", lambda: self._move("Pushing", Client.push), icon="upload-simple")
        self._pull = Button("Pull", lambda: self._move("Pulling", Client.pull), icon="download-simple")
        self._delete_copy = Button("Delete copy", self._ask_about_copy, tip="From the store, for good")
        self._delete_here = Button("Delete here", self._ask_about_version, tip="Move the version to the home's trash")
        self._job, self._notice, self.disk = JobRow(PATIENCE_MS), Notice(), DiskCard(context)
        browse = Button("", self._browse, icon="folder-open", tip="Choose a folder")
        copies = card(
            row(Label("Copies", "heading"), None, self._everyone),
            row((self.url, 1), browse, Button("Open", self._open, tip="Read the store again")),
            self._where,
            (self.table, 1),
            self._job,
            self._notice,
            row(self._push, self._pull, None, self._delete_copy, self._delete_here),
        )
        self.setLayout(row((copies, 1), self.disk, gap=PAD))
        # The dialog would show this machine's folders.
        browse.setVisible(context.bridge.remote is None)
        # Not with every trajectory: a listing may be a request to a far server.
        watch(self, self._refresh, name, context.store.archetypes, context.store.settings)

    def _browse(self) -> None:
        if folder := FileDialogs(self, self.context.preferences).folder("Choose the store's folder"):
            self.url.setText(str(folder))
            self._open()

    def _open(self) -> None:
        self._asked = self.url.text().strip()
        self._notice.hide()
        self._show(None, "Reading the store…")
        self._refresh()
        self.disk.refresh()

    def _refresh(self) -> None:
        bridge, url = self.context.bridge, self._asked or None
        name = None if self._everyone.isChecked() else self._name.value
        self._everyone.setVisible(self._name.value is not None)
        bridge.abandon(self._reading, self)
        self._reading = bridge.start(
            "Reading the store",
            lambda client, job: client.storage(name, url, cancel=job.cancel),
            lambda listing: self._show(listing, "No version or window is here, or at the store."),
            self._unreadable,
            key=self,
        )
        self._draw()

    def _unreadable(self, message: str) -> None:
        self._show(None, "The store could not be read.")
        self._notice.error(message)

    def _show(self, listing: StorageListing | None, empty: str) -> None:
        self._listing, self.table.empty = listing, empty
        self.table.set_rows(listing.items if listing else [])
        self._where.say(f"The store is {listing.url}" if listing else None)
        self._draw()

    def _draw(self) -> None:
        # A URL that has been typed but not opened must not pass for the one that is acted on.
        item = self.table.selected if self.url.text().strip() == self._asked and not self._job.busy else None
        self._push.setEnabled(bool(item and item.status != "archived" and item.stored != "different"))
        self._pull.setEnabled(bool(item and item.stored == "whole"))
        spare = item and (item.status != "deployed" or item.stored in ("incomplete", "different"))
        self._delete_copy.setEnabled(bool(item and item.stored != "none" and spare))
        self._delete_here.setEnabled(bool(item and item.kind == "version" and item.status == "ready"))

    def _move(self, verb: str, call: Callable[..., StorageResult]) -> None:
        if (item := self.table.selected) and (listing := self._listing):
            move = partial(call, target=item.target, url=listing.url)
            self._start(f"{verb} {item.target}", lambda client, job: move(client, **job.hooks))

    def _ask_about_copy(self) -> None:
        if (item := self.table.selected) and (listing := self._listing):
            only = item.status == "archived" or item.stored == "different"
            rest = "It is not in this home." if only else "The one here stays."
            detail = f"It is deleted from {listing.url} for good. {rest}"
            self._ask(f"Delete the copy of {item.target}?", detail, lambda c: c.delete_copy(item.target, listing.url))

    def _ask_about_version(self) -> None:
        if item := self.table.selected:
            whole = item.stored == "whole"
            kept = "It can be pulled back from the store." if whole else "This store has no copy of it."
            detail = f"It moves to the home's trash, and its name is never used again. {kept}"
            self._ask(f"Delete {item.target} from this home?", detail, lambda c: c.delete_version(item.target))

    def _ask(self, question: str, detail: str, delete: Callable[[Client], StorageResult]) -> None:
        ask(self, question, detail, {"Delete": lambda: self._start("Deleting", lambda client, _: delete(client))})

    def _start(self, message: str, work: Callable[[Client, BackgroundCall], StorageResult]) -> None:
        def ended() -> None:
            if not job.running:
                self._refresh()
                self.disk.refresh()

        self._notice.hide()
        job = self.context.bridge.start(message, work, self._done, self._notice.error)
        self._job.follow(job)
        job.changed.connect(ended)
        self._draw()

    def _done(self, result: StorageResult) -> None:
        self._notice.report(result.message, result.warnings)
