"""The Versions tab: what is live and why, the lineage, the scores, and what made each version."""

import json
from functools import partial
from typing import NamedTuple

from PySide6.QtWidgets import QFormLayout

from greenroom.core.client import Archetype, Benchmark, Client, Release, Version
from greenroom.core.common.units import plural
from greenroom.core.schema.lineage import branches
from greenroom.core.schema.names import BASE

from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Label, Line
from ...widgets.files import FileDialogs
from ...widgets.layout import card, column, frame, row, scrolling
from ...widgets.notices import JobStarter, Notice
from ...wording import QUANTIZATIONS, joined, model_name, score, size, tooltip
from ..page import Page
from .deploy_dialog import DeployDialog
from .export_dialog import VersionExportDialog
from .lineage import Lineage, LineageNode
from .live_card import LiveCard
from .publish_dialog import PublishDialog
from .score_history import ScoreHistory

_FACTS = ("Score", "From", "Data", "Recipe", "Adapter")
_HEADLINES = {"learning_rate": "rate", "lora_r": "rank", "per_device_train_batch_size": "batch", "beta": "beta"}
_ACTIVITY_MS = 500


class _TabData(NamedTuple):
    archetype: Archetype
    versions: list[Version]
    benchmarks: list[Benchmark]
    release: Release


def _facts(archetype: Archetype, version: Version | None, scored: Benchmark | None) -> dict[str, str]:
    tested = f"{score(scored)} on {plural(scored.n, 'item')}, {scored.suite}" if scored else "Not benchmarked"
    base, bits = (version or archetype).base, (version and version.quantization) or archetype.quantization
    facts = {"Score": tested, "From": joined(model_name(base), QUANTIZATIONS[bits])}
    if version:
        facts["Adapter"] = joined(size(version.bytes), f"SHA-256 {version.sha256[:12]}")
    if made := version and version.provenance:
        shown = (f"{label} {made.recipe[key]}" for key, label in _HEADLINES.items() if key in made.recipe)
        facts["From"] = facts["From"] if made.parent == BASE else f"{made.parent}, on {facts['From']}"
        facts["Data"] = f"{plural(made.rows, 'row')} of {made.dataset_name}"
        facts |= {"Teacher": ", ".join(made.distilled_from)} if made.distilled_from else {}
        facts["Recipe"] = joined(str(made.recipe.get("method", "sft")).upper(), plural(made.steps, "step"), *shown)
    elif version:
        facts["Data"] = "Not known: it was trained elsewhere"
    return facts


class VersionsTab(Page):
    """Opens a version's name."""

    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name = name
        self._reading: _TabData | None = None
        self._wanted: str | None = None
        self.notice = Notice()
        self._job = JobStarter(context.bridge, self.notice)
        self._deploying = DeployDialog(context, self, self.notice)
        self._exporting = VersionExportDialog(context, self, self.notice)
        self._publishing = PublishDialog(context, self, self.notice)

        self._live = LiveCard(context, self.notice)

        self.lineage, self.history = Lineage(), ScoreHistory()
        self.lineage.picked.connect(self._draw_details)
        self.history.rescaled.connect(self._draw_lineage)
        self._import = Button("Import…", self._choose_adapter, icon="download-simple", tip="Add a PEFT LoRA’s folder")
        train = Button("Train", lambda: context.go("Training", name.value), icon="plus", tip="Train the next version")
        self._hint = Label("Each finished training run adds a version here.", "small", wrap=True)
        heading = row(Label("Lineage", "heading"), None, self._import, train)
        tree = card(heading, self._job, (self.lineage, 1), self._hint)

        self._title = Line(kind="heading")
        self._deploy = Button("Deploy…", self._offer_deploy, icon="rocket-launch", kind="primary")
        self._export = Button("Export…", self._offer_export, icon="export")
        self._publish = Button("Publish…", self._offer_publish, tip="Upload it to the Hugging Face Hub")
        self._run = Button("", lambda: self.context.go("Training", self._version and self._version.run), kind="quiet")
        benchmark = Button("Benchmark", self._open_benchmarks, icon="target")
        self._form = QFormLayout(horizontalSpacing=PAD, verticalSpacing=6)
        self._form.setContentsMargins(0, 0, 0, 0)
        self._values = {title: Label(wrap=True) for title in _FACTS}
        for title, value in self._values.items():
            self._form.addRow(Label(title, tone="muted"), value)
        buttons = row(self._deploy, benchmark, self._export, self._publish, None)
        details = card(row((self._title, 1), self._run), (scrolling(self._form), 1), buttons)

        beside = column((self.history, 1), (details, 1), gap=PAD)
        self._body = frame(column(self._live, (row((tree, 1), (beside, 1), gap=PAD), 1), gap=PAD))
        self.setLayout(column(self.notice, (self._body, 1)))
        self._body.hide()
        name.changed.connect(self._turn)
        # A split changes no archetype, but is told of there.
        store = context.store
        watch(self, self._fetch, store.activity, pause_ms=_ACTIVITY_MS, at_once=(name, store.archetypes))

    def open(self, subject: object) -> None:
        if isinstance(subject, str):
            self._wanted = subject
            self._fetch()

    def _turn(self) -> None:
        """Clear the tab, so that no button acts on one archetype while another is named."""
        self.context.bridge.forget(self)
        self._reading = None
        self.notice.hide()
        self._body.hide()
        self.lineage.set_rows([])

    def _fetch(self) -> None:
        if self.context.store.archetype(self._name.value) is None or not self.context.bridge.connected:
            return
        name = self._name.value or ""

        def read(c: Client) -> _TabData:
            return _TabData(c.archetype(name), c.versions(name), c.benchmarks(name), c.release(name))

        self.context.bridge.call(read, self._draw, self.notice.error, key=self)

    def _draw(self, reading: _TabData) -> None:
        self._reading = reading
        self._live.draw(reading.release)
        self._hint.setVisible(not reading.versions)
        self.history.show_scores(reading.archetype, reading.benchmarks)
        self._draw_lineage()
        self._body.show()

    def _draw_lineage(self) -> None:
        if not (reading := self._reading):
            return
        archetype, release, nodes = reading.archetype, reading.release, []
        for branch in branches(reading.versions):
            name, scored = branch.name, self.history.scores.get(branch.name)
            marks = [
                ("live", "accent", name == release.live),
                ("on trial", "warning", release.split is not None and name == release.split.candidate.version),
                ("rolled back", "muted", name in release.rolled_back and name != release.live),
            ]
            badges = {mark: tone for mark, tone, applies in marks if applies}
            nodes.append(LineageNode(branch, archetype.color, badges, scored.shown if scored else ""))
        self.lineage.draw(nodes)
        if any(node.branch.name == self._wanted for node in nodes):
            self.lineage.select(self._wanted)
            self._wanted = None
        if self.lineage.selected is None:
            self.lineage.select(nodes[0].branch.name)
        self._draw_details()

    @property
    def _chosen(self) -> str:
        return self.lineage.selected.branch.name if self.lineage.selected else BASE

    @property
    def _version(self) -> Version | None:
        return self.lineage.selected.branch.version if self.lineage.selected else None

    def _draw_details(self) -> None:
        if not (reading := self._reading):
            return
        version, chosen = self._version, self._chosen
        self._title.setText(f"{reading.archetype.name}@{chosen}")
        latest = version.benchmark if version else reading.archetype.base_benchmark
        facts = _facts(reading.archetype, version, self.history.scores.get(chosen, latest))
        for title, value in self._values.items():
            value.setText(facts.get(title, ""))
            self._form.setRowVisible(value, title in facts)
        recipe = version.provenance.recipe if version and version.provenance else {}
        keys = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in recipe.items())
        self._values["Recipe"].setToolTip(tooltip("\n".join(keys)))
        self._run.relabel(f"Open run {version.run}" if version else "", "arrow-square-out")
        self._run.setVisible(bool(version and version.run))
        self._deploy.setEnabled(chosen != reading.release.live)
        self._export.setEnabled(version is not None)
        self._publish.setEnabled(version is not None)

    def _offer_deploy(self) -> None:
        self._deploying.offer(self._name.value or "", self._chosen)

    def _offer_export(self) -> None:
        self._exporting.offer(f"{self._name.value}@{self._chosen}")

    def _offer_publish(self) -> None:
        self._publishing.offer(f"{self._name.value}@{self._chosen}")

    def _open_benchmarks(self) -> None:
        self.context.go("Releases", (self._name.value, "Benchmarks", self._chosen))

    def _choose_adapter(self) -> None:
        name = self._name.value or ""
        if folder := FileDialogs(self, self.context.preferences).folder("Choose a PEFT LoRA’s folder"):
            add = partial(Client.import_version, name=name, adapter=folder)
            self._job.start(f"Importing {folder.name}", add, self._imported)

    def _imported(self, version: Version) -> None:
        state = "It is live." if version.live else "It waits for a deploy."
        self.notice.say(f"Imported {version.archetype}@{version.version}. {state}", "accent")
        if version.archetype == self._name.value:
            self.open(version.version)
