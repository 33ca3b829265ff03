"""The catalogue, or what a search of the Hub has found: whether each model fits, its download, and the next step."""

from collections.abc import Callable
from functools import partial

from greenroom.core.client import Client, Fit, HubModel, ModelCache, ModelSearch
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.common.units import format_bytes, format_count

from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Label, Line, line_edit, page_buttons
from ...widgets.downloads import DownloadList
from ...widgets.layout import Card, column, frame, row
from ...widgets.notices import PATIENCE_MS, JobStarter, Notice
from ...widgets.table import Column, RecordTable
from ...wording import DASH, QUANTIZATIONS, joined, shortened, size
from ..archetypes.page import NewOnBase

_NOT_A_BASE = {"embedding": "Embedding", "other": "Not a base"}
_LICENCE_LETTERS = 12
_ROUGH = "That is from its number of parameters. Select it for an estimate from its configuration."


def _fit_column(title: str, fit_of: Callable[[HubModel], Fit | None]) -> Column[HubModel]:
    def verdict(model: HubModel) -> tuple[str, str]:
        if (fit := fit_of(model)) is None:
            return _NOT_A_BASE.get(model.kind, DASH), "muted"
        return ("Fits", "accent") if fit.fits else ("No room", "danger")

    def reason(model: HubModel) -> str:
        fit = fit_of(model)
        return "" if fit is None else fit.reason if model.exact else f"{fit.reason} {_ROUGH}"

    return Column(
        title,
        lambda model: verdict(model)[0],
        tone=lambda model: verdict(model)[1],
        tip=reason,
    )


def _exact_fits(client: Client, model: str) -> tuple[Fit | None, Fit | None, str | None]:
    """Return whether a model fits to chat and to train, or else why it cannot be a base."""
    try:
        return client.estimate(model), client.estimate(model, training=True), None
    except InvalidInputError as refusal:
        return None, None, str(refusal)


def _active(model: HubModel) -> str:
    used = format_count(model.active_parameters)
    return f"A mixture of experts: a token uses about {used}" if model.active_parameters else ""


def _terms(model: HubModel) -> str:
    return joined(shortened(model.license or "", _LICENCE_LETTERS), "gated" if model.gated else None) or DASH


def _terms_in_full(model: HubModel) -> str:
    return joined(model.license, "Gated: accept its terms on the Hub before you download it" if model.gated else None)


class SearchCard(Card):
    def __init__(self, context: Context, cache: Value[ModelCache | None]) -> None:
        super().__init__()
        self._context, self._cache = context, cache
        self._found: ModelSearch | None = None
        self._asked: set[str] = set()
        """The downloads that were begun here. The engine's status is up to a second behind."""
        self.field = line_edit("Search the Hub", "Search Hugging Face by name, such as qwen3 instruct")
        self.field.setMaxLength(200)
        self.field.returnPressed.connect(self._search)
        self.field.textChanged.connect(lambda text: None if text else self._search())
        self._title, self._remark = Label("Catalogue", "heading"), Line(kind="small")
        self.table = RecordTable("Models", self._columns(), lambda model: model.model)
        self.table.picked.connect(self._enable)
        self.table.picked.connect(self._examine)
        self._examined: HubModel | None = None
        self._refusal = Notice(dismissable=False)
        self.notice = Notice()
        self._job = JobStarter(context.bridge, self.notice, self._enable, PATIENCE_MS)
        self._downloads = DownloadList(context, self.notice)
        self._go = Button("Search", self._search, icon="magnifying-glass")
        self._back, self._next = page_buttons(self._turn, "quiet")
        self._page = Label(kind="small")
        self._paging = frame(row(self._back, self._page, self._next))
        self._download = Button("Download", self._start_download, icon="download-simple")
        self.create_button = Button("New archetype", self._create, icon="plus", kind="primary")
        heading = row(self._title, (self.field, 1), self._go, gap=PAD)
        foot = row((self._remark, 1), self._paging, self._download, self.create_button)
        parts = (heading, self.notice, self._job, (self.table, 1), self._refusal, self._downloads, foot)
        self.setLayout(column(*parts, margin=(PAD, 10, PAD, 10)))
        store = context.store
        # The Hub is asked only when the user searches.
        watch(self, self._refresh_catalogue, store.catalogue, cache)
        watch(self, self._draw, store.status, cache)

    def _columns(self) -> list[Column[HubModel]]:
        return [
            Column("Model", lambda m: m.model, tone=lambda m: "muted" if m.kind == "other" else None, wide=True),
            Column("Licence", _terms, tone=lambda m: "warning" if m.gated else None, tip=_terms_in_full),
            Column(
                "Parameters", lambda m: format_count(m.parameters) or DASH, figure=lambda m: m.parameters, tip=_active
            ),
            Column("Size", self._size, figure=lambda m: m.download_bytes),
            _fit_column("Chat", lambda m: m.chat),
            _fit_column("Training", lambda m: m.training),
        ]

    def _is_downloaded(self, model: HubModel) -> bool:
        cache = self._cache.value
        return any(one.model == model.model and one.complete for one in cache.models) if cache else model.downloaded

    def _size(self, model: HubModel) -> str:
        return "On disk" if self._is_downloaded(model) else size(model.download_bytes)

    def _refresh_catalogue(self) -> None:
        if not (self._found and self._found.text):
            self._show_catalogue()

    def _show_catalogue(self) -> None:
        if self._context.bridge.connected:
            self._context.bridge.call(partial(Client.search_models, text=""), self._show, self.notice.error, key=self)

    def _search(self) -> None:
        self._job.stop()
        if text := self.field.text().strip():
            self._ask(text, 1)
        else:
            self.notice.hide()
            self._show_catalogue()

    def _turn(self, by: int) -> None:
        if self._found:
            self._ask(self._found.text, self._found.page + by)

    def _ask(self, text: str, page: int) -> None:
        self._job.start("Searching the Hub", partial(Client.search_models, text=text, page=page), self._answered)

    def _answered(self, found: ModelSearch) -> None:
        if found.offline:
            self.notice.say(f"{found.offline} Until then, here are the catalogue and what is on disk.", "warning")
            self._show_catalogue()
        elif self.field.text().strip():
            self._context.bridge.forget(self)
            self._show(found)

    def _show(self, found: ModelSearch) -> None:
        self._found = found
        self._title.setText("On the Hub" if found.text else "Catalogue")
        self.table.empty = f"No model with safetensors weights has “{found.text}” in its name."
        self.table.set_rows(found.models)
        if found.text:
            self.table.scrollToTop()
        bits, machine = QUANTIZATIONS[found.quantization].lower(), self._context.bridge.machine
        self._remark.setText(joined("Most downloaded first" if found.text else None, f"Fit on {machine}: {bits}"))
        self._page.setText(f"Page {found.page}")
        self._enable()
        self._examine()

    def _examine(self) -> None:
        """Replace the selected result's rough verdicts with those from its configuration."""
        model, bridge = self.table.selected, self._context.bridge
        if model is self._examined:
            return
        self._examined = model
        self._refusal.hide()
        bridge.forget(self._refusal)
        if model is None or model.exact or model.kind != "language":
            return

        def examined(found: tuple[Fit | None, Fit | None, str | None]) -> None:
            chat, training, refusal = found
            self._refusal.say(refusal, "warning")
            # A gated model is refused only until its terms are accepted.
            if not (refusal and model.gated):
                model.chat, model.training, model.exact = chat, training, not refusal
                self._draw()

        def failed(error: str) -> None:
            self._refusal.say(error, "warning")

        bridge.call(partial(_exact_fits, model=model.model), examined, failed, key=self._refusal)

    def _draw(self) -> None:
        self._downloads.draw()
        self.table.set_rows(self._found.models if self._found else [])
        self._enable()

    def _enable(self) -> None:
        found, model, status = self._found, self.table.selected, self._context.store.status.value
        coming = self._asked | {download.model for download in (status.downloads if status else [])}
        self._paging.setVisible(bool(found and (found.has_more or found.page > 1)))
        self._back.setEnabled(bool(found and found.page > 1) and not self._job.busy)
        self._next.setEnabled(bool(found and found.has_more) and not self._job.busy)
        wanted = model and model.kind != "other" and model.model not in coming and not self._is_downloaded(model)
        self._download.setEnabled(bool(wanted))
        self.create_button.setEnabled(bool(model and model.kind == "language"))

    def _start_download(self) -> None:
        if not (model := self.table.selected):
            return
        name = model.model

        def ended() -> None:
            if not job.running:
                self._asked.discard(name)
                self._enable()

        self.notice.hide()
        self._asked.add(name)
        job = self._context.bridge.start(
            f"Downloading {name}",
            lambda client, call: client.download(name, cancel=call.cancel),
            lambda done: self.notice.say(f"{name} is downloaded ({format_bytes(done.total_bytes)}).", "accent"),
            self.notice.error,
        )
        job.changed.connect(ended)
        self._enable()

    def _create(self) -> None:
        if model := self.table.selected:
            self._context.go("Archetypes", NewOnBase(model.model))
