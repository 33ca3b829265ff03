"""Both sides of a gradual or test release."""

from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Release, Split, SplitSide
from greenroom.core.schema.archetypes import Strategy
from greenroom.core.schema.releases import ROLLBACK_P

from ...context import Context
from ...widgets.basics import Button, Label, Line
from ...widgets.deploying import DeployDialog, roll_back
from ...widgets.layout import card, column, frame, row
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import figure, moment, number

_COLUMNS: list[Column[tuple[str, SplitSide]]] = [
    Column("Side", lambda r: r[0]),
    Column("Version", lambda r: r[1].version, wide=True),
    Column("Requests", lambda r: f"{r[1].requests:,}", figure=lambda r: r[1].requests),
    Column("Errors", lambda r: f"{r[1].errors:,}", figure=lambda r: r[1].errors),
    Column("Error rate", lambda r: number(r[1].error_rate, "{:.1%}"), figure=lambda r: r[1].error_rate),
    Column("Scored", lambda r: f"{r[1].rewards:,}", figure=lambda r: r[1].rewards),
    Column("Mean reward", lambda r: figure(r[1].mean_reward, 3), figure=lambda r: r[1].mean_reward),
]


class SplitCard(QWidget):
    """Shows the current gradual or test release, or else the last one until another version goes live."""

    def __init__(self, context: Context, dialog: DeployDialog, outcome: Notice) -> None:
        super().__init__()
        self._context, self._dialog, self._outcome = context, dialog, outcome
        self._split: Split | None = None
        self._title, self._evidence = Line(kind="heading"), Label(wrap=True)
        self._callers = Button("Callers…", partial(self._offer, "test"), icon="users-three")
        widen = Button("Widen…", partial(self._offer, "gradual"), icon="arrows-out-line-horizontal")
        complete = Button("Complete…", partial(self._offer, "immediate"), icon="check", tip="Make it live for everyone")
        end = Button("End", self._end, icon="x", tip="Send everyone back to the live version")
        self._buttons = frame(row(self._callers, widen, complete, end))
        self.table = RecordTable("Both sides", _COLUMNS, lambda pair: pair[0])
        self.table.setFixedHeight(96)
        self.setLayout(column(card(row((self._title, 1), self._buttons), self.table, self._evidence)))

    def draw(self, release: Release) -> None:
        split = self._split = release.split or release.last_split
        over = split and split.ended_at and release.why and release.why.time >= split.ended_at
        self.setVisible(split is not None and not over)
        if split is None:
            return
        title = f"{split.strategy.capitalize()} release of {split.candidate.version} to {split.audience}"
        self._title.setText(f"{title}, ended {moment(split.ended_at)}" if split.ended_at else title)
        self._buttons.setVisible(split.ended_at is None)
        self._callers.setVisible(split.strategy == "test")
        self.table.set_rows([("Live", split.live), ("Candidate", split.candidate)])
        self._evidence.say(split.ending or _evidence(split), "warning" if split.ending else "muted")

    def _offer(self, strategy: Strategy) -> None:
        if split := self._split:
            self._dialog.offer(split.archetype, split.candidate.version, strategy, split)

    def _end(self) -> None:
        if split := self._split:
            roll_back(self._context, split.archetype, self._outcome, split.live.version)


def _evidence(split: Split) -> str:
    if split.strategy == "test":
        return "These callers were picked by hand, so the sides are not compared, and it is not rolled back by itself."
    return (
        f"No evidence that it is worse: p = {split.errors_p:.2g} for errors, and {split.rewards_p:.2g} for rewards. "
        f"It is rolled back when either falls to {ROLLBACK_P}. {split.outlook}"
    ).strip()
