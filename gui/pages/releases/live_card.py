"""The card that shows the live version and why it is live, with Pin and Roll back."""

from PySide6.QtWidgets import QLayout, QWidget

from greenroom.core.client import Release
from greenroom.core.schema.names import BASE

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Button, Label, Line
from ...widgets.layout import Card, column, row
from ...widgets.notices import Notice
from ...wording import moment, shortened
from .deploy_dialog import roll_back

# The audit trail has all of a longer one.
_REASON_CHARACTERS = 300


class LiveCard(Card):
    """Shows the live version. `outcome` reports a pin or a rollback, and `below` is the rest of the card."""

    def __init__(self, context: Context, outcome: Notice, *below: QWidget | QLayout) -> None:
        super().__init__()
        self._context, self._outcome = context, outcome
        self._release: Release | None = None
        self._title, self._pinned = Line(kind="heading"), Label("pinned", "badge", "accent")
        self._why = Label(tone="muted", wrap=True)
        self._pin = Button("Pin", self._toggle_pin, tip="Automation does not replace a pinned version")
        self._back = Button("Roll back", self._roll_back)
        script = Button("Call it from a script", self._show_snippet, icon="code")
        words = column(row(self._title, self._pinned, None), self._why, gap=2)
        self.setLayout(column(row((words, 1), script, self._pin, self._back), *below, margin=PAD))

    def draw(self, release: Release) -> None:
        self._release, entry = release, release.why
        self._title.setText("The base is live" if release.live == BASE else f"{release.live} is live")
        self._pinned.setVisible(release.pinned)
        why = "Nothing has been deployed."
        if entry:
            why = f"Since {moment(entry.time)}, by {entry.agent}. {entry.explanation}"
        self._why.setText(shortened(why, _REASON_CHARACTERS))
        self._pin.relabel("Unpin" if release.pinned else "Pin", "push-pin")
        back = f"Roll back to {release.rollback_to}" if release.rollback_to else "Roll back"
        self._back.relabel(back, "arrow-counter-clockwise")
        self._back.setEnabled(release.rollback_to is not None)

    def _show_snippet(self) -> None:
        if release := self._release:
            self._context.go("Settings", ("General", ("api", release.archetype)))

    def _roll_back(self) -> None:
        # To the version that the button names, whatever has happened since.
        if release := self._release:
            roll_back(self._context, release.archetype, self._outcome, release.rollback_to)

    def _toggle_pin(self) -> None:
        if release := self._release:
            name, pinned = release.archetype, not release.pinned
            self._context.bridge.call(lambda c: c.pin_release(name, pinned), self._pinned_now, self._outcome.error)

    def _pinned_now(self, release: Release) -> None:
        if self._release and self._release.archetype == release.archetype:
            self.draw(release)
