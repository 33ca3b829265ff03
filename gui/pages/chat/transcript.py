"""The turns of a conversation. Only a stretch of them is built, so a long one opens as quickly as a short one."""

from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QAbstractButton, QApplication, QWidget

from greenroom.core.client import Turn

from ...bridge.store import WindowState
from ...theme import MARGIN
from ...widgets.basics import Button
from ...widgets.layout import READING_WIDTH, Tail, clear, column, frame, row, scrolling
from ...widgets.markdown import Prose
from .session import Session
from .turns import Actions, ExchangeView, TurnView

TURNS_AT_ONCE = 20
_WIDEST_SIDE = 430


def _place_of(turns: list[Turn], turn: int | None) -> int | None:
    return next((p for p, found in enumerate(turns) if any(s.id == turn for s in found.sides or [found])), None)


class Transcript(QWidget):
    def __init__(self, store: WindowState, actions: Actions) -> None:
        super().__init__()
        self._store, self._actions = store, actions
        self._session: Session | None = None
        self._turns: list[Turn] = []
        self._length = self._first = self._end = 0
        """How many turns there are to show, and which of them are built."""
        self.views: list[TurnView] = []
        self._live: ExchangeView | None = None
        self._sought: tuple[int, str] | None = None
        self._anchor: TurnView | None = None
        self._earlier = Button("Show earlier messages", self._show_earlier, kind="quiet")
        self._later = Button("Show later messages", self._show_later, kind="quiet")
        self._past, self._present = column(gap=MARGIN), column(gap=MARGIN)
        self._body = frame(column(self._earlier, self._past, self._later, self._present, gap=MARGIN))
        area = scrolling(column(row(None, (self._body, 1000), None, gap=0), None, margin=MARGIN))
        self.setLayout(column(area))
        self._bar = area.verticalScrollBar()
        self._tail = Tail(self._bar)
        self._bar.rangeChanged.connect(self._hold_anchor)
        self._bar.actionTriggered.connect(self._drop_anchor)

    def seek(self, turn: int, text: str) -> None:
        """Scroll to this turn and mark the text in it, as soon as it is among those drawn."""
        self._sought = (turn, text)

    def draw(self, session: Session) -> None:
        pending, before = session.pending, (self._first, self._end)
        begun = (self._live and self._live.exchange) is not pending
        fresh = session is not self._session or not self._turns
        changed = fresh or begun or session.turns is not self._turns
        if changed:
            self._measure(session, at_end=fresh or (begun and pending is not None))
        if begun:
            clear(self._present)
            self._live = ExchangeView(self._store, pending) if pending else None
            if self._live:
                self._present.addWidget(self._live)
        sought = _place_of(self._turns, self._sought[0]) if self._sought else None
        if sought is not None and not self._first <= sought < self._end:
            self._first = max(sought - TURNS_AT_ONCE // 2, 0)
            self._end = min(self._first + TURNS_AT_ONCE, self._length)
        if changed or before != (self._first, self._end):
            self._build()
        if self._sought and sought is not None and sought < self._end:
            self._reveal(self.views[sought - self._first], self._sought[1])
        if self._live:
            self._live.draw()

    def _measure(self, session: Session, *, at_end: bool) -> None:
        # What an edit would replace is out of view while the edit is answered.
        cut = _place_of(session.turns, session.pending.replaces) if session.pending else None
        length = len(session.turns) if cut is None else cut
        if at_end:
            self._first, self._end = max(length - TURNS_AT_ONCE, 0), length
            self._anchor, self._tail.following = None, True
        else:
            room = TURNS_AT_ONCE if self._end == self._length else 0
            self._end = min(self._end + room, length)
            self._first = min(self._first, max(self._end - TURNS_AT_ONCE, 0))
        if session.pending:
            self._sought = None
        self._session, self._turns, self._length = session, session.turns, length

    def _build(self) -> None:
        """Build the views of the turns in range, keeping those that have not changed."""
        old, focus = {view.turn.id: view for view in self.views}, QApplication.focusWidget()
        held = next((place for place, view in enumerate(self.views) if focus and view.isAncestorOf(focus)), None)
        wanted = self._turns[self._first : self._end]
        kept = [old.pop(turn.id) if turn.id in old and old[turn.id].turn == turn else None for turn in wanted]
        for view in old.values():
            self._anchor = None if view is self._anchor else self._anchor
            self._past.removeWidget(view)
            view.hide()
            view.deleteLater()
        self.views = [
            view or TurnView(self._store, turn, self._actions) for view, turn in zip(kept, wanted, strict=True)
        ]
        for place, view in enumerate(self.views):
            view.set_busy(self._live is not None)
            view.set_last(self._live is None and view.turn.id == self._turns[-1].id)
            if kept[place] is None:
                self._past.insertWidget(place, view)
        if focus and held is not None and held < len(kept) and kept[held] is None:
            self._refocus(self.views[held], focus.accessibleName())
        widest = max([len(turn.sides) for turn in wanted] + [len(self._live.exchange.sides) if self._live else 0])
        self._body.setMaximumWidth(max(READING_WIDTH, widest * _WIDEST_SIDE))
        self._earlier.setVisible(self._first > 0)
        self._later.setVisible(self._end < self._length)

    def _refocus(self, view: TurnView, name: str) -> None:
        """Return the keyboard focus to a turn that has been rebuilt."""
        view.show()
        buttons = [button for button in view.findChildren(QAbstractButton) if button.isVisible() and button.isEnabled()]
        if buttons:
            next((button for button in buttons if button.accessibleName() == name), buttons[0]).setFocus()

    def _reveal(self, view: TurnView, text: str) -> None:
        self._sought = None
        for words in self.findChildren(Prose):
            words.mark(text if view.isAncestorOf(words) else "")
        self._anchor_at(view)

    def _anchor_at(self, view: TurnView) -> None:
        self._anchor = view
        view.installEventFilter(self)
        self._hold_anchor()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Move and watched is self._anchor:
            self._hold_anchor()
        return False

    def _hold_anchor(self) -> None:
        """Keep the anchor in view until the user scrolls, since texts find their heights one after another."""
        if self._anchor:
            self._bar.setValue(self._anchor.y())
            self._tail.following = False

    def _drop_anchor(self) -> None:
        self._anchor = None

    def _show_earlier(self) -> None:
        top, self._first = self.views[0], max(self._first - TURNS_AT_ONCE, 0)
        self._build()
        self._anchor_at(top)

    def _show_later(self) -> None:
        self._end = min(self._end + TURNS_AT_ONCE, self._length)
        self._anchor, self._tail.following = None, False
        self._build()
