"""Picks a base model and its quantization, says whether it fits, and downloads it."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFileDialog, QWidget

from greenroom.core.client import CatalogueModel, Client, Fit
from greenroom.core.common.units import format_bytes, format_count
from greenroom.core.schema.models import Quantization

from ..context import Context
from ..observe import Value, watch
from ..wording import QUANTIZATIONS, fit_verdict, joined, model_name
from .basics import Button, Choice, Label, line_edit
from .form import captioned
from .layout import column, frame, row
from .notices import JobStarter, Notice

_STARTERS_BELOW = 10**9


def availability(model: CatalogueModel) -> str:
    return "downloaded" if model.downloaded else f"{format_bytes(model.download_bytes)} download"


def _standing(model: CatalogueModel) -> str | None:
    """Return a model's tier, or else how large it is."""
    return model.tier or ("starter" if model.parameters < _STARTERS_BELOW else format_count(model.parameters))


class ModelPicker(QWidget):
    edited = Signal()

    def __init__(self, context: Context, *, advises: bool = True) -> None:
        """The advice is on what to train here, so it is left out for a model that only answers."""
        super().__init__()
        self._advises = advises
        self._context, machine = context, context.bridge.machine
        self.context_length = Value[int | None](None)
        self._chosen = Value("")
        self._models = Choice("Base model")
        self._models.activated.connect(self._pick_model)
        self._other = line_edit("Hub id or folder", f"A Hub id such as Qwen/Qwen3-0.6B, or a folder on {machine}")
        self._other.textEdited.connect(self.edited)
        # Not at every key: each estimate for an unknown id asks the Hub.
        self._other.editingFinished.connect(self._settle)
        browse = Button("Browse…", self._browse, icon="folder-open")
        self._other_row = frame(row((self._other, 1), browse))
        # The dialog would show this machine's folders.
        browse.setVisible(context.bridge.remote is None)
        options = ((label, value) for value, label in QUANTIZATIONS.items())
        self._quantization = Choice("Quantization", options, width=140)
        self._quantization.activated.connect(self._pick)
        self._about, self._advice = Label(kind="small", wrap=True), Label(kind="small", wrap=True)
        self._download = Button("Download", self._start_download, icon="download-simple")
        self._outcome, self._fit = Notice(), Notice(dismissable=False)
        self._job = JobStarter(context.bridge, self._outcome, self._describe)
        self._chosen.changed.connect(self._outcome.hide)
        base = captioned("Base model", row((self._models, 1), self._download))
        choices = row((base, 1), captioned("Quantization", self._quantization))
        self.setLayout(column(choices, self._other_row, self._about, self._advice, self._job, self._outcome, self._fit))
        self._advice.setVisible(advises)
        store = context.store
        store.catalogue.changed.connect(self._offer)
        self._offer()
        watch(self, self._describe, self._chosen, store.catalogue)
        watch(self, self._estimate, self._chosen, self.context_length, store.catalogue, pause_ms=200)

    @property
    def model(self) -> str:
        return str(self._models.value or self._other.text().strip())

    @property
    def quantization(self) -> Quantization:
        quantization: Quantization = self._quantization.value
        return quantization

    def set(self, model: str, quantization: Quantization) -> None:
        listed = self._models.choose(model)
        if not listed:
            self._models.choose("")
        self._other.setText("" if listed else model)
        self._quantization.choose(quantization)
        self._chosen.set(model)

    def set_default(self) -> None:
        """Select the default model, unless the user never set it and a smaller one is suggested here."""
        store = self._context.store
        if catalogue := store.catalogue.value:
            model, sizes = catalogue.default_model, {entry.model: entry.parameters for entry in catalogue.models}
            settings = filter(None, map(store.setting, ("base_model", "model_tier")))
            if model in sizes and all(setting.source == "default" for setting in settings):
                model = min(model, catalogue.suggestion.model, key=sizes.__getitem__)
            self.set(model, catalogue.default_quantization)

    def _offer(self) -> None:
        catalogue = self._context.store.catalogue.value
        options = []
        for model in catalogue.models if catalogue else []:
            suggested = (
                "suggested" if self._advises and catalogue and model.model == catalogue.suggestion.model else None
            )
            label = joined(model_name(model.model), _standing(model), availability(model), suggested)
            options.append((label, model.model))
        self._models.offer([*options, ("Another Hub id or a folder…", "")])
        # So that the last choice is not hidden below the others.
        self._models.setMaxVisibleItems(self._models.count())
        # What was set before the catalogue arrived may turn out to be in it.
        self._models.choose(self.model)

    def _pick_model(self) -> None:
        self._pick()
        if not self._models.value:
            self._other_row.show()
            self._other.setFocus()

    def _pick(self) -> None:
        self._chosen.set(self.model)
        self.edited.emit()

    def _settle(self) -> None:
        if self.model != self._chosen.value:
            self._chosen.set(self.model)

    def _browse(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Choose a model's folder"):
            self._other.setText(folder)
            self._pick()

    def _describe(self) -> None:
        catalogue = self._context.store.catalogue.value
        listed = next((item for item in catalogue.models if item.model == self.model), None) if catalogue else None
        self._other_row.setVisible(not self._models.value)
        # Of other names, only a Hub id has the form owner/name.
        self._download.setVisible(not listed.downloaded if listed else len(self.model.strip(".~").split("/")) == 2)
        self._download.setEnabled(not self._job.busy)
        gated = "gated: accept its licence on the Hub first" if listed and listed.gated else None
        facts = (listed.description.rstrip("."), f"{listed.max_context:,} tokens of context") if listed else ()
        self._about.say(joined(*facts, gated))
        if catalogue:
            advice = catalogue.suggestion
            name = f"{model_name(advice.model)}, {QUANTIZATIONS[advice.quantization].lower()}"
            self._advice.setText(f"Suggested for {self._context.bridge.machine}: {name}. {advice.reason}")

    def _estimate(self) -> None:
        model, quantization, bridge = self.model, self.quantization, self._context.bridge
        tokens = self.context_length.value
        if not model:
            bridge.forget(self)
            self._fit.hide()
            return
        self._fit.say("Estimating the memory it needs…")
        estimate = partial(Client.estimate, model=model, quantization=quantization, context_length=tokens)
        bridge.call(estimate, self._estimated, self._fit.error, key=self)

    def _estimated(self, fit: Fit) -> None:
        verdict, tone = fit_verdict(fit)
        weights, working = format_bytes(fit.weight_bytes), format_bytes(fit.working_bytes)
        self._fit.say(f"{verdict}\nIts weights take {weights}, and a conversation {working}.", tone)

    def _start_download(self) -> None:
        model = self.model
        download, ready = partial(Client.download, model=model), f"{model} is downloaded."
        self._job.start(f"Downloading {model}", download, lambda _: self._outcome.say(ready, "accent"))
