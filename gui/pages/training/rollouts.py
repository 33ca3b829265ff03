"""The browser of what the model wrote during a run."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from PySide6.QtCore import QTimer
from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Rollout, RolloutPage
from greenroom.core.common.units import plural
from greenroom.core.schema.training import RolloutQuery

from ...bridge.calls import Bridge
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Observable, Value, debounce
from ...theme import PAD, TIGHT
from ...widgets.basics import Button, Choice, Label, Line, line_edit, page_buttons
from ...widgets.form import FieldInput, captioned
from ...widgets.layout import clear, column, frame, row, scrolling
from ...widgets.markdown import Prose
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import figure, joined, number, one_line

PAGE_ROWS = 100
# A search reads every rollout, so a slow one is repeated seldom enough to leave the run its time.
REST_FACTOR = 10


class RolloutFeed(Observable):
    """Fetches rollouts. `reading` says whether new rows would move something that the user is looking at."""

    def __init__(self, bridge: Bridge, reading: Callable[[], bool]) -> None:
        super().__init__()
        self._bridge, self._reading = bridge, reading
        self.run: int | None = None
        self.query: dict[str, Any] = {}
        self.rollouts: list[Rollout] | None = None
        """None until the first answer."""
        self.page = self.total = self.unseen = 0
        self.error = ""
        self._rested_at = 0.0
        self._busy = False

    @property
    def ready(self) -> bool:
        return not self._busy and time.monotonic() >= self._rested_at

    def ask(self, run: int | None, query: dict[str, Any]) -> None:
        if run != self.run:
            self.rollouts, self.total, self.unseen, self.page = None, 0, 0, 0
            self.changed.emit()
        self.run, self.query = run, query
        self._fetch(0, self._replace)

    def switch_to(self, page: int) -> None:
        self._fetch(page, self._turned)

    def poll(self) -> None:
        self._fetch(0, self._polled)

    def _fetch(self, page: int, take: Callable[[int, RolloutPage], None]) -> None:
        run, query, known, began = self.run, self.query, self.total, time.monotonic()
        if run is None:
            return

        def work(client: Client) -> RolloutPage:
            # Rows that came since would push the ones just read onto the next page.
            shifted = take == self._turned and query["order"] == "newest"
            arrived = max(client.rollouts(run, **query, limit=1).total - known, 0) if shifted else 0
            return client.rollouts(run, **query, offset=page * PAGE_ROWS + arrived, limit=PAGE_ROWS)

        def done(found: RolloutPage) -> None:
            now = time.monotonic()
            self._busy, self._rested_at, self.error = False, now + (now - began) * REST_FACTOR, ""
            take(page, found)
            self.changed.emit()

        self._busy = True
        self._bridge.call(work, done, self._failed, key=self)

    def _replace(self, page: int, found: RolloutPage) -> None:
        self.page, self.rollouts, self.total, self.unseen = page, found.rollouts, found.total, 0

    def _turned(self, page: int, found: RolloutPage) -> None:
        if self.query["order"] == "newest" and found.total >= self.total:
            self.page, self.rollouts, self.unseen = page, found.rollouts, found.total - self.total
        else:
            self._replace(page, found)

    def _polled(self, page: int, found: RolloutPage) -> None:
        # Fewer than before: a resumed run has dropped its last steps, and these rows may be among them.
        if self.rollouts and found.total >= self.total and (self.page or self._reading()):
            self.unseen = found.total - self.total
        else:
            self._replace(page, found)

    def _failed(self, message: str) -> None:
        self._busy, self.error = False, message
        self.changed.emit()


POLL_MS = 1000
TYPING_MS = 250
_KINDS = (("All kinds", None), ("Rollouts", "rollout"), ("Validation", "validation"), ("Samples", "sample"))
# Marks what was not learned from.
_ICONS: dict[str, tuple[str, str | int]] = {"validation": ("flask", "muted")}
_ORDERS = (("Newest", "newest"), ("Best", "best"), ("Worst", "worst"))
_SPEAKERS = {"system": "Rules", "user": "Environment", "assistant": "Policy"}


class Row(NamedTuple):
    place: int
    rollout: Rollout


def _reward(row: Row) -> str:
    return "failed" if row.rollout.error else number(row.rollout.reward, "{:.3f}")


def _tone(row: Row) -> str | None:
    return "danger" if row.rollout.error else None


_COLUMNS = (
    Column[Row]("Step", lambda r: f"{r.rollout.step:,}", figure=lambda r: r.rollout.step),
    Column[Row]("Prompt", lambda r: one_line(r.rollout.prompt), icon=lambda r: _ICONS.get(r.rollout.kind), wide=True),
    Column[Row]("Completion", lambda r: one_line(r.rollout.error or r.rollout.completion), tone=_tone, wide=True),
    Column[Row]("Reward", _reward, figure=lambda r: r.rollout.reward, tone=_tone),
)


class RolloutView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._facts, self._rewards = Label(kind="small", wrap=True), Label(wrap=True)
        names = ("Prompt", "Completion", "Reference", "The judge's explanation")
        self._texts = [Prose(name, size="body") for name in names]
        self._parts = [frame(captioned(text.accessibleName(), text)) for text in self._texts]
        self._scores = frame(captioned("Rewards", self._rewards))
        self._error, self._stats = Label(tone="danger", wrap=True), Label(wrap=True)
        self._stats_part = frame(captioned("Stats", self._stats))
        self._turns = column(gap=10)
        self._shown: Rollout | None = None
        below = (*self._parts, self._scores, self._stats_part)
        body = column(self._facts, self._error, self._turns, *below, None, gap=10, margin=(PAD, 10, TIGHT, 10))
        self.setLayout(column(frame(column(scrolling(body), margin=1), "card")))

    def show_rollout(self, rollout: Rollout) -> None:
        if rollout == self._shown:
            return
        self._shown = rollout
        facts = (f"step {rollout.step:,}", plural(rollout.tokens, "token"), "cut off" if rollout.cut_off else None)
        self._facts.setText(joined(rollout.kind.capitalize(), *facts))
        self._error.say(rollout.error and f"It failed, and was left out: {rollout.error}")
        self._show_turns(rollout.transcript)
        said = (None, None) if rollout.transcript else (rollout.prompt, rollout.completion)
        texts = (*said, rollout.reference, rollout.explanation)
        for part, view, text in zip(self._parts, self._texts, texts, strict=True):
            part.setVisible(text is not None)
            view.set_text(text or "")
        totals = {"Weighted sum": rollout.reward, "Advantage in its group": rollout.advantage}
        scores = [*rollout.rewards.items(), *((name, value) for name, value in totals.items() if value is not None)]
        self._rewards.setText("\n".join(f"{name}: {figure(value, 3)}" for name, value in scores))
        self._scores.setVisible(bool(scores))
        self._stats.setText("\n".join(f"{name}: {figure(value, 3)}" for name, value in rollout.stats.items()))
        self._stats_part.setVisible(bool(rollout.stats))

    def _show_turns(self, transcript: list[dict[str, str]]) -> None:
        clear(self._turns)
        for turn in transcript:
            role = turn.get("role", "")
            text = Prose(_SPEAKERS.get(role, role), turn.get("content", ""), "body")
            speaker = Label(text.accessibleName(), "small", "accent" if role == "assistant" else "")
            self._turns.addWidget(frame(column(speaker, text, gap=TIGHT)))


class RolloutBrowser(QWidget):
    def __init__(self, context: Context, shown: Value[int | None]) -> None:
        super().__init__()
        self._store, self._shown = context.store, shown
        self.feed = RolloutFeed(context.bridge, self._reading)
        self._listed: list[Rollout] | None = None
        self._stale = False
        self._kind, self._order = Choice("Kind", _KINDS), Choice("Order", _ORDERS)
        self._step = FieldInput(RolloutQuery, "step", "At step", unset="Any step")
        self._search = line_edit("Search", "Search prompts and completions")
        for widget, width in ((self._kind, 116), (self._order, 100), (self._step, 110)):
            widget.setFixedWidth(width)
        self.table = RecordTable("Completions", _COLUMNS, lambda r: (r.place, r.rollout.kind, r.rollout.step))
        self.table.disable_sorting()
        self.view, self._problem, self._count = RolloutView(), Notice(dismissable=False), Line(kind="small")
        self._fresh = Button("", self._ask, kind="quiet", tip="The list holds still while you read it")
        self._back, self._next = page_buttons(self._turn, "quiet")
        pager = row((self._count, 1), self._fresh, self._back, self._next, gap=TIGHT, margin=(9, 0, 0, 0))
        listing = frame(column((self.table, 1), pager, gap=2, margin=6), "card")
        filters = [column(part, None, gap=0) for part in (self._search, self._step, self._kind, self._order)]
        tools = row((filters[0], 1), *filters[1:])
        self.setLayout(column(tools, self._problem, (row((listing, 3), (self.view, 2), gap=10), 1)))

        self._typed = debounce(self, TYPING_MS, self._ask)
        self._clock = QTimer(self, interval=POLL_MS)
        self._clock.timeout.connect(self._poll)
        for choice in (self._kind, self._order):
            choice.activated.connect(self._ask)
        for edited in (self._search.textEdited, self._step.edited):
            edited.connect(lambda: self._typed.start())
        self.table.picked.connect(self._draw_view)
        self.feed.changed.connect(self._draw)
        self._store.run_metrics.changed.connect(self._moved_on)
        shown.changed.connect(self._turned)
        ActionBinding(self, Command.FIND, self._search.setFocus, "Find in the samples")

    def showEvent(self, event: QShowEvent) -> None:
        self._clock.start()
        if self.feed.run == self._shown.value:
            self._poll()
        else:
            self._ask()

    def hideEvent(self, event: QHideEvent) -> None:
        self._clock.stop()

    def _reading(self) -> bool:
        return self.table.selected is not None or self.table.verticalScrollBar().value() > 0

    def _moved_on(self) -> None:
        self._stale = True

    def _poll(self) -> None:
        if self._stale and self.feed.ready and not self.window().isMinimized():
            self._stale = False
            self.feed.poll()

    def _turned(self) -> None:
        if self._shown.value not in (None, self.feed.run):
            self._search.clear()
            self._step.set(None)
            self._kind.choose(None)
            self._order.choose("newest")
            if self.isVisible():
                self._ask()

    def _ask(self) -> None:
        if self._step.valid:
            self.table.select(None)
            self.table.scrollToTop()
            narrowed = {"kind": self._kind.value, "step": self._step.value, "search": self._search.text().strip()}
            self.feed.ask(self._shown.value, {**narrowed, "order": self._order.value})

    def _turn(self, by: int) -> None:
        self.table.select(None)
        self.table.scrollToTop()
        self.feed.switch_to(self.feed.page + by)

    def _draw(self) -> None:
        feed, run = self.feed, self._store.run(self.feed.run)
        rewarded = bool(run and any(stage.recipe.method == "grpo" for stage in run.recipe.in_stages()))
        self._kind.setVisible(rewarded or bool(run and run.teachers))
        self._order.setVisible(rewarded)
        self.table.setColumnHidden(len(_COLUMNS) - 1, not rewarded)
        self.table.empty = self._why_empty(bool(run and run.active))
        first = feed.page * PAGE_ROWS
        if feed.rollouts is not self._listed:
            self._listed = feed.rollouts
            self.table.set_rows([Row(place, rollout) for place, rollout in enumerate(feed.rollouts or [], first)])
        last = first + len(feed.rollouts or [])
        self._count.setText(f"{first + 1:,}–{last:,} of {feed.total:,}" if feed.rollouts else "")
        self._back.setEnabled(feed.page > 0)
        self._next.setEnabled(last < feed.total)
        self._fresh.relabel(f"Show {feed.unseen:,} new", "arrow-clockwise")
        self._fresh.setVisible(feed.unseen > 0)
        self._problem.say(feed.error, "danger", ("Try again", self._ask))
        self._draw_view()

    def _why_empty(self, active: bool) -> str:
        query = self.feed.query
        if self.feed.rollouts is None:
            return ""
        if query["kind"] or query["search"] or query["step"] is not None:
            return "Nothing matches."
        return "The model answers a few prompts at each evaluation." if active else "This run kept no samples."

    def _draw_view(self) -> None:
        chosen = self.table.selected or next(iter(self.table.rows), None)
        self.view.setVisible(chosen is not None)
        if chosen:
            self.view.show_rollout(chosen.rollout)
