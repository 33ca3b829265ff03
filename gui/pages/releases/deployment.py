"""The Deployment tab: what is live and why, a candidate's share, the audit trail, and the weights that answered."""

from functools import partial
from typing import NamedTuple

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Release, ReleaseEntry, Split, SplitSide, Usage, WeightsUsed
from greenroom.core.schema.archetypes import Strategy
from greenroom.core.schema.releases import ROLLBACK_P

from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.layout import card, column, frame, row, scrolling
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import DASH, figure, moment, number
from ..page import Page
from .deploy_dialog import DeployDialog, roll_back
from .live_card import LiveCard

_COLUMNS: list[Column[tuple[str, SplitSide]]] = [
    Column("Side", lambda r: r[0]),
    Column("Version", lambda r: r[1].version, wide=True),
    Column("Requests", lambda r: f"{r[1].requests:,}", figure=lambda r: r[1].requests),
    Column("Errors", lambda r: f"{r[1].errors:,}", figure=lambda r: r[1].errors),
    Column("Error rate", lambda r: number(r[1].error_rate, "{:.1%}"), figure=lambda r: r[1].error_rate),
    Column("Scored", lambda r: f"{r[1].rewards:,}", figure=lambda r: r[1].rewards),
    Column("Mean reward", lambda r: figure(r[1].mean_reward, 3), figure=lambda r: r[1].mean_reward),
]


class SplitCard(QWidget):
    """Shows the current gradual or test release, or else the last one until another version goes live."""

    def __init__(self, context: Context, dialog: DeployDialog, outcome: Notice) -> None:
        super().__init__()
        self._context, self._dialog, self._outcome = context, dialog, outcome
        self._split: Split | None = None
        self._title, self._evidence = Line(kind="heading"), Label(wrap=True)
        self._callers = Button("Callers…", partial(self._offer, "test"), icon="users-three")
        widen = Button("Widen…", partial(self._offer, "gradual"), icon="arrows-out-line-horizontal")
        complete = Button("Complete…", partial(self._offer, "immediate"), icon="check", tip="Make it live for everyone")
        end = Button("End", self._end, icon="x", tip="Send everyone back to the live version")
        self._buttons = frame(row(self._callers, widen, complete, end))
        self.table = RecordTable("Both sides", _COLUMNS, lambda pair: pair[0])
        self.table.setFixedHeight(96)
        self.setLayout(column(card(row((self._title, 1), self._buttons), self.table, self._evidence)))

    def draw(self, release: Release) -> None:
        split = self._split = release.split or release.last_split
        over = split and split.ended_at and release.why and release.why.time >= split.ended_at
        self.setVisible(split is not None and not over)
        if split is None:
            return
        title = f"{split.strategy.capitalize()} release of {split.candidate.version} to {split.audience}"
        self._title.setText(f"{title}, ended {moment(split.ended_at)}" if split.ended_at else title)
        self._buttons.setVisible(split.ended_at is None)
        self._callers.setVisible(split.strategy == "test")
        self.table.set_rows([("Live", split.live), ("Candidate", split.candidate)])
        self._evidence.say(split.ending or _evidence(split), "warning" if split.ending else "muted")

    def _offer(self, strategy: Strategy) -> None:
        if split := self._split:
            self._dialog.offer(split.archetype, split.candidate.version, strategy, split)

    def _end(self) -> None:
        if split := self._split:
            roll_back(self._context, split.archetype, self._outcome, split.live.version)


def _evidence(split: Split) -> str:
    if split.strategy == "test":
        return "These callers were picked by hand, so the sides are not compared, and it is not rolled back by itself."
    return (
        f"No evidence that it is worse: p = {split.errors_p:.2g} for errors, and {split.rewards_p:.2g} for rewards. "
        f"It is rolled back when either falls to {ROLLBACK_P}. {split.outlook}"
    ).strip()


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


class _TabData(NamedTuple):
    release: Release
    history: list[ReleaseEntry]
    usage: Usage


class DeploymentTab(Page):
    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name = name
        self._reading: _TabData | None = None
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

        def read(client: Client) -> _TabData:
            return _TabData(client.release(name), client.release_history(name), client.release_usage(name))

        self.context.bridge.call(read, self._draw, self.notice.error, key=self)

    def _draw(self, reading: _TabData | None) -> None:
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
