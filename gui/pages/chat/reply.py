"""One reply: who wrote it and on what, its reasoning folded away, and its text."""

from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFrame, QWidget

from greenroom.core.client import Reply
from greenroom.core.common.units import plural

from ...theme import GAP, TIGHT
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.form import Fold
from ...widgets.layout import Item, column, frame, row
from ...widgets.markdown import Markdown, Prose
from ...wording import joined
from .session import StreamingReply

_ENDINGS = {"length": "cut off at the length limit", "cancelled": "stopped", "error": "ended by an error"}


def _facts(reply: Reply) -> str:
    speed = None if reply.tokens_per_second is None else f"{reply.tokens_per_second:.1f} tokens/s"
    took = f"{reply.latency_ms / 1000:.1f} s"
    sure = None if reply.confidence is None else f"{reply.confidence:.0%} confident"
    return joined(sure, reply.backend, _ENDINGS.get(reply.finish_reason), speed, plural(reply.tokens, "token"), took)


class ReplyView(QFrame):
    """One reply. `boxed` is for one of several side by side; `tools`, and `verdicts` unless boxed, go at the top."""

    def __init__(
        self,
        name: str,
        color: str | int,
        *tools: Item,
        boxed: bool = False,
        verdicts: QWidget | None = None,
        ending: QWidget | None = None,
    ) -> None:
        super().__init__()
        self.setProperty("kind", "card" if boxed else "plain")
        self._text = ""
        self.version, self.facts = Label(kind="badge"), Label(kind="small", wrap=True) if boxed else Line(kind="small")
        self.body, self.reasoning = Markdown(f"Reply from {name}"), Prose("Reasoning")
        self.reasoning.setProperty("tone", "muted")
        self._fold = Fold("Reasoning", column(self.reasoning, margin=(20, 0, 0, 0)))
        self._fallback, self._error = Label(kind="small", tone="warning", wrap=True), Label(tone="danger", wrap=True)
        self._copy = Button("", self._copy_text, icon="copy", kind="quiet", tip="Copy this reply")
        who = row(Glyph("dot", color), Line(name, "strong"), gap=TIGHT)
        self._correction = Prose("Your correction")
        self._corrected = frame(column(Label("Your correction", "small", "accent"), self._correction, gap=2))
        content = (self._fallback, self._error, self._fold, self.body, self._corrected)
        judging, below = [verdicts] if verdicts else [], (*content, *([ending] if ending else []))
        if boxed:
            heading = row(who, self.version, None, row(self._copy, *tools, gap=TIGHT))
            self.setLayout(column(heading, *below, None, row((self.facts, 1), *judging), margin=(12, GAP, GAP, 10)))
        else:
            heading = row(who, self.version, (self.facts, 1), row(*judging, *tools, self._copy, gap=0))
            self.setLayout(column(heading, column(*below, margin=(20, 0, 0, 0)), gap=TIGHT))
        for part in (self.version, *content):
            part.hide()

    def _write(self, text: str, reasoning: str) -> None:
        self._text = text
        self.body.set_text(text)
        self.body.setVisible(bool(text))
        self._copy.setEnabled(bool(text))
        self.reasoning.set_text(reasoning.strip())
        self._fold.setVisible(bool(reasoning.strip()))

    def _credit(self, reply: Reply) -> None:
        self.version.say(reply.version if reply.step is None else f"run {reply.run} · step {reply.step:,}")
        self._fallback.say(reply.fallback)

    def show_reply(self, reply: Reply) -> None:
        self._write(reply.text, reply.reasoning)
        self._credit(reply)
        self._error.say(reply.error)
        self._fold.summary.setText(plural(len(reply.reasoning.split()), "word"))
        # No backend answered a request that failed, or that was stopped while it waited.
        self.facts.setText(_facts(reply) if reply.latency_ms or reply.text else _ENDINGS.get(reply.finish_reason, ""))

    def show_correction(self, text: str | None) -> None:
        self._correction.set_text(text or "")
        self._corrected.setVisible(text is not None)

    def show_side(self, side: StreamingReply) -> None:
        if side.ended and side.reply:
            self.show_reply(side.reply)
            return
        self._write(side.text, side.reasoning)
        self._fold.summary.setText("" if side.text else f"thinking… {plural(len(side.reasoning.split()), 'word')}")
        state = "writing…" if side.text or side.reasoning else "waiting…"
        self.facts.setText(joined(side.reply.backend if side.reply else None, state))
        if side.reply:
            self._credit(side.reply)

    def _copy_text(self) -> None:
        QGuiApplication.clipboard().setText(self._text)
