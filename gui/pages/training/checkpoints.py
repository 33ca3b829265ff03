"""A run's Checkpoints tab: its best evaluated steps, to chat with or to keep as a version."""

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Checkpoint, Version
from greenroom.core.schema.names import checkpoint_name

from ...context import Context
from ...observe import Value, watch
from ...widgets.basics import Button, Line
from ...widgets.layout import card, column, row
from ...widgets.notices import Notice
from ...widgets.table import Column, RecordTable
from ...wording import DASH, number


class CheckpointsTab(QWidget):
    def __init__(self, context: Context, shown: Value[int | None]) -> None:
        super().__init__()
        self._context, self._shown, self.notice = context, shown, Notice()
        columns: list[Column[Checkpoint]] = [
            Column("Step", lambda one: f"{one.step:,}", figure=lambda one: one.step),
            Column("Score", self._score, figure=lambda one: one.score),
            Column("Held-out loss", lambda one: number(one.eval_loss, "{:.4f}"), figure=lambda one: one.eval_loss),
            Column("Version", self._version, wide=True),
        ]
        self.table = RecordTable(
            "Checkpoints", columns, lambda one: one.step, "Its best evaluated steps are kept here."
        )
        self.table.picked.connect(self._draw)
        self._chat = Button("Chat with this step", self._open_chat, icon="chat-circle-text")
        self._keep = Button("Keep as a version", self._keep_selected, icon="floppy-disk")
        about = Line("The best and the newest steps.", "small")
        self.setLayout(column(card(self.notice, (self.table, 1), row((about, 1), self._chat, self._keep))))
        shown.changed.connect(self.notice.hide)
        watch(self, self._draw, shown, context.store.runs, context.store.archetypes, pause_ms=100)

    def _score(self, checkpoint: Checkpoint) -> str:
        run = self._context.store.run(self._shown.value)
        return (run and run.shown(checkpoint.score)) or DASH

    def _version(self, checkpoint: Checkpoint) -> str:
        run = self._context.store.run(self._shown.value)
        archetype = self._context.store.archetype(run.archetype if run else None)
        return next((v.version for v in archetype.versions if v.sha256 == checkpoint.sha256), "") if archetype else ""

    def _draw(self) -> None:
        run = self._context.store.run(self._shown.value)
        self.table.set_rows(run.checkpoints if run else [])
        chosen = self.table.selected
        self._chat.setEnabled(chosen is not None)
        self._keep.setEnabled(chosen is not None and not self._version(chosen))

    def _open_chat(self) -> None:
        if (run := self._context.store.run(self._shown.value)) and (chosen := self.table.selected):
            self._context.go("Chat", f"{run.archetype}@{checkpoint_name(run.run, chosen.step)}")

    def _keep_selected(self) -> None:
        if (run := self._shown.value) is not None and (chosen := self.table.selected):
            self._keep.setEnabled(False)
            self._context.bridge.call(
                lambda c: c.keep_checkpoint(run, chosen.step), self._kept, self.notice.error, always=self._draw
            )

    def _kept(self, made: Version) -> None:
        show = "Versions", lambda: self._context.go("Releases", (made.archetype, "Versions", made.version))
        self.notice.say(f"It is kept as {made.version}.", "accent", show)
