"""The state of one conversation. It outlives its view, so a reply goes on while another conversation is shown."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from greenroom.core.client import Attachment, CancelledError, Client, Conversation, GreenroomError, Reply, Turn
from greenroom.core.schema.attachments import split_attachments, with_attachments
from greenroom.core.schema.chat import SideDelta, Thumb

from ...bridge.calls import BackgroundCall, Bridge
from ...observe import Observable
from ...wording import first_lines


@dataclass
class StreamingReply:
    """One target's reply, as far as it has come."""

    target: str
    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None
    ended: bool = False


@dataclass
class PendingTurn:
    """A request whose replies are on their way."""

    prompt: str | None
    """None for a reply that is being regenerated or continued."""
    replaces: int | None
    sides: list[StreamingReply]
    job: BackgroundCall


class Session(Observable):
    def __init__(self, bridge: Bridge, conversation: int | None = None) -> None:
        super().__init__()
        self._bridge = bridge
        self.id = conversation
        self.turns: list[Turn] = []
        self.pending: PendingTurn | None = None
        self.draft = ""
        self.attachments: Sequence[Attachment] = ()
        """Of the draft. Replaced, never changed in place."""
        self.reading: BackgroundCall | None = None
        self._unread: list[Path] = []
        self.editing: int | None = None
        """The turn that the draft would replace."""
        self._set_aside: tuple[str, Sequence[Attachment]] = ("", ())
        self.error = ""

    @property
    def has_unsaved(self) -> bool:
        return bool(self.pending or self.draft or self.attachments or self.reading)

    def attach(self, paths: Sequence[Path]) -> None:
        """Read files, one after another, and add them to the draft. One that cannot be read affects no other."""
        self._unread += paths
        if self.reading is None:
            self.error = ""
            self._read_next([])

    def _read_next(self, failures: list[str]) -> None:
        def read(client: Client, job: BackgroundCall) -> Attachment | GreenroomError:
            try:
                return client.read_attachment(path, **job.hooks)
            except GreenroomError as error:
                return error

        def take(outcome: Attachment | GreenroomError | str) -> None:
            if isinstance(outcome, Attachment):
                self.attachments = (*self.attachments, outcome)
            elif isinstance(outcome, CancelledError):
                self._unread.clear()
            else:
                failures.append(str(outcome))
                self.error = "\n".join(first_lines(failures, 3))
            self._read_next(failures)

        self.reading = None
        if self._unread:
            path = self._unread.pop(0)
            self.reading = self._bridge.start("Reading the file", read, take, take)
        self.changed.emit()

    def detach(self, place: int) -> None:
        self.attachments = (*self.attachments[:place], *self.attachments[place + 1 :])
        self.changed.emit()

    def fetch(self) -> None:
        if (conversation := self.id) is not None and not self.pending:
            self._bridge.call(lambda client: client.conversation(conversation), self._take, self._fail, key=self)

    def pick(self, turn: int) -> None:
        self._follow(Client.pick_reply, turn)

    def rate(self, turn: int, thumb: Thumb | None) -> None:
        self._follow(partial(Client.rate_reply, thumb=thumb), turn)

    def restore(self, turn: int) -> None:
        self._follow(Client.restore_turn, turn)

    def _follow(self, method: Callable[[Client, int, int], Conversation], turn: int) -> None:
        if (conversation := self.id) is not None and not self.pending:
            self.error = ""
            self.end_edit()
            # A fetch that is under way would bring the conversation as it was.
            self._bridge.forget(self)
            self._bridge.call(lambda client: method(client, conversation, turn), lambda _: self.fetch(), self._fail)

    def edit(self, turn: int, text: str) -> None:
        if self.editing is None:
            self._set_aside = (self.draft, self.attachments)
        self.editing, (self.draft, self.attachments) = turn, split_attachments(text)
        self.changed.emit()

    def end_edit(self) -> None:
        if self.editing is not None:
            self.editing, (self.draft, self.attachments) = None, self._set_aside
            self.changed.emit()

    def send(self, targets: Sequence[str], options: dict[str, Any]) -> None:
        prompt, replaces = with_attachments(self.draft.strip(), self.attachments), self.editing
        self.draft, self.attachments = "", ()
        self.end_edit()
        self._ask(prompt, replaces, targets, options)

    def regenerate(self, turn: int, targets: Sequence[str], options: dict[str, Any]) -> None:
        if not self.pending:
            self.end_edit()
            self._ask(None, turn, targets, options)

    def continue_reply(self, turn: Turn, options: dict[str, Any]) -> None:
        if self.pending or (conversation := self.id) is None or (cut := turn.reply) is None:
            return

        def go_on(client: Client, job: BackgroundCall) -> None:
            client.continue_reply(conversation, turn.id or 0, on_delta=self._hear, **job.hooks, **options)
            self._bridge.post(partial(self._answered, client.conversation(conversation)))

        self.end_edit()
        self._start(go_on, None, turn.id, [StreamingReply(cut.archetype, cut.text_to_continue, cut.reasoning)])

    def _ask(self, prompt: str | None, replaces: int | None, targets: Sequence[str], options: dict[str, Any]) -> None:
        bridge, known = self._bridge, self.id

        def request(client: Client, conversation: int, job: BackgroundCall) -> list[Reply]:
            how = {"on_delta": self._hear, "on_progress": job.report, "cancel": job.cancel, **options}
            if replaces is None:
                return client.compare(targets, prompt or "", conversation=conversation, **how)
            if prompt is None:
                return client.regenerate(conversation, replaces, targets=targets, **how)
            return client.edit_message(conversation, replaces, prompt, targets=targets, **how)

        def talk(client: Client, job: BackgroundCall) -> None:
            conversation = client.new_conversation().id if known is None else known
            bridge.post(partial(self._identify, conversation))
            try:
                replies = request(client, conversation, job)
            except GreenroomError:
                if known is None:
                    # A first message that failed leaves no empty conversation behind.
                    bridge.post(partial(self._identify, None))
                    with contextlib.suppress(GreenroomError):
                        client.delete_conversation(conversation)
                raise
            if replaces is None or all(reply.finish_reason != "cancelled" for reply in replies):
                bridge.post(partial(self._answered, client.conversation(conversation)))

        self._start(talk, prompt, replaces, list(map(StreamingReply, targets)))

    def _start(
        self,
        work: Callable[[Client, BackgroundCall], None],
        prompt: str | None,
        replaces: int | None,
        sides: list[StreamingReply],
    ) -> None:
        self._bridge.forget(self)
        started = self._bridge.start("Waiting for a reply", work, failed=self._fail)
        self.pending, self.error = PendingTurn(prompt, replaces, sides, started), ""
        started.changed.connect(self._progressed)
        self.changed.emit()

    def stop(self) -> None:
        if self.pending:
            self.pending.job.stop()

    def _identify(self, conversation: int | None) -> None:
        self.id = conversation
        self.changed.emit()

    def _hear(self, delta: SideDelta) -> None:
        """Take a delta from any thread."""
        self._bridge.post(partial(self._extend, delta))

    def _extend(self, delta: SideDelta) -> None:
        if self.pending:
            side = self.pending.sides[delta.side]
            side.text += delta.text
            side.reasoning += delta.reasoning
            side.reply, side.ended = delta.reply or side.reply, delta.ended
            self.changed.emit()

    def _answered(self, saved: Conversation) -> None:
        self.pending = None
        self._take(saved)

    def _progressed(self) -> None:
        if (pending := self.pending) and not pending.job.running:
            # Nothing was saved, so the message is still owed to the user.
            self.pending = None
            if pending.prompt and pending.replaces is not None:
                self.edit(pending.replaces, pending.prompt)
            elif pending.prompt:
                typed, attachments = split_attachments(pending.prompt)
                self.draft, self.attachments = f"{typed}\n{self.draft}".strip(), (*attachments, *self.attachments)
        self.changed.emit()

    def _take(self, conversation: Conversation) -> None:
        self.turns = conversation.turns
        self.changed.emit()

    def _fail(self, message: str) -> None:
        self.error = message
        self.changed.emit()
