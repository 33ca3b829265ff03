"""The Chat page."""

from functools import partial

from PySide6.QtGui import QShowEvent, QTextCursor
from PySide6.QtWidgets import QInputDialog, QLineEdit, QStackedWidget

from greenroom.core.client import Conversation, Run
from greenroom.core.schema.names import BASE, TRAINING

from ...context import Context
from ...observe import Source, watch
from ...theme import MARGIN
from ...widgets.archetype_choice import ArchetypeChoice
from ...widgets.basics import Button, Choice, Line, shortcut
from ...widgets.layout import centered, column, frame, row
from ...widgets.notices import Empty, Notice, ask
from ...widgets.roster import Entry, Roster
from ...wording import QUANTIZATIONS, joined, model_name, moment
from ..page import NeedsCast, Page
from .composer import Composer
from .session import Session
from .transcript import Transcript

OPENERS = ("What can you help me with?", "My card has not arrived yet.")
FRAME_MS = 33


class ChatPage(Page):
    """Opens a target, `NAME`, `NAME@VERSION` or `NAME@training`, in a new conversation."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        store = context.store
        self._news = Source()
        self._sessions: list[Session] = []
        self._offered_run: int | None = None
        self.session = self._new_session()

        self.roster = Roster("Conversations", self._entry, lambda c: c.id, "Conversations are saved here.")
        self.roster.picked.connect(self._pick)
        new = Button("New chat", self._begin, icon="plus", tip="Start a new conversation (Ctrl+N)")
        self._who, self._version = ArchetypeChoice(store), Choice("Version")
        self._who.setFixedWidth(190)
        self._version.setFixedWidth(160)
        self._who.activated.connect(lambda: self._aim(self._who.value))
        self._base = Line(kind="small")
        self._rename = Button("", self._ask_title, icon="pencil-simple", kind="quiet", tip="Rename conversation")
        self._delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip="Delete conversation")
        self.transcript, self.composer, self.notice = Transcript(store), Composer(store), Notice(dismissable=False)
        self.remark = Notice()
        self._version.activated.connect(self.remark.hide)
        self.composer.submitted.connect(self._send)
        self.composer.stopped.connect(self._stop)
        self.composer.box.textChanged.connect(self._keep_draft)
        openers = (Button(text, partial(self._send_opener, text)) for text in OPENERS)
        self._intro = Empty("chat-circle-text", "", "", *openers)
        self._middle = QStackedWidget()
        self._middle.addWidget(self._intro)
        self._middle.addWidget(self.transcript)

        tools = (self._who, self._version, (self._base, 1), self._rename, self._delete)
        bottom = centered(column(self.remark, self.notice, self.composer))
        bottom.setContentsMargins(MARGIN, 0, MARGIN, MARGIN)
        main = column(row(*tools, margin=(MARGIN, MARGIN, MARGIN, 4)), (self._middle, 1), bottom, gap=0)
        content = frame(row(self.roster.pane("Chat", new), (main, 1), gap=0))
        purpose = "Talk to any archetype in your cast, and to any of its versions. Conversations stay on this machine."
        self.setLayout(row(NeedsCast(context, content, "chat-circle-text", "No one to chat with yet", purpose)))
        shortcut(content, "Ctrl+N", self._begin)
        shortcut(content, "Esc", self._stop)
        shortcut(content, "F2", self._rename.click)
        # Not left to the next frame, or a key pressed just as a reply ends would act on the old state.
        self._news.changed.connect(self._sync_composer)
        watch(self, self._draw_cast, store.archetypes, store.runs)
        watch(self, self._draw_roster, store.conversations, store.archetypes)
        watch(self, self._draw, self._news, pause_ms=FRAME_MS)

    @property
    def target(self) -> str:
        return "@".join(part for part in (self._who.value, self._version.value) if part)

    def open(self, subject: object) -> None:
        self._begin()
        self._aim(str(subject))

    def showEvent(self, event: QShowEvent) -> None:
        self.composer.box.setFocus()

    def _entry(self, conversation: Conversation) -> Entry:
        color = self.context.store.color((conversation.target or "").partition("@")[0])
        return Entry(
            conversation.title or "New chat", joined(conversation.target, moment(conversation.updated_at)), color
        )

    def _new_session(self, conversation: int | None = None) -> Session:
        session = Session(self.context.bridge, conversation)
        session.changed.connect(self._news.changed)
        # Only those with something unsaved need keeping.
        self._sessions = [*(old for old in self._sessions if old.pending or old.draft), session]
        return session

    def _turn_to(self, conversation: int | None) -> None:
        kept = (old for old in self._sessions if old.id == conversation and (old.id or not old.pending))
        self.session = next(kept, None) or self._new_session(conversation)
        self.session.fetch()
        self._draw()

    def _begin(self) -> None:
        self._turn_to(None)
        self.composer.box.setFocus()

    def _pick(self) -> None:
        if conversation := self.roster.selected:
            self._turn_to(conversation.id)
            self._aim(conversation.target or self.target)

    def _aim(self, target: str) -> None:
        name, _, version = target.partition("@")
        self._who.choose(name)
        self._version.choose("")
        self.remark.hide()
        self._draw_cast()
        if not self._version.choose(version) and version == TRAINING:
            self.remark.say(f"{name} is not training now, so its live version answers.")

    def _run_on_offer(self) -> Run | None:
        store = self.context.store
        offered = store.run(self._offered_run)
        # Between two stages, and while it saves, a run is not training but has not ended.
        if offered and offered.active and offered.archetype == self._who.value:
            return offered
        return store.training_run(self._who.value)

    def _offer_versions(self, live: str, versions: list[str]) -> None:
        followed = self.context.store.run(self._offered_run) if self._version.value == TRAINING else None
        if followed and followed.version and followed.version not in versions:
            # A run's end is heard before the listing that has its version.
            versions = [followed.version, *versions]
        run = self._run_on_offer()
        self._offered_run = run.run if run else None
        training = [(f"training (run {run.run})", TRAINING)] if run else []
        self._version.offer([(f"live ({live})", ""), *training, *((name, name) for name in versions)])
        if followed and not followed.active:
            self._version.choose(followed.version or "")
            ending = {"paused": "is paused", "failed": "failed"}.get(followed.status, f"was {followed.status}")
            if followed.version:
                self.remark.say(f"Run {followed.run} has ended and made {followed.version}, which answers from here.")
            else:
                self.remark.say(f"Run {followed.run} {ending}, so the live version answers from here.", "warning")

    def _draw_cast(self) -> None:
        archetype = self.context.store.archetype(self._who.value)
        self.composer.setEnabled(archetype is not None)
        if archetype is None:
            self._version.offer([])
            self._base.clear()
            self._intro.title.setText("No one to chat with")
            self._intro.text.setText("Add an archetype on the Archetypes page.")
            return
        versions = [*(version.version for version in reversed(archetype.versions)), BASE]
        self._offer_versions(archetype.live_version, versions)
        self._base.setText(joined(model_name(archetype.base), QUANTIZATIONS[archetype.quantization]))
        self._intro.title.setText(f"Chat with {archetype.name}")
        self._intro.text.setText(archetype.description or "Write a message below, or try one of these.")
        self.composer.box.setPlaceholderText(f"Message {archetype.name}")

    def _draw_roster(self) -> None:
        self.roster.set_rows(self.context.store.conversations.value)
        self.roster.select(self.session.id)
        # Another client may have added to it.
        if self._current():
            self.session.fetch()

    def _sync_composer(self) -> None:
        session, box = self.session, self.composer.box
        self.composer.set_busy(session.pending is not None)
        if box.toPlainText() != session.draft:
            box.setPlainText(session.draft)
            box.moveCursor(QTextCursor.MoveOperation.End)

    def _draw(self) -> None:
        session = self.session
        self._middle.setCurrentWidget(self.transcript if session.id or session.pending else self._intro)
        self.transcript.draw(session)
        self._sync_composer()
        self.notice.error(session.error)
        self.roster.select(session.id)
        for button in (self._rename, self._delete):
            button.setEnabled(session.id is not None and not session.pending)

    def _keep_draft(self) -> None:
        self.session.draft = self.composer.box.toPlainText()

    def _send(self) -> None:
        self.remark.hide()
        self.session.send(self.target, self.session.draft.strip(), self.composer.options)
        self._draw()

    def _send_opener(self, text: str) -> None:
        self.composer.box.setPlainText(text)
        self.composer.submit()

    def _stop(self) -> None:
        self.session.stop()

    def _current(self) -> Conversation | None:
        return next((item for item in self.context.store.conversations.value if item.id == self.session.id), None)

    def _ask_title(self) -> None:
        if conversation := self._current():
            dialog = QInputDialog(self)
            dialog.setWindowTitle("Rename conversation")
            dialog.setLabelText("Title")
            dialog.setTextValue(conversation.title)
            dialog.resize(420, 0)
            for edit in dialog.findChildren(QLineEdit):
                edit.setAccessibleName("Title")
            dialog.textValueSelected.connect(partial(self._retitle, conversation.id))
            dialog.finished.connect(dialog.deleteLater)
            dialog.open()

    def _retitle(self, conversation: int, title: str) -> None:
        self.context.bridge.call(lambda client: client.rename_conversation(conversation, title))

    def _ask_delete(self) -> None:
        if conversation := self._current():
            delete = partial(
                self.context.bridge.call,
                lambda client: client.delete_conversation(conversation.id),
                lambda _: self._begin(),
            )
            ask(self, f"Delete “{conversation.title}”?", "Its messages cannot be brought back.", {"Delete": delete})
