"""An episode that is played by hand: its turns, and what it has earned."""

from PySide6.QtWidgets import QWidget

from greenroom.core.schema.environments import EpisodeTurn, PlayedEpisode

from ...theme import GAP, PAD, TIGHT
from ...widgets.basics import Label, Line
from ...widgets.layout import Tail, clear, column, frame, grid, row, scrolling

ACROSS = 4


def _figure(value: float) -> str:
    return f"{round(value, 3) + 0:,g}"


def _turn(turn: EpisodeTurn, last: bool) -> QWidget:
    if turn.role == "assistant":
        said = Label(turn.content or "(silence)", tone="" if turn.content else "muted", wrap=True)
        return frame(row((column(), 1), (frame(column(said, margin=(13, 9, 9, 9)), "bubble"), 3)))
    words = Label(turn.content, tone="muted" if turn.role == "system" else "", wrap=True)
    earned = " · ".join(f"{name} {_figure(value)}" for name, value in turn.rewards.items())
    return frame(column(words, *([Label(earned, "small", wrap=True)] if earned and not last else []), gap=TIGHT))


class EpisodeView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._task, self._state = Line(kind="strong"), Label(kind="badge")
        self._total = Label(kind="figure")
        self._turns, self._numbers = column(gap=12), grid()
        area = scrolling(column(self._turns, None, margin=(0, 0, GAP, 0)))
        self._tail = Tail(area.verticalScrollBar())
        heading = row((self._task, 1), self._state, Label("Reward", "small"), self._total)
        self.setLayout(column(heading, (area, 1), self._numbers, gap=PAD))

    def draw(self, played: PlayedEpisode, *, live: bool) -> None:
        self._task.setText(f"{played.environment} · {played.task}")
        state = ("Your turn", "accent") if live else ("Finished", "") if played.done else ("Not finished", "warning")
        self._state.say(*state)
        self._total.setText(_figure(played.reward))
        self._total.setAccessibleName(f"Reward: {self._total.text()}")
        clear(self._turns)
        for turn in played.turns:
            self._turns.addWidget(_turn(turn, played.done and turn is played.turns[-1]))
        self._tail.following = True
        clear(self._numbers)
        line = 0
        for title, numbers in (("Rewards", played.rewards), ("Statistics", played.stats)):
            if numbers:
                self._numbers.addWidget(Label(title, "strong"), line, 0)
            for place, (name, value) in enumerate(numbers.items()):
                figure = Label(_figure(value))
                figure.setAccessibleName(f"{name}: {figure.text()}")
                cell = frame(column(Line(name, "small"), figure, gap=0))
                self._numbers.addWidget(cell, line + place // ACROSS, 1 + place % ACROSS)
            line += -(-len(numbers) // ACROSS)
        for place in range(ACROSS + 1):
            self._numbers.setColumnStretch(place, 1)
