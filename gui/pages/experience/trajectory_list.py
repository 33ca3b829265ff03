"""The filters, and a page of the trajectories that pass them. The engine sorts, so any number is as quick."""

from typing import Any

from PySide6.QtCore import QObject

from greenroom.core.client import Client
from greenroom.core.schema.trajectories import TrajectoryPage, TrajectorySummary, WindowSummary, count_trajectories

from ...context import Context
from ...observe import Observable, debounce
from ...theme import TIGHT
from ...widgets.basics import Button, Choice, Line, line_edit, page_buttons
from ...widgets.layout import column, frame, row
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import figure, moment, shortened

PAGE_ROWS = 200
TYPING_MS = 250
_JUDGE_COLUMN = 4
_SOURCES = {
    "recorded": "Recorded",
    "imported": "Imported",
    "api": "API",
    "chat": "Chat",
    "trace": "Traces",
    "environment": "Environments",
}
_STATES = {"open": "Still open", "unscored": "Unscored", "scored": "Scored", "judged": "Judged"}
_ORDERS = {
    "Newest": ("start_time", True),
    "Oldest": ("start_time", False),
    "Best reward": ("total_reward", True),
    "Worst reward": ("total_reward", False),
    "Best judged": ("ai_judge_reward", True),
    "Worst judged": ("ai_judge_reward", False),
    "Most steps": ("step_count", True),
    "By scenario": ("group", False),
}


def _score(value: float | None) -> str:
    return "" if value is None else figure(value, 3)


def _choice(name: str, anything: str, options: dict[str, str]) -> Choice:
    return Choice(name, [(anything, None), *((label, value) for value, label in options.items())])


class TrajectoryList(Observable):
    """The trajectory list, whose two widgets are `bar` and `card`. It changes when a page has arrived."""

    def __init__(self, context: Context, parent: QObject, notice: Notice) -> None:
        super().__init__(parent)
        self._bridge, self._store, self._notice = context.bridge, context.store, notice
        self.page: TrajectoryPage | None = None
        self.windows: list[WindowSummary] = []
        self._offset = 0
        self._asking = self._outdated = False
        self.search = line_edit("Search", "Search prompts and ids")
        self.who, self.window = _choice("Archetype", "Any archetype", {}), _choice("Window", "Any hour", {})
        self.source, self._state = _choice("Source", "Any source", _SOURCES), _choice("State", "Any state", _STATES)
        self._order = Choice("Order", _ORDERS.items())
        columns: list[Column[TrajectorySummary]] = [
            Column("Started", lambda t: moment(t.start_time / 1000), tone=lambda _: "muted"),
            Column(
                "Archetype",
                lambda t: shortened(t.archetype or "", 16),
                icon=lambda t: ("dot", self._store.color(t.archetype)),
            ),
            Column("Prompt", lambda t: t.opening or t.trajectory_id, wide=True),
            Column(
                "Reward", lambda t: "open" if t.end_time is None else _score(t.total_reward), lambda t: t.total_reward
            ),
            Column("Judge", lambda t: _score(t.ai_judge_reward), lambda t: t.ai_judge_reward),
        ]
        self.table = RecordTable("Trajectories", columns, lambda t: t.trajectory_id, "Nothing matches.")
        self.table.disable_sorting()
        self._count = Line(kind="small")
        self._back, self._next = page_buttons(lambda by: self._ask(self._offset + by * PAGE_ROWS), "quiet")
        self._fresh = Button("Refresh", self.reload, kind="quiet", tip="The list holds still while you read it")
        self._fresh.hide()
        pager = row((self._count, 1), self._fresh, self._back, self._next, gap=TIGHT, margin=(9, 0, 0, 0))
        self.card = frame(column((self.table, 1), pager, gap=2, margin=6), "card")
        choices = (self.who, self.window, self.source, self._state, self._order)
        self.bar = row((self.search, 4), *((choice, 3) for choice in choices))
        self._typed = debounce(self, TYPING_MS, self.restart)
        self.search.textEdited.connect(lambda: self._typed.start())
        for signal in (choice.activated for choice in choices):
            signal.connect(self.restart)
        self._store.archetypes.changed.connect(self._offer_archetypes)
        self._offer_archetypes()

    @property
    def filters(self) -> dict[str, Any]:
        chosen = {"archetype": self.who, "window_id": self.window, "source": self.source, "state": self._state}
        given = {name: choice.value for name, choice in chosen.items()} | {"text": self.search.text().strip()[:1000]}
        return {name: value for name, value in given.items() if value}

    def narrow_to(self, archetype: str, source: str) -> None:
        self.search.clear()
        for choice in (self.who, self.window, self._state):
            choice.choose(None)
        self.who.choose(archetype)
        self.source.choose(source)
        self.restart()

    def restart(self) -> None:
        self._ask(0)

    def reload(self) -> None:
        self._ask(self._offset)

    def refresh(self) -> None:
        """Refetch after a change in the engine, one request at a time, or steady recording would starve them all."""
        if self._asking:
            self._outdated = True
        else:
            self._ask(self._offset, asked=False)

    def _offer_archetypes(self) -> None:
        self.who.offer([("Any archetype", None), *((a.name, a.name) for a in self._store.archetypes.value)])

    def _ask(self, offset: int, *, asked: bool = True) -> None:
        filters, (sort, descending) = self.filters, self._order.value

        def work(client: Client) -> tuple[TrajectoryPage, list[WindowSummary]]:
            page = client.trajectories(sort=sort, descending=descending, offset=offset, limit=PAGE_ROWS, **filters)
            return page, client.trajectory_windows()

        self._asking, self._outdated = True, False
        self._bridge.call(work, lambda got: self._take(offset, *got, asked=asked), self._fail, key=self)

    def _fail(self, message: str) -> None:
        self._asking = False
        # A lost engine has its own banner.
        if self._bridge.connected:
            self._notice.error(message)

    def _take(self, offset: int, page: TrajectoryPage, windows: list[WindowSummary], *, asked: bool) -> None:
        self._asking = False
        if offset and not page.trajectories:
            self._ask(max(page.total - 1, 0) // PAGE_ROWS * PAGE_ROWS)
            return
        reading = self.table.selected is not None or self.table.verticalScrollBar().value() > 0
        held = not asked and reading and self.page is not None and page.total > self.page.total
        self._fresh.setVisible(held)
        self.windows = windows
        if not held:
            self._draw(offset, page, asked=asked)
        if not self.window.view().isVisible():
            hours = [(f"{w.window_id} · {w.trajectories:,}", w.window_id) for w in windows]
            chosen = self.window.value
            gone = [(chosen, chosen)] if chosen and all(chosen != w.window_id for w in windows) else []
            self.window.offer([("Any hour", None), *hours, *gone])
        self.changed.emit()
        if self._outdated:
            self.refresh()

    def _draw(self, offset: int, page: TrajectoryPage, *, asked: bool) -> None:
        self._offset, self.page = offset, page
        self.table.set_rows(page.trajectories)
        # The prompts need the room.
        self.table.setColumnHidden(_JUDGE_COLUMN, all(one.ai_judge_reward is None for one in page.trajectories))
        if asked:
            self.table.scrollToTop()
        last = offset + len(page.trajectories)
        span = f"{offset + 1:,}–{last:,} of " if page.total > PAGE_ROWS else ""
        self._count.setText(span + count_trajectories(page.total))
        self._back.setEnabled(offset > 0)
        self._next.setEnabled(last < page.total)
