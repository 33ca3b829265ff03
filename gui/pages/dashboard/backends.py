"""The other servers that archetypes can list, with their health."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.client.run_text import describe_terms
from greenroom.core.schema.backends import Backend, State

from ...context import Context
from ...observe import watch
from ...theme import GAP, TIGHT
from ...widgets.basics import Button, Label, Line
from ...widgets.layout import column, row
from ...widgets.notices import Notice, ask
from ...widgets.table import Column, RecordTable
from ...wording import DASH, joined, number
from .backend_dialogs import KINDS, BackendDialog, KeyDialog

STATE_TONES: dict[State, str] = {
    "up": "accent",
    "down": "danger",
    "busy": "warning",
    "off": "muted",
    "unknown": "muted",
}


_COLUMNS: list[Column[Backend]] = [
    Column("Backend", lambda b: b.name, icon=lambda b: ("dot", STATE_TONES[b.state])),
    Column("Kind", lambda b: KINDS[b.kind]),
    Column("State", lambda b: b.state, tone=lambda b: STATE_TONES[b.state], tip=lambda b: b.problem or ""),
    Column("Address and model", lambda b: joined(b.url, b.model or ", ".join(b.models)), wide=True),
    Column("Probe", lambda b: number(b.latency_ms, "{:.0f} ms"), figure=lambda b: b.latency_ms),
    Column(
        "Adapters",
        lambda b: f"{len(b.adapters):,}" if b.kind == "vllm" else DASH,
        figure=lambda b: len(b.adapters),
        tip=lambda b: "\n".join(b.adapters),
    ),
    Column("Replies", lambda b: f"{b.requests:,}", figure=lambda b: b.requests),
    Column("Failed", lambda b: f"{b.failures:,}", figure=lambda b: b.failures),
]


class Backends(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self._store = context, context.store
        self.table = RecordTable("Backends", _COLUMNS, lambda backend: backend.name)
        self.table.setMinimumHeight(60)
        self.table.picked.connect(self._enable)
        self.table.activated.connect(self._edit_selected)
        add = Button("Add…", lambda: self._open(BackendDialog(context, self, None)), icon="plus", tip="Add a server")
        self._edit = Button("Edit…", self._edit_selected)
        self._key = Button("Key…", self._ask_key, icon="key")
        self._switch = Button("Turn off", self._toggle)
        self._probe = Button("Probe", self._probe_all, icon="arrows-clockwise", tip="Ask each one that is on, now")
        self._remove = Button("", self._ask_remove, icon="trash", kind="quiet", tip="Remove backend")
        self._probing = False
        self._problems, self.notice = Label(kind="small", tone="danger", wrap=True), Notice()
        self._terms = Label(kind="small", wrap=True)
        buttons = (add, self._edit, self._key, self._switch, self._probe, self._remove)
        heading = row((Line("Servers that an archetype can list", "small"), 1), *buttons)
        parts = (heading, self.notice, (self.table, 1), self._terms, self._problems)
        self.setLayout(column(*parts, gap=TIGHT, margin=(0, GAP, 0, 0)))
        # Now too, or the card would change its height when this tab is first shown.
        self._draw()
        watch(self, self._draw, self._store.status)

    def _draw(self) -> None:
        backends = self._store.backends()
        self.table.set_rows(backends)
        self._terms.say("\n".join(f"{b.name}: {words}." for b in backends if (words := describe_terms(b))))
        self._problems.say("\n".join(backend.problem for backend in backends if backend.problem))
        self._enable()

    def _enable(self) -> None:
        selected = self.table.selected
        for button in (self._edit, self._key, self._switch):
            button.setEnabled(selected is not None)
        self._switch.relabel("Turn on" if selected and not selected.enabled else "Turn off")
        self._remove.setEnabled(selected is not None and not selected.from_settings)
        self._probe.setEnabled(any(backend.enabled for backend in self.table.rows) and not self._probing)

    def _open(self, dialog: BackendDialog | KeyDialog) -> None:
        self.notice.hide()
        dialog.saved.connect(self._keep)
        dialog.open()

    def _keep(self, backend: Backend) -> None:
        self._store.keep_backends([backend])
        self.table.select(backend.name)
        self._enable()

    def _edit_selected(self) -> None:
        if backend := self.table.selected:
            self._open(BackendDialog(self._context, self, backend))

    def _ask_key(self) -> None:
        if backend := self.table.selected:
            self._open(KeyDialog(self._context, self, backend))

    def _change(self, work: Callable[[Client], Backend | None]) -> None:
        self.notice.hide()
        self._context.bridge.call(work, lambda backend: self._keep(backend) if backend else None, self.notice.error)

    def _toggle(self) -> None:
        if backend := self.table.selected:
            switch = partial(self._change, lambda c: c.edit_backend(backend.name, enabled=not backend.enabled))
            if backend.kind == "hosted" and not backend.enabled:
                detail = f"The archetypes that list {backend.name} may then send conversations to {backend.url}."
                ask(self, "Turn on the hosted fallback?", detail, {"Turn on": switch})
            else:
                switch()

    def _probe_all(self) -> None:
        self._set_probing(True)
        ended = partial(self._set_probing, False)
        self._context.bridge.call(Client.probe_backends, self._store.keep_backends, self.notice.error, always=ended)

    def _set_probing(self, probing: bool) -> None:
        self._probing = probing
        self._enable()

    def _ask_remove(self) -> None:
        if backend := self.table.selected:
            remove = partial(self._change, lambda client: client.remove_backend(backend.name))
            detail = "Its key is deleted and its adapters are unloaded. The server itself keeps running."
            ask(self, f"Remove {backend.name}?", detail, {"Remove": remove})
