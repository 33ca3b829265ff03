"""A turn of the transcript, with the buttons that act on it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Turn
from greenroom.core.schema.attachments import split_attachments
from greenroom.core.schema.chat import Thumb

from ...bridge.store import WindowState
from ...theme import MARGIN, TIGHT
from ...widgets.basics import Button, Label, set_tone
from ...widgets.layout import column, frame, row
from ...widgets.markdown import Markdown, Prose
from ...widgets.notices import JobRow
from .attachments import folded
from .reply import ReplyView
from .session import PendingTurn
from .wrapping_columns import WrappingColumns

SIDE_WIDTH = 240
_WIDEST_MESSAGE = 560


class Actions(NamedTuple):
    """The callbacks of a turn's buttons. Each takes the turn, or its id."""

    edit: Callable[[int], None]
    regenerate: Callable[[int], None]
    continue_reply: Callable[[Turn], None]
    pick: Callable[[int], None]
    restore: Callable[[int], None]
    rate: Callable[[int, Thumb | None], None]
    correct: Callable[[Turn], None]


def _said(text: str, *tools: QWidget) -> QWidget:
    typed, attachments = split_attachments(text)
    parts = [*map(folded, attachments), *([Prose("Your message", typed)] if typed else [])]
    for part in parts:
        part.setMaximumWidth(_WIDEST_MESSAGE)
    bubble = frame(column(*parts, gap=TIGHT, margin=(13, 9, 9, 9)), "bubble")
    return frame(row(None, column(None, row(*tools, gap=0)), bubble, gap=TIGHT, margin=(20, 0, 0, 0)))


class TurnView(QWidget):
    def __init__(self, store: WindowState, turn: Turn, actions: Actions) -> None:
        super().__init__()
        self.turn, self._store, self._actions = turn, store, actions
        self._controls: list[QWidget] = []
        self._endings: list[QWidget] = []
        self.setLayout(column(self._message() if turn.reply is None else self._answer()))

    def set_busy(self, busy: bool) -> None:
        for control in self._controls:
            control.setEnabled(not busy)

    def set_last(self, last: bool) -> None:
        """Offer to continue a cut reply only at the end, where no later turn would be set aside."""
        for ending in self._endings:
            ending.setVisible(last)

    def _tools(self, *buttons: Button) -> QWidget:
        """Return a turn's buttons, with arrows to its alternatives if it has any."""
        takes, parts = self.turn.takes, row(gap=0)
        if self.turn.id in takes:
            place, noun = takes.index(self.turn.id), "reply" if self.turn.reply else "wording"
            back = Button("", lambda: self._go(place - 1), icon="caret-left", kind="quiet", tip=f"Earlier {noun}")
            on = Button("", lambda: self._go(place + 1), icon="caret-right", kind="quiet", tip=f"Later {noun}")
            back.setEnabled(place > 0)
            on.setEnabled(place + 1 < len(takes))
            parts = row(back, Label(f"{place + 1}/{len(takes)}", "small"), on, gap=0)
        self._controls.append(frame(row(parts, *buttons, gap=0)))
        return self._controls[-1]

    def _go(self, place: int) -> None:
        self._actions.restore(self.turn.takes[place])

    def _message(self) -> QWidget:
        turn = self.turn
        if turn.role == "user":
            edit = partial(self._actions.edit, turn.id or 0)
            button = Button("", edit, icon="pencil-simple", kind="quiet", tip="Edit this message")
            return _said(turn.content, self._tools(button))
        # A system message, or a reply that a script supplied as history.
        words = Markdown(f"Message from {turn.role}") if turn.role == "assistant" else Prose("System message")
        words.set_text(turn.content)
        return frame(column(row(Label(turn.role, "strong"), None, self._tools()), words, gap=TIGHT))

    def _answer(self) -> QWidget:
        turn = self.turn
        regenerate = partial(self._actions.regenerate, turn.id or 0)
        tools = self._tools(Button("", regenerate, icon="arrows-clockwise", kind="quiet", tip="Regenerate"))
        if not turn.sides:
            return self._reply(turn, tools)
        place = next(place for place, side in enumerate(turn.sides, 1) if side.id == turn.id)
        whose = f"reply {place}, from {turn.target}"
        note = f"You picked {whose}." if turn.picked else f"Continues from {whose}, unless you pick another."
        cards = WrappingColumns(SIDE_WIDTH, [self._side(place, side) for place, side in enumerate(turn.sides, 1)])
        return frame(column(cards, row((Label(note, "small", wrap=True), 1), tools), gap=TIGHT))

    def _side(self, place: int, side: Turn) -> ReplyView:
        if side.reply and side.reply.error:
            return self._reply(side, boxed=True)
        pick = Button("Picked" if side.picked else "Pick", partial(self._actions.pick, side.id or 0), kind="pick")
        pick.setAccessibleName(f"Pick reply {place}")
        pick.setAccessibleDescription("Picked" if side.picked else "")
        pick.setToolTip("Continue from this reply, and record that you prefer it")
        set_tone(pick, "accent" if side.picked else "")
        self._controls.append(pick)
        view = self._reply(side, pick, boxed=True)
        set_tone(view, "accent" if side.id == self.turn.id else "")
        return view

    def _reply(self, turn: Turn, *tools: QWidget, boxed: bool = False) -> ReplyView:
        name = turn.reply.archetype if turn.reply else turn.role
        verdicts = self._verdicts(turn, boxed) if turn.reply and not turn.reply.error else None
        ending = self._ending(turn, boxed)
        view = ReplyView(name, self._store.color(name), *tools, boxed=boxed, verdicts=verdicts, ending=ending)
        if turn.reply:
            view.show_reply(turn.reply)
        view.show_correction(turn.correction)
        return view

    def _which(self, turn: Turn, boxed: bool) -> str:
        return f" {[side.id for side in self.turn.sides].index(turn.id) + 1}" if boxed else ""

    def _ending(self, turn: Turn, boxed: bool) -> QWidget | None:
        """Return what follows a cut reply: the button that continues it, or why there is none."""
        if turn.reply is None or not turn.reply.is_cut_off:
            return None
        if cause := turn.reply.why_not_continued():
            self._endings.append(Label(cause, "small", wrap=True))
        else:
            go_on = partial(self._actions.continue_reply, turn)
            button = Button("Continue", go_on, icon="arrow-right", kind="pick", tip="Go on from where this was cut off")
            button.setAccessibleName(f"Continue reply{self._which(turn, boxed)}")
            self._controls.append(button)
            self._endings.append(frame(row(button, None)))
        return self._endings[-1]

    def _verdicts(self, turn: Turn, boxed: bool) -> QWidget:
        which = self._which(turn, boxed)
        buttons = []
        thumbs: dict[Thumb, str] = {"up": "Good", "down": "Bad"}
        for thumb, word in thumbs.items():
            given = turn.thumb == thumb
            rate = partial(self._actions.rate, turn.id or 0, None if given else thumb)
            icon = f"thumbs-{thumb}{'-fill' * given}"
            buttons.append(Button("", rate, icon=icon, kind="quiet", tip=f"{word} reply{which}"))
            buttons[-1].setAccessibleDescription("Given. Press again to take it back." * given)
        correct = partial(self._actions.correct, turn)
        buttons.append(Button("", correct, icon="note-pencil", kind="quiet", tip=f"Correct reply{which}"))
        self._controls.append(frame(row(*buttons, gap=0)))
        return self._controls[-1]


class ExchangeView(QWidget):
    """The replies that are streaming in."""

    def __init__(self, store: WindowState, exchange: PendingTurn) -> None:
        super().__init__()
        self.exchange, self._job = exchange, JobRow()
        names = [side.target.partition("@")[0] for side in exchange.sides]
        self._views = [ReplyView(name, store.color(name), boxed=len(names) > 1) for name in names]
        replies = WrappingColumns(SIDE_WIDTH, self._views) if len(names) > 1 else self._views[0]
        # In a frame of its own, since it shows itself whenever its job moves.
        self._waiting = frame(column(self._job, margin=(20, 0, 0, 0)))
        said = [_said(exchange.prompt)] if exchange.prompt else []
        self.setLayout(column(*said, column(replies, self._waiting), gap=MARGIN))
        self._job.follow(exchange.job)

    def draw(self) -> None:
        sides = self.exchange.sides
        for view, side in zip(self._views, sides, strict=True):
            view.show_side(side)
        # A reply that is being continued has text before its model has answered.
        self._waiting.setVisible(not all(side.reply and (side.text or side.reasoning or side.ended) for side in sides))
