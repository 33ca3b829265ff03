"""The models on disk: their sizes, what uses them, and deleting one."""

from functools import partial

from greenroom.core.client import CachedModel, Client, ModelCache
from greenroom.core.common.units import format_bytes, plural
from greenroom.core.schema.models import SHARED_CACHE

from ...bridge.store import Listing
from ...context import Context
from ...observe import watch
from ...theme import PAD
from ...widgets.basics import Button, Label, Line
from ...widgets.layout import Card, column, row
from ...widgets.notices import Notice, ask
from ...widgets.table import Column, RecordTable
from ...wording import DASH, first_lines, joined, tooltip
from ..archetypes.page import NewOnBase

_USERS_SHOWN = 20
_COLUMNS = [
    Column[CachedModel]("Model", lambda model: model.model, wide=True),
    Column[CachedModel]("Kind", lambda model: model.description, tone=lambda model: "muted"),
    Column[CachedModel]("Size", lambda model: format_bytes(model.bytes), figure=lambda model: model.bytes),
    Column[CachedModel](
        "Used by",
        lambda model: ", ".join(model.used_by[:_USERS_SHOWN]) or DASH,
        tip=lambda model: "\n".join(first_lines(model.used_by, _USERS_SHOWN)),
        wide=True,
    ),
]


class CacheCard(Card):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, store = context, context.store
        self.listing = Listing[ModelCache | None](context.bridge, Client.model_cache, None)
        self._at_work: object = None
        self.table = RecordTable("Models on disk", _COLUMNS, lambda model: model.model, "No model is downloaded yet.")
        self.table.picked.connect(self._enable)
        self.notice, self._total = Notice(), Line(kind="small")
        self._create = Button("New archetype", self._start_archetype, icon="plus")
        self._delete = Button("Delete…", self._ask_delete, icon="trash")
        heading = row(Label("On disk", "heading"), (self._total, 1), self._create, self._delete)
        self.setLayout(column(heading, self.notice, (self.table, 1), margin=(PAD, 10, PAD, 8)))
        watch(self, self._fetch, store.changes("models"), store.archetypes, store.settings)
        watch(self, self._notice_work, store.status, store.runs)
        watch(self, self._draw, self.listing)

    def _fetch(self) -> None:
        if self._context.bridge.connected:
            self.listing.outdate()

    def _notice_work(self) -> None:
        """Fetch again when a load, a download or a run begins or ends, and not at each of their readings."""
        store = self._context.store
        status = store.status.value
        at_work = (
            [base.model for base in status.bases] if status else [],
            [download.model for download in status.downloads] if status else [],
            [run.run for run in store.runs.value if run.active or run.resumable],
        )
        if at_work != self._at_work:
            self._at_work = at_work
            self._fetch()

    def _draw(self) -> None:
        if cache := self.listing.value:
            self.table.set_rows(cache.models)
            total = format_bytes(sum(model.bytes for model in cache.models))
            self._total.setText(joined(plural(len(cache.models), "model"), total, cache.folder))
        self._enable()

    def _enable(self) -> None:
        model = self.table.selected
        self._create.setEnabled(bool(model and model.kind == "language"))
        self._delete.setEnabled(bool(model and not model.used_by))
        self._delete.setToolTip(tooltip("It is in use, so it cannot be deleted." if model and model.used_by else ""))

    def _start_archetype(self) -> None:
        if model := self.table.selected:
            self._context.go("Archetypes", NewOnBase(model.model))

    def _ask_delete(self) -> None:
        if model := self.table.selected:
            remove = partial(Client.remove_model, model=model.model)
            delete = partial(self._context.bridge.call, remove, self._deleted, self.notice.error)
            ask(self, f"Delete {model.model} ({format_bytes(model.bytes)})?", SHARED_CACHE, {"Delete": delete})

    def _deleted(self, model: CachedModel) -> None:
        self.notice.say(f"Deleted {model.model} ({format_bytes(model.bytes)}), and no other model.", "accent")
