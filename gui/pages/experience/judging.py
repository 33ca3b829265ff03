"""The Judge tab: runs a judge over trajectories, and lists its scores and explanations."""

from functools import partial

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.judging import VERDICTS_LISTED, JudgedTrajectory, Judging, JudgingPlan

from ...context import Context
from ...observe import watch
from ...theme import PAD
from ...widgets.archetype_choice import CurrentArchetype
from ...widgets.basics import Button, Choice, Line, check_box
from ...widgets.form import captioned
from ...widgets.layout import card, column, frame, row
from ...widgets.notices import JobStarter, Notice
from ...widgets.table import Column, RecordTable
from ...wording import joined, number, one_line, shortened
from ..page import NeedsArchetypes, Page
from .scored_pane import ScoredPane

_PURPOSE = "A judge compares an archetype's trajectories of one scenario, and scores each from 0 to 1 by its rubric."
_COLUMNS: list[Column[JudgedTrajectory]] = [
    Column("Group", lambda v: shortened(v.group, 24), tip=lambda v: f"{v.group}\nTrajectory {v.trajectory_id}"),
    Column("Score", lambda one: number(one.score, "{:.2f}"), figure=lambda one: one.score),
    Column("Prompt", lambda one: one.opening, wide=True),
    Column(
        "Explanation",
        lambda one: one_line(one.explanation),
        tone=lambda one: "warning" if one.score is None else None,
        wide=True,
    ),
]


def _describe(plan: JudgingPlan) -> str:
    if not plan.trajectories:
        return "No trajectory waits for the judge."
    alone = f"{plan.alone:,} with no other to be compared with" if plan.alone else None
    work = f"{plan.trajectories:,} to score in {plural(plan.groups, 'group')}"
    return joined(work, plural(plan.calls, "call"), alone)


class JudgingTab(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        store = context.store
        self._plan: JudgingPlan | None = None
        self._unscored: list[JudgedTrajectory] = []
        """From the last judging; why one was left so is not stored."""
        self._who, self._judge = CurrentArchetype(store), Choice("Judge")
        self._window, self._again = Choice("Window", [("Every window", None)]), check_box("Score judged ones again")
        self._rubric, self._summary = Line(kind="small"), Line(kind="small")
        self._start = Button("Score them", self._score, icon="scales", kind="primary")
        self.advice, self.notice = Notice(dismissable=False), Notice()
        self._job = JobStarter(context.bridge, self.notice, lambda: self._planned(self._plan))
        self.table = RecordTable("Verdicts", _COLUMNS, lambda one: one.trajectory_id, "None has been judged yet.")
        self._pane, self._cut = ScoredPane(), Line(kind="small")
        edit = Button("Edit the rubric", lambda: context.go("Archetypes", self._who.value), kind="quiet")
        choices = ((captioned(one.accessibleName(), one), 1) for one in (self._who, self._window, self._judge))
        foot = row((self._summary, 1), self._again, self._start)
        form = card(row(*choices, gap=PAD), row((self._rubric, 1), edit), self.advice, foot, self._job, self.notice)
        verdicts = frame(column(self.table, self._cut, margin=6), "card")
        body = frame(column(Line(_PURPOSE, tone="muted"), form, row((verdicts, 3), (self._pane, 2)), gap=PAD))
        self.setLayout(column(NeedsArchetypes(context, body, "scales", "No archetype to judge", _PURPOSE)))
        for choice in (self._who, self._window):
            choice.activated.connect(self._turned)
        self._judge.activated.connect(self._refresh)
        self._again.clicked.connect(self._refresh)
        self.table.picked.connect(self._open)
        watch(self, self._refresh, store.archetypes, store.changes("trajectories"), context.bridge.link, pause_ms=1000)

    def open(self, subject: object) -> None:
        """Select an archetype by name."""
        if self._who.choose(subject):
            self._turned()

    def _turned(self) -> None:
        self._unscored = []
        self.notice.hide()
        self._refresh()

    def _refresh(self) -> None:
        store, bridge = self.context.store, self.context.bridge
        self._judge.offer([("Choose who judges", None), *((one.name, one.name) for one in store.archetypes.value)])
        if (archetype := store.archetype(self._who.value)) is None or not bridge.connected:
            self._planned(None)
            return
        name, judge, window, again = archetype.name, self._judge.value, self._window.value, self._again.isChecked()
        self._rubric.setText(f"Rubric's goal: {one_line(archetype.rubric.goal) or 'none'}")

        def look(client: Client) -> tuple[list[str], list[JudgedTrajectory], JudgingPlan | None]:
            windows = [one.window_id for one in client.trajectory_windows(archetype=name)]
            plan = client.plan_judging(name, judge, window=window, again=again) if judge else None
            return windows, client.verdicts(name, window=window), plan

        bridge.call(look, lambda found: self._arrived(*found), self.notice.error, key=self)

    def _arrived(self, windows: list[str], verdicts: list[JudgedTrajectory], plan: JudgingPlan | None) -> None:
        chosen = self._window.value
        self._window.offer([("Every window", None), *((f"{window} UTC", window) for window in windows)])
        if self._window.value != chosen:
            self._refresh()
        judged = {one.trajectory_id for one in verdicts}
        self.table.set_rows([*(one for one in self._unscored if one.trajectory_id not in judged), *verdicts])
        self._cut.say(f"The newest {VERDICTS_LISTED}." if len(verdicts) >= VERDICTS_LISTED else None)
        self._planned(plan)
        if self.table.selected is None:
            self._open()

    def _planned(self, plan: JudgingPlan | None) -> None:
        self._plan = plan
        self._summary.setText(_describe(plan) if plan else "Any archetype can judge, here or on another backend.")
        self.advice.say("\n".join(plan.warnings) if plan else None, "warning")
        self._start.setEnabled(plan is not None and plan.calls > 0 and not self._job.busy)

    def _score(self) -> None:
        name, judge, window, again = self._who.value, self._judge.value, self._window.value, self._again.isChecked()
        score = partial(Client.judge, name=name, judge_model=judge, window=window, again=again)
        self._job.start("Judging", score, partial(self._scored, name, self._plan.warnings if self._plan else []))

    def _scored(self, name: str, known: list[str], done: Judging) -> None:
        unscored = [one for one in done.verdicts if one.score is None]
        self._unscored = unscored if name == self._who.value else []
        lines = [f"{'Stopped. ' * done.stopped}Scored {done.scored:,} of {done.trajectories:,} for {name}."]
        lines += [warning for warning in done.warnings if warning not in known]
        lines += [one.explanation for one in unscored[:1]]
        self.notice.say("\n".join(lines), "warning" if done.unscored or done.stopped else "accent")
        self._refresh()

    def _open(self) -> None:
        bridge, pane = self.context.bridge, self._pane
        if (one := self.table.selected) is None:
            bridge.forget(pane)
            pane.hide()
            return
        heading = "Unscored" if one.score is None else f"Score {one.score:.2f}"
        bridge.call(
            lambda client: client.trajectory(one.trajectory_id),
            lambda found: pane.draw(heading, one.explanation, found.messages),
            lambda problem: pane.draw(heading, problem, []),
            key=pane,
        )
