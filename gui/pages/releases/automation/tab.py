"""The Automation tab: each archetype's stage, and the chosen one's readiness, settings and cycles."""

from functools import partial

from greenroom.core.client import Client, Cycle, PipelineStatus, Progress
from greenroom.core.schema.automation import LoopStage

from ....context import Context
from ....observe import Observable, Value, watch
from ....theme import GAP, PAD, TIGHT
from ....widgets.basics import Button, Label
from ....widgets.layout import card, column, row, scrolling
from ....widgets.notices import Notice, ProgressRow, ask
from ....widgets.stat_row import StatRow
from ....wording import joined, moment
from ...page import Page
from .cycles import CYCLES_SHOWN, LOOKS, Cycles, Marks, check_marks
from .diagram import AutomationDiagram
from .settings import AutomationForm

_TOPICS = {"automation", "archetypes", "trajectories", "releases"}


class AutomationTab(Page):
    def __init__(self, context: Context, name: Value[str | None]) -> None:
        super().__init__(context)
        self._name, self._news = name, Observable()
        self._found: PipelineStatus | None = None
        self._ticks, self._asking, self._stale = 0, False, False
        self.diagram, self.notice = AutomationDiagram(context.store, name.set), Notice()
        self._summary, self._schedule = Label(wrap=True), Label(kind="small")
        self._run = Button("Run now", self._ask_run, icon="play", kind="primary", tip="Run one cycle now")
        self._cancel = Button("Cancel the cycle", self._ask_cancel)
        self._progress = ProgressRow(self._ask_cancel)
        self._verdict, self._conditions, self._health = Label(kind="badge"), Marks(), Marks()
        self._figures = StatRow("Last day", "Last week", "Scored", "Used")
        self.settings, self.cycles = AutomationForm(context), Cycles(context)
        state = row((column(self._summary, self._schedule, gap=TIGHT), 1), self._cancel, self._run, gap=PAD)
        heading = row(Label("Readiness", "heading"), None, self._verdict)
        readiness = card(heading, self._conditions, self._figures, None, gap=PAD)
        cards = column(
            card(self.diagram, state, self._progress, self.notice, gap=PAD),
            row((readiness, 6), (card(self.settings, None), 5), gap=PAD),
            card(Label("Cycles", "heading"), self.cycles),
            card(Label("Health", "heading"), self._health),
            None,
            gap=PAD,
            margin=(0, 0, GAP, 0),
        )
        self._content = scrolling(cards)
        self._content.hide()
        self._banner = Notice(dismissable=False)
        self.setLayout(column(self._banner, (self._content, 1)))
        context.store.status.changed.connect(self._tick)
        news = (self._news, *map(context.store.changes, _TOPICS))
        watch(self, self._refresh, *news, pause_ms=700, at_once=(name, context.bridge.link))

    def _tick(self) -> None:
        """Refresh on some status ticks, since progress and health change with no event."""
        self._ticks += 1
        if (self._found and self._found.progress) or self._ticks % 10 == 0:
            self._news.changed.emit()

    def _refresh(self) -> None:
        bridge, name = self.context.bridge, self._name.value
        if self._found and self._found.archetype != name:
            self.notice.hide()
        if name is None or not bridge.connected:
            self._lost("Automation appears here once there is an archetype, and the engine answers.")
            return
        # One at a time: on a busy engine, a newer question would forever leave the older unanswered.
        self._stale = self._asking
        if not self._asking:
            self._asking = True

            def look(client: Client) -> tuple[PipelineStatus, dict[str, LoopStage], list[Cycle]]:
                return client.pipeline(name), client.pipeline_stages(), client.cycles(name, limit=CYCLES_SHOWN + 1)

            bridge.call(look, lambda found: self._draw(name, *found), self._lost, always=self._answered)

    def _answered(self) -> None:
        self._asking = False
        if self._stale:
            self._refresh()

    def _lost(self, problem: str) -> None:
        self._found = None
        self._content.hide()
        self._banner.say(problem)

    def _draw(self, name: str, found: PipelineStatus, everyone: dict[str, LoopStage], cycles: list[Cycle]) -> None:
        if name != self._name.value:
            return
        self._found, cycle, data = found, found.cycle, found.data
        self._banner.say("\n".join(f"{one.name}: {one.detail}" for one in found.health if not one.ok), "warning")
        self._content.show()
        status = cycle.status if cycle else ""
        stopped = cycle is not None and found.stage not in ("record", "serve")
        self.diagram.draw(everyone, found, LOOKS[status][2] if stopped else "accent")
        self._summary.setText(found.summary)
        self._schedule.setText(_schedule(found))
        self._run.relabel("Resume" if status == "paused" else "Run now", "play")
        self._run.setEnabled(status != "running")
        self._cancel.setVisible(status == "paused")
        self._progress.setVisible(status == "running")
        if cycle and status == "running":
            self._progress.set(found.progress or Progress(message="Starting"))
            self._progress.cancel.setEnabled(not cycle.cancelling)
            if cycle.cancelling:
                self._progress.label.setText("Stopping…")
        self._verdict.say(*(("Ready", "accent") if found.readiness.ready else ("Not ready", "warning")))
        self._conditions.set(check_marks(found.readiness.conditions, "warning"))
        self._figures.set(*(f"{count:,}" for count in (data.last_day, data.last_week, data.scored, data.used)))
        self._health.set(check_marks(found.health, "danger"))
        self.settings.draw(name, found.settings)
        self.cycles.draw(cycles)

    def _ask_run(self) -> None:
        if (found := self._found) is None:
            return
        start = partial(self._start, found.archetype)
        if found.readiness.ready or (found.cycle and not found.cycle.ended):
            start(False)
            return
        detail = f"{found.readiness.unmet}\n\nA cycle scores first, and trains only if that makes it ready."
        answers = {"Run the cycle": partial(start, False), "Train anyway": partial(start, True)}
        ask(self, f"{found.archetype} is not ready.", detail, answers)

    def _start(self, name: str, force: bool) -> None:
        self.notice.hide()
        self.context.bridge.call(lambda client: client.start_cycle(name, force=force), failed=self.notice.error)

    def _ask_cancel(self) -> None:
        if self._found and (cycle := self._found.cycle):
            end = partial(self.context.bridge.call, lambda c: c.cancel_cycle(cycle.cycle), failed=self.notice.error)
            detail = "Its run is cancelled too, and nothing is deployed. Scores given so far are kept."
            ask(self, f"Cancel cycle {cycle.cycle}?", detail, {"Cancel the cycle": end}, refuse="Let it go on")


def _schedule(found: PipelineStatus) -> str:
    settings, due = found.settings, found.next_cycle_at
    every = f"Every {settings.interval_hours:g} h" if settings.enabled else "Automation is off"
    return joined(every, f"next at {moment(due)}" if due else None, f"live: {found.live_version}")
