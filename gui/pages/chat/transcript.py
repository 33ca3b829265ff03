"""The messages of a conversation, with the reply that is streaming in."""

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Reply, Turn
from greenroom.core.schema.units import plural

from ...bridge.store import Store
from ...theme import MARGIN, TIGHT
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.form import Fold
from ...widgets.layout import Tail, centered, clear, column, frame, row, scrolling
from ...widgets.markdown import Markdown, Prose
from ...widgets.notices import JobRow
from ...wording import joined
from .session import Exchange, Session

# A long conversation opens at its end, and the rest is built on request.
TURNS_AT_ONCE = 40
_ENDINGS = {"length": "cut off at the length limit", "cancelled": "stopped", "error": "ended by an error"}


def _said(text: str) -> QWidget:
    words = Prose("Your message")
    words.set_text(text)
    words.setMaximumWidth(560)
    return frame(row(None, frame(column(words, margin=(13, 9, 9, 9)), "bubble"), margin=(60, 0, 0, 0)))


def _weights(reply: Reply) -> str | None:
    return reply.version if reply.step is None else f"run {reply.run} · step {reply.step:,}"


def _facts(reply: Reply) -> str:
    speed = None if reply.tokens_per_second is None else f"{reply.tokens_per_second:.1f} tokens/s"
    backend = None if reply.backend == "local" else reply.backend
    took = f"{reply.latency_ms / 1000:.1f} s"
    return joined(backend, speed, plural(reply.tokens, "token"), took, _ENDINGS.get(reply.finish_reason))


class ReplyView(QWidget):
    def __init__(self, name: str, color: str | int) -> None:
        super().__init__()
        self._text = ""
        self.version, self.facts = Label(kind="badge"), Line(kind="small")
        self.body, self._reasoning = Markdown(f"Reply from {name}"), Label(tone="muted", wrap=True)
        self._fold = Fold("Reasoning", column(self._reasoning, margin=(20, 0, 0, 0)))
        self._fallback, self.job = Label(kind="small", tone="warning", wrap=True), JobRow()
        self._copy = Button("", self._copy_text, icon="copy", kind="quiet", tip="Copy this reply")
        who = row(Glyph("dot", color), Label(name, "strong"), gap=TIGHT)
        heading = row(who, self.version, (self.facts, 1), self._copy)
        content = column(self._fallback, self._fold, self.job, self.body, margin=(20, 0, 0, 0))
        self.setLayout(column(heading, content, gap=TIGHT))
        for part in (self.version, self._fold, self._fallback):
            part.hide()

    def _write(self, text: str, reasoning: str) -> None:
        self._text = text
        self.body.set_text(text)
        self.body.setVisible(bool(text))
        self._reasoning.setText(reasoning.strip())
        self._fold.setVisible(bool(reasoning.strip()))

    def show_turn(self, turn: Turn) -> None:
        self._write(turn.content, turn.reply.reasoning if turn.reply else "")
        if turn.reply:
            self.version.say(_weights(turn.reply))
            self.facts.setText(_facts(turn.reply))
            self._fallback.say(turn.reply.fallback)

    def show_exchange(self, exchange: Exchange) -> None:
        self._write(exchange.text, exchange.reasoning)
        # Open while it is all there is to read.
        self._fold.unfold(not exchange.text)
        if exchange.text or exchange.reasoning:
            self.job.hide()
        else:
            self.job.follow(exchange.job)

    def _copy_text(self) -> None:
        QGuiApplication.clipboard().setText(self._text)


class Transcript(QWidget):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._session: Session | None = None
        self._turns: list[Turn] = []
        self._first = 0
        self._live: tuple[Exchange, ReplyView] | None = None
        self._earlier = Button("Show earlier messages", self._show_earlier, kind="quiet")
        self._past, self._present = column(gap=MARGIN), column(gap=MARGIN)
        body = column(self._earlier, self._past, self._present, gap=MARGIN)
        area = scrolling(column(centered(body), None, margin=MARGIN))
        self.setLayout(column(area))
        self._tail = Tail(area.verticalScrollBar())

    def draw(self, session: Session) -> None:
        if session is not self._session or session.turns is not self._turns:
            self._draw_past(session)
        pending = session.pending
        if self._live and self._live[0] is not pending:
            self._live = None
            clear(self._present)
        if pending:
            if self._live is None:
                self._live = (pending, self._reply_view(pending.target.partition("@")[0]))
                self._present.addWidget(_said(pending.prompt))
                self._present.addWidget(self._live[1])
                self._tail.following = True
            self._live[1].show_exchange(pending)

    def _draw_past(self, session: Session) -> None:
        kept = len(self._turns)
        if session is not self._session or not kept or session.turns[:kept] != self._turns:
            clear(self._past)
            kept = self._first = max(len(session.turns) - TURNS_AT_ONCE, 0)
            self._tail.following = True
        self._session, self._turns = session, session.turns
        for turn in session.turns[kept:]:
            self._past.addWidget(self._turn_view(turn))
        self._earlier.setVisible(self._first > 0)

    def _reply_view(self, name: str) -> ReplyView:
        return ReplyView(name, self._store.color(name))

    def _turn_view(self, turn: Turn) -> QWidget:
        if turn.role == "user":
            return _said(turn.content)
        view = self._reply_view(turn.reply.archetype if turn.reply else turn.role)
        view.show_turn(turn)
        return view

    def _show_earlier(self) -> None:
        end, self._first = self._first, max(self._first - TURNS_AT_ONCE, 0)
        self._tail.following = False
        for place, turn in enumerate(self._turns[self._first : end]):
            self._past.insertWidget(place, self._turn_view(turn))
        self._earlier.setVisible(self._first > 0)
