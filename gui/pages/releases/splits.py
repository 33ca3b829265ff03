"""The Deployment tab: what is live and why, a candidate's share, the audit trail, and the weights that answered."""

from typing import NamedTuple

from greenroom.core.client import Client, Release, ReleaseEntry, Usage, WeightsUsed

from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Choice, Label
from ...widgets.deploying import DeployDialog, roll_back
from ...widgets.layout import card, column, row, scrolling
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import DASH, moment
from ..page import Page
from .live_card import LiveCard
from .split_card import SplitCard

REFRESH_MS = 300
_TONES = {"refuse": "warning", "withdraw": "danger", "rollback": "warning", "deploy": "accent"}
_TRAIL: list[Column[ReleaseEntry]] = [
    Column("When", lambda e: moment(e.time), figure=lambda e: e.id),
    Column("What", lambda e: e.what, tone=lambda e: _TONES.get(e.action)),
    Column("Version", lambda e: e.version),
    Column("By", lambda e: e.actor),
    Column("Gate", lambda e: e.verdict, tone=lambda e: "warning" if e.forced else None),
    Column("Why", lambda e: e.explanation, wide=True),
]
_WEIGHTS: list[Column[WeightsUsed]] = [
    Column("Version", lambda w: w.version),
    Column("SHA-256", lambda w: w.sha256[:12] if w.sha256 else DASH, tip=lambda w: w.sha256 or "No adapter"),
    Column("Backend", lambda w: w.backend),
    Column("Check", lambda w: w.problem or "As intended", tone=lambda w: "danger" if w.problem else None, wide=True),
    Column("Replies", lambda w: f"{w.replies:,}", figure=lambda w: w.replies),
    Column("Since the last change", lambda w: f"{w.recent:,}", figure=lambda w: w.recent),
    Column("Last used", lambda w: moment(w.last_used), figure=lambda w: w.last_used),
]


class _Reading(NamedTuple):
    release: Release
    history: list[ReleaseEntry]
    usage: Usage


class DeploymentTab(Page):
    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name = name
        self._reading: _Reading | None = None
        self._warnings = Label(kind="small", tone="warning", wrap=True)
        self.notice = Notice()
        self._dialog = DeployDialog(context, self, self.notice)
        self._other = Choice("Another version")
        self._other.setMinimumWidth(190)
        self._other.currentIndexChanged.connect(self._enable)
        self._deploy = Button("Deploy…", self._offer, icon="rocket-launch")
        self._return = Button("Return to it", self._return_to, tip="Roll back to this version, without the gate")
        others = row(Label("Another version", "small"), self._other, self._deploy, self._return, None)
        self._live = LiveCard(context, self.notice, self._warnings, others)
        self.split = SplitCard(context, self._dialog, self.notice)
        self.trail = RecordTable("Audit trail", _TRAIL, lambda e: e.id, "Deploys and rollbacks are listed here.")
        self.trail.picked.connect(self._show_entry)
        self._entry, self._verified = Label(kind="small", wrap=True), Label(wrap=True)
        self.weights = RecordTable(
            "Weights that answered", _WEIGHTS, lambda w: (w.version, w.sha256, w.backend, w.intended), "No replies yet."
        )
        self.trail.setMinimumHeight(170)
        self.weights.setMinimumHeight(120)
        trail = card(Label("Audit trail", "heading"), self.trail, self._entry)
        weights = card(Label("Weights that answered", "heading"), self._verified, self.weights)
        self._body = scrolling(column(self._live, self.split, (trail, 2), (weights, 1), gap=PAD))
        self.setLayout(column(self.notice, (self._body, 1)))
        name.changed.connect(self._turn)
        store = context.store
        at_once = (name, store.archetypes, store.settings)
        watch(self, self._fetch, store.changes("releases"), pause_ms=REFRESH_MS, at_once=at_once)
        self._draw(None)

    def _turn(self) -> None:
        """Clear the tab, so that no button acts on one archetype while another is named."""
        self.context.bridge.forget(self)
        self.notice.hide()
        self._draw(None)

    def _fetch(self) -> None:
        archetype = self.context.store.archetype(self._name.value)
        if archetype is None or not self.context.bridge.connected:
            return
        name = archetype.name

        def read(client: Client) -> _Reading:
            return _Reading(client.release(name), client.release_history(name), client.release_usage(name))

        self.context.bridge.call(read, self._draw, self.notice.error, key=self)

    def _draw(self, reading: _Reading | None) -> None:
        self._reading = reading
        self._body.setVisible(reading is not None)
        if reading is None:
            return
        release, history, usage = reading
        archetype = self.context.store.archetype(release.archetype)
        self._live.draw(release)
        self._warnings.say("\n".join(release.warnings))
        versions = [*(version.version for version in reversed(archetype.versions if archetype else [])), "base"]
        labels = {version: f"{version} (rolled back)" for version in release.rolled_back}
        self._other.offer((labels.get(version, version), version) for version in versions if version != release.live)
        self.split.draw(release)
        self.trail.set_rows(history)
        self.weights.set_rows(usage.weights)
        self._verified.say(usage.summary, {True: "accent", False: "danger", None: "muted"}[usage.verified])
        self._show_entry()
        self._enable()

    def _enable(self) -> None:
        was_live = {entry.previous for entry in self._reading.history} if self._reading else set()
        self._deploy.setEnabled(self._other.value is not None)
        self._return.setEnabled(self._other.value in was_live)

    def _show_entry(self) -> None:
        self._entry.say(self.trail.selected.explanation if self.trail.selected else None)

    def _offer(self) -> None:
        self._dialog.offer(self._name.value or "", self._other.value)

    def _return_to(self) -> None:
        roll_back(self.context, self._name.value or "", self.notice, self._other.value)
