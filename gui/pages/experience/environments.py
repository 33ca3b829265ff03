"""Trying an environment by playing an episode of it."""

import random
from collections.abc import Callable

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.schema.environments import EnvironmentInfo, EpisodeTurn, PlayedEpisode

from ...bridge.calls import BackgroundCall
from ...context import Context
from ...theme import GAP, PAD, TIGHT
from ...widgets.basics import Button, Choice, Label, Line, line_edit
from ...widgets.environment_options import OptionFields
from ...widgets.form import captioned
from ...widgets.layout import Tail, card, clear, column, frame, grid, row, scrolling, stack
from ...widgets.notices import PATIENCE_MS, Empty, JobRow, Notice
from ..page import Page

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


FORM_WIDTH = 330
_PURPOSE = (
    "GRPO trains on these multi-turn tasks. Play one yourself to see what a model is told, and what earns a reward."
)


class EnvironmentsTab(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[str, EnvironmentInfo] = {}
        self._played: PlayedEpisode | None = None
        self._live = False
        self._choice, self._about, self._options = Choice("Environment"), Label(tone="muted", wrap=True), OptionFields()
        self._task = line_edit("Task", "Leave empty for a random one")
        self._start = Button("Start an episode", self._begin, icon="play-fill", kind="primary")
        self._view, self._job, self.notice = EpisodeView(), JobRow(PATIENCE_MS), Notice()
        self._action = line_edit("Your turn", "What you say or do")
        self._send, self._give_up = Button("Send", self._step, kind="primary"), Button("Give up", self._end)
        self._controls = frame(row((self._action, 1), self._send, self._give_up))
        empty = Empty("game-controller", "Try an environment", _PURPOSE)
        self._stack = stack(empty, card((self._view, 1), self._controls, gap=PAD))
        fields = (captioned("Environment", self._choice), self._about, self._options, captioned("Task", self._task))
        form = card((scrolling(column(*fields, None, gap=12)), 1), self._start)
        form.setFixedWidth(FORM_WIDTH)
        play = column((self._stack, 1), self._job, self.notice)
        self.setLayout(row(form, (play, 1), gap=PAD))
        self._choice.activated.connect(self._picked)
        self._action.returnPressed.connect(self._send.click)
        context.bridge.link.changed.connect(self._list)
        self._draw()

    def showEvent(self, event: QShowEvent) -> None:
        # Plug-ins come and go with no event.
        self._list()

    def _list(self) -> None:
        if self.isVisible() and self.context.bridge.connected:
            self.context.bridge.call(lambda client: client.environments(), self._listed, key=(self, "list"))

    def _listed(self, found: list[EnvironmentInfo]) -> None:
        self._known = {info.name: info for info in found}
        self._choice.offer((name, name) for name in self._known)
        self._describe()

    def _picked(self) -> None:
        self._task.clear()
        self._describe()

    def _describe(self) -> None:
        if info := self._known.get(self._choice.value):
            self._about.say(info.problem or info.description, "danger" if info.problem else "muted")
            self._options.offer(info.options)
        self._draw()

    def _draw(self) -> None:
        info, idle = self._known.get(self._choice.value), not self._job.busy
        self._start.setEnabled(idle and info is not None and not info.problem)
        self._send.setEnabled(idle)
        self._give_up.setEnabled(idle)
        self._action.setReadOnly(not idle)
        self._controls.setVisible(self._live)
        self._stack.setCurrentIndex(self._played is not None)
        if self._played:
            self._view.draw(self._played, live=self._live)

    def _begin(self) -> None:
        name, task, options = self._choice.value, self._task.text().strip() or None, self._options.value
        earlier = self._played.id if self._played and self._live else None
        # A named task is the same each time.
        seed = 0 if task else random.randrange(10**9)

        def start(client: Client, job: BackgroundCall) -> PlayedEpisode:
            # First, since it may hold the server's only connection.
            if earlier:
                client.end_episode(earlier)
            return client.start_episode(name, task, options=options, seed=seed, cancel=job.cancel)

        self._played, self._live = None, False
        self._ask("Starting the episode", start)

    def _step(self) -> None:
        if played := self._played:
            text = self._action.text()
            self._ask("Waiting for the answer", lambda c, job: c.step_episode(played.id, text, cancel=job.cancel))

    def _ask(self, message: str, work: Callable[[Client, BackgroundCall], PlayedEpisode]) -> None:
        def ended() -> None:
            if not job.running:
                # A failure or a cancel has ended the episode. An answer follows this, and revives it.
                self._live = False
                self._draw()

        self.notice.hide()
        job = self.context.bridge.start(message, work, self._answered, self.notice.error)
        job.changed.connect(ended)
        self._job.follow(job)
        self._draw()

    def _answered(self, played: PlayedEpisode) -> None:
        self._played, self._live = played, not played.done
        self._action.clear()
        self._draw()
        (self._action if self._live else self._start).setFocus()

    def _end(self) -> None:
        if played := self._played:
            self._live = False
            self.context.bridge.call(lambda client: client.end_episode(played.id))
            self._draw()
