"""Inline messages, empty pages, confirmation dialogs and progress rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFrame, QProgressBar, QSizePolicy, QWidget

from greenroom.core.client import Progress

from ..bridge.calls import BackgroundCall, Bridge
from ..observe import debounce
from ..theme import GAP, MARGIN, TIGHT
from ..wording import joined, time_left
from .basics import Button, Glyph, Label, Line, set_tone
from .layout import Fitted, centered, column, row

Action = Callable[[], object]
T = TypeVar("T")
PATIENCE_MS = 400
_ICONS = {"muted": "info", "accent": "check-circle", "warning": "warning", "danger": "warning-circle"}


class Notice(QFrame):
    """An inline message, hidden until it has text."""

    def __init__(self, *, dismissable: bool = True) -> None:
        super().__init__()
        self.setProperty("kind", "notice")
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self._glyph, self._label = Glyph(), Label(wrap=True)
        self._label.setMinimumHeight(26)
        self._action: Action | None = None
        self._button = Button("", lambda: self._action and self._action())
        self._copy = Button("", self._copy_text, icon="copy", kind="quiet", tip="Copy this message")
        self.dismiss = Button("", self.hide, icon="x", kind="quiet", tip="Dismiss")
        self.setLayout(row(self._glyph, (self._label, 1), self._button, self._copy, self.dismiss, margin=(10, 5, 6, 5)))
        self.dismiss.setVisible(dismissable)
        self.hide()

    @property
    def text(self) -> str:
        return "" if self.isHidden() else self._label.text()

    def say(self, text: str | None, tone: str = "muted", offer: tuple[str, Action] | None = None) -> None:
        self._label.setText(text or "")
        self._glyph.set(_ICONS[tone], tone)
        set_tone(self, tone)
        label, self._action = offer or ("", None)
        self._button.relabel(label)
        self._button.setVisible(offer is not None)
        self._copy.setVisible(tone == "danger")
        self.setVisible(bool(text))

    def error(self, text: str) -> None:
        self.say(text, "danger")

    def report(self, summary: str, warnings: Sequence[str]) -> None:
        """Show the summary of finished work, with its warnings."""
        self.say("\n".join([summary, *warnings]), "warning" if warnings else "accent")

    def _copy_text(self) -> None:
        QGuiApplication.clipboard().setText(self.text)


class Empty(QWidget):
    """Says what a page is for and offers the next step."""

    def __init__(self, icon: str, title: str, text: str, *buttons: Button, aside: Sequence[QWidget] = ()) -> None:
        super().__init__()
        self.title, self.text = Label(title, "title", wrap=True), Label(text, tone="muted", wrap=True)
        for label in (self.title, self.text):
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        glyph = row(None, Glyph(icon, "accent", 44), None)
        offers = row(None, *buttons, None, margin=(0, GAP, 0, 0))
        words = centered(column(self.title, self.text), 460)
        other = [row(None, *aside, None, margin=(0, MARGIN, 0, 0))] if aside else []
        self.setLayout(column(None, glyph, words, offers, *other, None, margin=MARGIN))


def ask(parent: QWidget, question: str, detail: str, answers: Mapping[str, Action], refuse: str = "Cancel") -> None:
    """Ask a question without blocking. Return and Escape both refuse."""
    box = Fitted(parent)
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    box.setWindowTitle("Greenroom")
    refusal = Button(refuse, box.reject)
    buttons = row(None, refusal)
    for label, action in answers.items():
        button = Button(label, box.accept)
        button.clicked.connect(lambda _=False, action=action: action())
        buttons.addWidget(button)
    words = column(Label(question, "heading", wrap=True), Label(detail, wrap=True))
    box.setLayout(column(words, buttons, gap=MARGIN, margin=MARGIN))
    refusal.setDefault(True)
    refusal.setFocus()
    box.open()


class Bar(QProgressBar):
    def __init__(self, name: str) -> None:
        super().__init__(textVisible=False)
        self.setAccessibleName(name)

    def set(self, done: float | None, total: float | None) -> None:
        """Show progress; without a total, only that work goes on."""
        # In thousandths, since byte counts overflow Qt's integers.
        self.setRange(0, 1000 if total else 0)
        self.setValue(min(round(1000 * (done or 0) / total), 1000) if total else 0)


class ProgressRow(QWidget):
    def __init__(self, cancel: Action) -> None:
        super().__init__()
        self.label, self.figures, self.bar = Line(), Label(kind="small"), Bar("Progress")
        self.cancel = Button("Cancel", cancel)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self.setLayout(row((column(row((self.label, 1), self.figures), self.bar, gap=TIGHT), 1), self.cancel, gap=12))

    def set(self, progress: Progress, seconds_left: float | None = None) -> None:
        share = f"{(progress.done or 0) / progress.total:.0%}" if progress.total else None
        self.label.setText(progress.message)
        self.figures.setText(joined(share, time_left(seconds_left)))
        self.bar.set(progress.done, progress.total)


class JobRow(ProgressRow):
    """Shows a job for as long as it runs. Not for the first `patience_ms`, so that quick work moves nothing."""

    def __init__(self, patience_ms: int = 0) -> None:
        super().__init__(self.stop)
        self._job: BackgroundCall | None = None
        self._patience = debounce(self, patience_ms, self._draw)
        self.hide()

    @property
    def busy(self) -> bool:
        return self._job is not None and self._job.running

    def follow(self, job: BackgroundCall, redraw: Action | None = None) -> None:
        """Show a job. `redraw` updates whatever else depends on `busy`, now and whenever the job changes."""
        if job is not self._job:
            self._job = job
            job.changed.connect(self._draw)
            if redraw:
                job.changed.connect(redraw)
            if self._patience.interval():
                self._patience.start()
        self._draw()
        if redraw:
            redraw()

    def stop(self) -> None:
        if self._job:
            self._job.stop()

    def _draw(self) -> None:
        self.setVisible(self.busy and not self._patience.isActive())
        if job := self._job:
            self.set(job.progress, job.seconds_left)
            self.label.setText("Stopping…" if job.stopping else job.progress.message)
            self.cancel.setEnabled(not job.stopping)


class JobStarter(JobRow):
    """Starts background jobs, and shows their progress here and their errors in `notice`."""

    def __init__(self, bridge: Bridge, notice: Notice, redraw: Action | None = None, patience_ms: int = 0) -> None:
        super().__init__(patience_ms)
        self._bridge, self._notice, self._redraw = bridge, notice, redraw

    def start(self, message: str, work: Callable[..., T], done: Callable[[T], object]) -> None:
        """Start `work`, a long call that takes the client, `on_progress` and `cancel`."""
        self._notice.hide()
        started = self._bridge.start(message, lambda client, job: work(client, **job.hooks), done, self._notice.error)
        self.follow(started, self._redraw)
