"""The Chat page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtGui import QShowEvent

from greenroom.core.client import Turn

from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import Observable, watch
from ...theme import MARGIN
from ...widgets.basics import Button
from ...widgets.files import FileDialogs
from ...widgets.layout import centered, column, frame, row, stack
from ...widgets.notices import Empty, Notice
from ..page import NeedsArchetypes, Page
from .batches.view import BatchesView
from .composer import Composer
from .conversation_actions import ConversationActions, CorrectionDialog
from .history import History
from .session import Session
from .target_picker import TargetPicker
from .transcript import Transcript
from .turns import Actions

OPENERS = ("What can you help me with?", "My card has not arrived yet.")
FRAME_MS = 33
_EDITING = "Editing an earlier message. What followed it is kept, and the arrows beside the message bring it back."


class ChatPage(Page):
    """Opens a target, `NAME`, `NAME@VERSION` or `NAME@training`, in a new conversation."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        store = context.store
        self._news = Observable()
        self._sessions: list[Session] = []
        self.session = self._new_session()
        self.batches: BatchesView | None = None

        new = Button("New chat", self._begin, icon="plus", tip="Start a new conversation (Ctrl+N)")
        batches = Button("Batches", self.show_batches, icon="stack", tip="Answer a file of prompts (Ctrl+B)")
        self.history = History(context, new, batches)
        self.sidebar_list = self.history.sidebar_list
        self.sidebar_list.picked.connect(self._pick)
        # The conversation in view may be a match too, and clicking it moves no selection.
        self.sidebar_list.clicked.connect(self._seek)
        self.sidebar_list.activated.connect(self._seek)
        self.notice, self.remark, self._editing = Notice(dismissable=False), Notice(), Notice(dismissable=False)
        self._conversation_actions = manage = ConversationActions(context, self, self.remark, self._begin)
        train = Button("", self._train, icon="graduation-cap", kind="quiet", tip="Train on your feedback")
        self.target_picker = TargetPicker(store, self._is_busy, train, manage.export, manage.rename, manage.delete)
        self.target_picker.remarked.connect(self.remark.say)
        self.target_picker.changed.connect(self._draw_intro)
        self._corrector = CorrectionDialog(context.bridge, self)
        actions = Actions(
            self._edit,
            self._regenerate,
            self._continue,
            lambda turn: self.session.pick(turn),
            lambda turn: self.session.restore(turn),
            lambda turn, thumb: self.session.rate(turn, thumb),
            lambda turn: self._corrector.offer(self.session.id or 0, turn),
        )
        self.transcript, self.composer = Transcript(store, actions), Composer(store)
        self.composer.submitted.connect(self._send)
        self.composer.stopped.connect(self._stop)
        self.composer.browsed.connect(self._browse)
        self.composer.detached.connect(lambda place: self.session.detach(place))
        self.composer.box.files_given.connect(self._attach)
        self.composer.box.recalled.connect(self._edit_last)
        self.composer.box.textChanged.connect(self._keep_draft)
        openers = (Button(text, partial(self._send_opener, text)) for text in OPENERS)
        self._intro = Empty("chat-circle-text", "", "", *openers)
        self._middle = stack(self._intro, self.transcript)

        top = row(self.target_picker, margin=(MARGIN, MARGIN, MARGIN, 4))
        bottom = centered(column(self.remark, self.notice, self._editing, self.composer))
        bottom.setContentsMargins(MARGIN, 0, MARGIN, MARGIN)
        self._talk = talk = frame(row(self.history, (column(top, (self._middle, 1), bottom, gap=0), 1), gap=0))
        self._views = stack(talk)
        purpose = f"Talk to any archetype, and to any of its versions. Conversations stay on {context.bridge.machine}."
        content = NeedsArchetypes(context, self._views, "chat-circle-text", "No archetype to chat with", purpose)
        self.setLayout(row(content))
        ActionBinding(talk, Command.NEW, self._begin, "New chat")
        ActionBinding(talk, Command.BATCHES, self.show_batches)
        ActionBinding(talk, Command.FIND, self.history.search.setFocus, "Find in conversations")
        ActionBinding(talk, Command.REGENERATE, self._regenerate_last)
        ActionBinding(talk, Command.STOP, self._stop)
        ActionBinding(talk, Command.RENAME, manage.rename.click, "Rename the conversation…")
        # Not left to the next frame, or a key pressed just as a reply ends would act on the old state.
        self._news.changed.connect(self._sync_composer)
        watch(self, self._refresh, store.conversations)
        watch(self, self._draw, self._news, pause_ms=FRAME_MS, rest=1)

    @property
    def target(self) -> str:
        return self.target_picker.targets[0]

    def open(self, subject: object) -> None:
        self.show_conversation()
        self._begin()
        self.target_picker.select([str(subject)])

    def drop_handler(self) -> Callable[[list[Path]], None] | None:
        return self._attach if self.composer.isVisible() and self.composer.isEnabled() else None

    def _browse(self) -> None:
        if paths := FileDialogs(self, self.context.preferences).files("Attach files"):
            self._attach(paths)

    def _attach(self, paths: list[Path]) -> None:
        self.session.attach(paths)
        self.composer.box.setFocus()

    def showEvent(self, event: QShowEvent) -> None:
        if self._views.currentWidget() is self._talk:
            self.composer.box.setFocus()

    def show_conversation(self) -> None:
        self._views.setCurrentWidget(self._talk)
        self.composer.box.setFocus()

    def show_batches(self) -> None:
        if self.batches is None:
            self.batches = BatchesView(self.context, self.show_conversation)
            self.batches.form.targets.choose(self.target_picker.targets)
            self._views.addWidget(self.batches)
        self._views.setFocus()
        self._views.setCurrentWidget(self.batches)

    def _train(self) -> None:
        self.context.go("Experience", ("Trajectories", self.target.partition("@")[0]))

    def _is_busy(self) -> bool:
        return bool(self.session.id or self.session.has_unsaved)

    def _new_session(self, conversation: int | None = None) -> Session:
        session = Session(self.context.bridge, conversation)
        session.changed.connect(self._news.changed)
        # Only those with something unsaved need keeping.
        self._sessions = [*(old for old in self._sessions if old.has_unsaved), session]
        return session

    def _switch_to(self, conversation: int | None) -> None:
        kept = (old for old in self._sessions if old.id == conversation and (old.id or not old.pending))
        self.session = next(kept, None) or self._new_session(conversation)
        self.session.fetch()
        self._draw()

    def _begin(self) -> None:
        self.remark.hide()
        self._switch_to(None)
        self.composer.box.setFocus()

    def _pick(self) -> None:
        if conversation := self.sidebar_list.selected:
            self._switch_to(conversation.id)
            self.target_picker.select(conversation.targets or self.target_picker.targets)
            self._seek()

    def _seek(self) -> None:
        match = self.history.matches.get(self.session.id or 0)
        if match and match.turn is not None:
            self.transcript.seek(match.turn, self.history.search.text().strip())
            if match.replaced:
                offer = ("Bring it back", partial(self._bring_back, match.turn))
                replaced = "The match is in a turn that an edit, a new reply or a pick has replaced."
                self.remark.say(replaced, "muted", offer)
            self._draw()

    def _bring_back(self, turn: int) -> None:
        self.remark.hide()
        self.session.restore(turn)

    def _draw_intro(self) -> None:
        names = [target.partition("@")[0] for target in self.target_picker.targets]
        archetype, who = self.context.store.archetype(names[0]), ", ".join(dict.fromkeys(names))
        self.composer.setEnabled(archetype is not None)
        self.composer.meter.draw(self.session.turns, self.target_picker.targets)
        if archetype is None:
            self._intro.title.setText("No archetype to chat with")
            self._intro.text.setText("Add an archetype on the Archetypes page.")
            return
        about = archetype.description if len(names) == 1 else "Their replies stand side by side, for you to pick one."
        self._intro.title.setText(f"Chat with {who}")
        self._intro.text.setText(about or "Write a message below, or try one of these.")
        self.composer.box.setPlaceholderText(f"Message {who}")

    def _refresh(self) -> None:
        # Another client may have added to it.
        if any(item.id == self.session.id for item in self.context.store.conversations.value):
            self.session.fetch()

    def _sync_composer(self) -> None:
        session = self.session
        self.composer.draw(session)
        self._editing.say(None if session.editing is None else _EDITING, offer=("Cancel the edit", session.end_edit))

    def _draw(self) -> None:
        session = self.session
        self._middle.setCurrentWidget(self.transcript if session.id or session.pending else self._intro)
        self.transcript.draw(session)
        self._sync_composer()
        self.composer.meter.draw(session.turns, self.target_picker.targets)
        self.notice.error(session.error)
        self.history.select(session.id)
        self._conversation_actions.offer(None if session.pending else session.id)

    def _keep_draft(self) -> None:
        self.session.draft = self.composer.box.toPlainText()

    def _send(self) -> None:
        self.remark.hide()
        self.session.send(self.target_picker.targets, self.composer.options)
        self._draw()

    def _send_opener(self, text: str) -> None:
        self.composer.box.setPlainText(text)
        self.composer.submit()

    def _edit(self, turn: int) -> None:
        if found := next((found for found in self.session.turns if found.id == turn), None):
            self.session.edit(turn, found.content)
            self.composer.box.setFocus()

    def _edit_last(self) -> None:
        asked = [turn.id for turn in self.session.turns if turn.role == "user" and turn.id]
        if asked and not self.session.pending:
            self._edit(asked[-1])

    def _regenerate(self, turn: int) -> None:
        if self.composer.isEnabled() and self.composer.check_options():
            self.remark.hide()
            self.composer.box.setFocus()
            self.session.regenerate(turn, self.target_picker.targets, self.composer.options)

    def _continue(self, turn: Turn) -> None:
        if self.composer.check_options():
            self.remark.hide()
            self.composer.box.setFocus()
            self.session.continue_reply(turn, self.composer.options)

    def _regenerate_last(self) -> None:
        if self.session.turns:
            self._regenerate(self.session.turns[-1].id or 0)

    def _stop(self) -> None:
        self.session.stop()
        self.session.end_edit()
