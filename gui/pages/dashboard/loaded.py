"""What is in memory: each base with its archetypes beneath, and the downloads under way."""

from functools import partial

from PySide6.QtWidgets import QMenu

from greenroom.core.client import Client, LoadedArchetype, LoadedBase, Unloaded
from greenroom.core.common.units import format_bytes
from greenroom.core.schema.backends import LOCAL

from ...context import Context
from ...observe import watch
from ...theme import PAD, theme
from ...widgets.basics import Button, Label
from ...widgets.layout import Card, column, row
from ...widgets.notices import JobStarter, Notice, ProgressRow
from ...widgets.table import Column, RecordTable
from ...wording import QUANTIZATIONS, ago, device_labels, joined, model_name, number

Row = LoadedBase | LoadedArchetype


def _target(entry: LoadedArchetype) -> str:
    return f"{entry.archetype}@{entry.version}"


def _key(entry: Row) -> tuple[str, str]:
    return (entry.id, "") if isinstance(entry, LoadedBase) else (entry.base, _target(entry))


def _state(entry: Row) -> str:
    if isinstance(entry, LoadedBase):
        doing = "loading" if entry.loading else "busy" if entry.busy else None
    else:
        doing = f"{entry.active_requests} active" if entry.active_requests else None
    return joined(doing, "pinned" if entry.pinned else None) or "idle"


def _requests(entry: Row) -> int | None:
    return entry.requests if isinstance(entry, LoadedArchetype) else None


def _speed(entry: Row) -> float | None:
    return entry.tokens_per_second if isinstance(entry, LoadedArchetype) else None


class LoadedCard(Card):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._store = context, context.store
        empty = "Nothing is loaded. An archetype loads by itself when you chat with it."
        self.table = RecordTable("Loaded models", self._columns(), _key, empty)
        self.table.setIndentation(18)
        self.table.setMinimumHeight(112)
        self.table.picked.connect(self._enable)
        self._menu = QMenu(self)
        self._menu.aboutToShow.connect(self._fill_menu)
        self._load = Button("Load", icon="plus")
        self._load.setMenu(self._menu)
        self._pin = Button("Pin", self._toggle_pin, icon="push-pin", tip="What is pinned is never evicted")
        self._unload = Button("Unload", self._unload_selected, icon="eject")
        self._unload_all = Button("Unload all", self._unload_everything)
        self.notice = Notice()
        self._job = JobStarter(context.bridge, self.notice, self._enable)
        self._downloads: dict[str, ProgressRow] = {}
        self._transfers = column()
        heading = row(Label("Loaded", "heading"), None, self._load, self._pin, self._unload, self._unload_all)
        parts = (heading, self.notice, self._job, self._transfers, (self.table, 1))
        self.setLayout(column(*parts, margin=(PAD, 10, PAD, 8)))
        watch(self, self._draw, self._store.status, self._store.archetypes)

    def _columns(self) -> list[Column[Row]]:
        return [
            Column(
                "Model",
                lambda r: model_name(r.model) if isinstance(r, LoadedBase) else r.archetype,
                icon=lambda r: (
                    ("stack", "muted") if isinstance(r, LoadedBase) else ("dot", self._store.color(r.archetype))
                ),
                tip=lambda r: "\n".join([r.model, *r.notes]) if isinstance(r, LoadedBase) else "",
                wide=True,
            ),
            Column("Version", lambda r: self._placement(r) if isinstance(r, LoadedBase) else r.version),
            Column("State", _state, tone=lambda r: "muted" if _state(r) == "idle" else "accent"),
            Column("Memory", lambda r: format_bytes(r.bytes), figure=lambda r: r.bytes),
            Column("Requests", lambda r: "" if isinstance(r, LoadedBase) else f"{r.requests:,}", figure=_requests),
            Column(
                "Tokens/s", lambda r: "" if isinstance(r, LoadedBase) else number(_speed(r), "{:.1f}"), figure=_speed
            ),
            Column("Last used", self._last_used, figure=lambda r: r.last_used),
        ]

    def _placement(self, base: LoadedBase) -> str:
        status = self._store.status.value
        device = device_labels(status.devices).get(base.device) if status else None
        return joined(QUANTIZATIONS[base.quantization], device)

    def _last_used(self, entry: Row) -> str:
        status = self._store.status.value
        working = entry.busy if isinstance(entry, LoadedBase) else entry.active_requests
        return ago(0 if working or not status else status.time - entry.last_used)

    def _beneath(self, entry: Row | None) -> list[LoadedArchetype]:
        """Return the archetypes that an action on this row applies to."""
        status = self._store.status.value
        if isinstance(entry, LoadedBase) and status:
            return [loaded for loaded in status.loaded if loaded.base == entry.id]
        return [entry] if isinstance(entry, LoadedArchetype) else []

    def _draw(self) -> None:
        status = self._store.status.value
        self.table.set_rows(status.bases if status else [], self._beneath)
        downloads = {download.model: download for download in status.downloads} if status else {}
        for model in self._downloads.keys() - downloads.keys():
            self._downloads.pop(model).deleteLater()
        for model, download in downloads.items():
            if model not in self._downloads:
                self._downloads[model] = ProgressRow(partial(self._cancel_download, model))
                self._transfers.addWidget(self._downloads[model])
            shown = self._downloads[model]
            shown.label.setText(f"Downloading {model}")
            shown.figures.setText(f"{format_bytes(download.done_bytes)} of {format_bytes(download.total_bytes)}")
            shown.bar.set(download.done_bytes, download.total_bytes)
        self._enable()

    def _enable(self) -> None:
        selected = self.table.selected
        self._load.setEnabled(not self._job.busy)
        self._pin.setEnabled(bool(self._beneath(selected)))
        self._pin.relabel("Unpin" if selected and selected.pinned else "Pin", "push-pin")
        self._unload.setEnabled(
            bool(self._beneath(selected) or (isinstance(selected, LoadedBase) and not selected.busy))
        )
        adapters = any(backend.adapters for backend in self._store.backends())
        self._unload_all.setEnabled(bool(self.table.rows) or adapters)

    def _fill_menu(self) -> None:
        self._menu.clear()
        for archetype in self._store.archetypes.value:
            action = self._menu.addAction(theme().icon("dot", archetype.color), archetype.name)
            action.triggered.connect(lambda _=False, name=archetype.name: self._start_load(name))
        if not self._store.archetypes.value:
            self._menu.addAction("Add an archetype first…").triggered.connect(lambda: self._context.go("Welcome", None))

    def _start_load(self, name: str) -> None:
        self._job.start(f"Loading {name}", partial(Client.load, target=name), self._ready)

    def _ready(self, entry: LoadedArchetype) -> None:
        if entry.backend != LOCAL:
            self.notice.say(f"{_target(entry)} is ready on {entry.backend}, and takes no memory here.", "accent")

    def _toggle_pin(self) -> None:
        selected = self.table.selected
        pin, targets = not (selected and selected.pinned), [_target(entry) for entry in self._beneath(selected)]
        self._context.bridge.call(lambda c: [c.load(target, pin=pin) for target in targets], failed=self.notice.error)

    def _unload_selected(self) -> None:
        selected = self.table.selected
        targets = [_target(entry) for entry in self._beneath(selected)]
        bare = [selected.id] if isinstance(selected, LoadedBase) and not targets else []
        self._context.bridge.call(
            lambda c: [*map(c.unload, targets), *map(c.unload_base, bare)], self._unloaded, self.notice.error
        )

    def _unload_everything(self) -> None:
        self._context.bridge.call(Client.unload_all, lambda result: self._unloaded([result]), self.notice.error)

    def _unloaded(self, results: list[Unloaded]) -> None:
        busy = [name for result in results for name in result.busy]
        self.notice.say(f"Still in use, so left loaded: {', '.join(busy)}." if busy else None, "warning")

    def _cancel_download(self, model: str) -> None:
        def asked(_: None) -> None:
            if shown := self._downloads.get(model):
                shown.cancel.relabel("Cancelling…")
                shown.cancel.setEnabled(False)

        self._context.bridge.call(lambda client: client.cancel_download(model), asked, self.notice.error)
