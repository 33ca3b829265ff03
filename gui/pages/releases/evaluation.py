"""The Benchmarks tab: an archetype's suites, and what they say of two versions."""

from functools import partial
from typing import NamedTuple

from greenroom.core.client import Client, Comparison, GatePolicy, Suite, Verdict
from greenroom.core.schema.evaluation import format_confidence, format_score
from greenroom.core.schema.names import BASE

from ...context import Context
from ...observe import Value, watch
from ...theme import PAD
from ...widgets.basics import Button, Choice, Label, Line
from ...widgets.layout import Bounded, card, column, frame, row, stack
from ...widgets.notices import Empty, JobStarter, Notice, ask
from ...widgets.table import Column, RecordTable
from ...wording import DASH
from ..page import Page
from .changed_items import ChangedItems
from .deploy_dialog import DeployDialog
from .suite_dialogs import GateDialog, SuiteDialog

_PURPOSE = (
    "A suite is a held-out file, a judge or a game that every version is scored on. "
    "Without one, nothing can show that a new version beats the live one."
)
_OUTCOMES = {
    "passed": ("It passes. ", "accent"),
    "failed": ("It does not pass. ", "danger"),
    "not_shown": ("", "muted"),
}
_SUITES_IN_VIEW = 4


class _Row(NamedTuple):
    suite: Suite
    found: Comparison | None

    def figure(self, field: str) -> float | None:
        return getattr(self.found, field, None)

    def score(self, field: str) -> str:
        value = self.figure(field)
        return DASH if value is None else format_score(self.suite.metric, value, signed=field == "gain")

    @property
    def interval(self) -> str:
        ends = self.found.interval if self.found else ()
        return " to ".join(format_score(self.suite.metric, end, signed=True) for end in ends) or DASH

    @property
    def tone(self) -> str | None:
        low, high = self.found.interval if self.found else (0, 0)
        return "accent" if low > 0 else "danger" if high < 0 else None


def _scores(title: str, field: str) -> Column[_Row]:
    return Column(title, lambda one: one.score(field), figure=lambda one: one.figure(field))


_COLUMNS: list[Column[_Row]] = [
    Column("Suite", lambda one: one.suite.name),
    Column("Scored by", lambda one: f"{one.suite.metric} · {one.suite.dataset_name}", wide=True),
    Column("Items", lambda one: f"{one.figure('n') or one.suite.items:,}", figure=lambda one: one.suite.items),
    _scores("Base", "base_score"),
    _scores("Against", "against_score"),
    _scores("Candidate", "score"),
    _scores("Gain", "gain"),
    Column(
        "Interval",
        lambda one: one.interval,
        figure=lambda one: one.found.interval[0] if one.found else None,
        tone=lambda one: one.tone,
        tip=lambda one: f"Of the gain, at {format_confidence(one.found.confidence)}" if one.found else "Of the gain",
    ),
]


class BenchmarksTab(Page):
    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name, self._policy = name, GatePolicy()
        self._listed: tuple[str, str, list[str]] | None = None
        self._verdict: Verdict | None = None
        self._held = False
        """Whether the user has chosen the two versions, or has had them in view while the versions changed."""
        self._candidate, self._against = Choice("Candidate"), Choice("Against")
        self._compare = Button("Compare", self._run, icon="scales", kind="primary")
        self._remove = Button("Remove this suite", self._ask_to_remove, icon="trash", kind="quiet")
        self._rule, self._notice = Line(kind="small"), Notice()
        self._job = JobStarter(context.bridge, self._notice, self._enable)
        self.verdict, self.warnings = Notice(dismissable=False), Notice(dismissable=False)
        self.table = RecordTable("Suites", _COLUMNS, lambda one: one.suite.name)
        self.changes = ChangedItems(context)
        self._adding, self._gate = SuiteDialog(context, self), GateDialog(context, self)
        self._deploying = DeployDialog(context, self, self._notice)
        for choice in (self._candidate, self._against):
            choice.setMinimumWidth(140)
            choice.activated.connect(self._hold)
        pair = (self._candidate, Label("against", tone="muted"), self._against, self._compare)
        tools = (Button("Add a suite…", self._add, icon="plus"), Button("Gate…", self._edit_gate, icon="sliders"))
        said = Bounded(column(self.verdict, self.warnings), 150)
        rule = row((self._rule, 1), self._remove)
        suites = frame(column(self.table, rule, gap=0, margin=(PAD, 6, PAD, 6)), "card")
        self._body = frame(column(row(*pair, None, *tools), self._job, said, suites, (card(self.changes), 1)))
        self._empty = Empty("target", "No suite yet", _PURPOSE, Button("Add a suite…", self._add, kind="primary"))
        self._stack = stack(self._body, self._empty)
        self.setLayout(column(self._notice, (self._stack, 1)))
        self.table.picked.connect(self._show_changes)
        name.changed.connect(self._notice.hide)
        context.store.archetypes.changed.connect(self._hold_if_in_view)
        watch(self, self._refresh, name, context.store.archetypes, context.bridge.link)

    def open(self, subject: object) -> None:
        """Select a version as the candidate."""
        self._offer()
        self._candidate.choose(subject)
        self._settle_against()
        self._hold()

    def _hold(self) -> None:
        self._held = True
        self._refresh()

    def _hold_if_in_view(self) -> None:
        self._held |= self.isVisible() and bool(self._verdict and self._verdict.comparisons)

    def _offer(self) -> None:
        """List the versions, and select the newest against the live one unless the user is on another pair."""
        if (archetype := self.context.store.archetype(self._name.value)) is None:
            self._listed = None
            return
        versions = [*(one.version for one in reversed(archetype.versions)), BASE]
        if (listed := (archetype.name, archetype.live_version, versions)) != self._listed:
            pair = {self._candidate.value, self._against.value}
            stands = self._listed is not None and self._listed[0] == archetype.name and len(pair & {*versions}) == 2
            self._listed, self._held = listed, self._held and stands
            for choice in (self._candidate, self._against):
                choice.offer((f"{one} (live)" if one == archetype.live_version else one, one) for one in versions)
            if not self._held:
                self._candidate.choose(versions[0])
                self._settle_against()

    def _settle_against(self) -> None:
        live = self._listed[1] if self._listed else BASE
        self._against.choose(BASE if self._candidate.value == live else live)

    def _refresh(self) -> None:
        self._offer()
        self._enable()
        if self._listed is None or not self.context.bridge.connected:
            self.context.bridge.forget(self)
            return
        name, version, against = self._listed[0], self._candidate.value, self._against.value

        def look(client: Client) -> tuple[list[Suite], GatePolicy, Verdict]:
            suites, policy = client.suites(name), client.gate(name)
            return suites, policy, client.compare_versions(f"{name}@{version}", against=against, run=False)

        self.context.bridge.call(look, lambda found: self._draw(*found), self._notice.error, key=self)

    def _draw(self, suites: list[Suite], policy: GatePolicy, verdict: Verdict) -> None:
        self._policy, self._verdict, selected = policy, verdict, self.table.selected
        self._stack.setCurrentWidget(self._body if suites else self._empty)
        self._rule.setText(policy.rule)
        prefix, tone = _OUTCOMES[verdict.outcome]
        deploy = "Deploy…", partial(self._deploying.offer, verdict.archetype, verdict.version)
        beats_live = verdict.outcome == "passed" and self._listed is not None and verdict.against == self._listed[1]
        errors = "See its errors", partial(self.context.go, "Evaluation", f"{verdict.archetype}@{verdict.version}")
        offer = deploy if beats_live else errors if verdict.advice else None
        self.verdict.say(" ".join([prefix + verdict.reason, *verdict.advice[:1]]), tone, offer)
        every = partial(self.warnings.say, "\n".join(verdict.warnings), "warning")
        rest = (f"Show all {len(verdict.warnings)}", every) if verdict.warnings[1:] else None
        self.warnings.say("".join(verdict.warnings[:1]), "warning", rest)
        found = {one.suite: one for one in verdict.comparisons}
        self.table.set_rows([_Row(suite, found.get(suite.name)) for suite in suites])
        if suites:
            names = [suite.name for suite in suites]
            self.table.select(selected.suite.name if selected and selected.suite.name in names else names[0])
            self.table.fit_rows(min(len(suites), _SUITES_IN_VIEW), 2 * self.table.frameWidth() + 4)
        self._show_changes()

    def _show_changes(self) -> None:
        selected = self.table.selected
        self.changes.follow(self._verdict, selected.found if selected else None)
        self._enable()

    def _enable(self) -> None:
        self._compare.setEnabled(self._candidate.value != self._against.value and not self._job.busy)
        self._remove.setEnabled(self.table.selected is not None and not self._job.busy)

    def _run(self) -> None:
        target, against = f"{self._name.value}@{self._candidate.value}", self._against.value
        self._held = True
        compare = partial(Client.compare_versions, target=target, against=against)
        self._job.start(f"Comparing {target}", compare, self._compared)

    def _compared(self, verdict: Verdict) -> None:
        if not verdict.comparisons:
            # Why a suite could not be run is not stored.
            self._notice.error(verdict.reason)
        self._refresh()

    def _add(self) -> None:
        if self._name.value:
            self._adding.begin(self._name.value)

    def _edit_gate(self) -> None:
        if self._name.value:
            self._gate.begin(self._name.value, self._policy)

    def _ask_to_remove(self) -> None:
        if selected := self.table.selected:
            name, suite = selected.suite.archetype, selected.suite.name
            call = self.context.bridge.call
            remove = partial(call, lambda client: client.remove_suite(name, suite), None, self._notice.error)
            detail = "The results of its items go too. Its scores stay on record."
            ask(self, f"Remove the suite {suite} of {name}?", detail, {"Remove": remove})
