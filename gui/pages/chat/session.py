"""The state of one conversation. It outlives its view, so a reply goes on while another conversation is shown."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenroom.core.client import Client, Conversation, GreenroomError, Reply, Turn
from greenroom.core.schema.chat import SideDelta, Thumb

from ...bridge.calls import BackgroundCall, Bridge
from ...observe import Observable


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
    """None for a reply that is being regenerated."""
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
        self.editing: int | None = None
        """The turn that the draft would replace."""
        self._draft_set_aside = ""
        self.error = ""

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
            self._draft_set_aside = self.draft
        self.editing, self.draft = turn, text
        self.changed.emit()

    def end_edit(self) -> None:
        if self.editing is not None:
            self.editing, self.draft = None, self._draft_set_aside
            self.changed.emit()

    def send(self, targets: Sequence[str], options: dict[str, Any]) -> None:
        prompt, replaces = self.draft.strip(), self.editing
        self.draft = ""
        self.end_edit()
        self._ask(prompt, replaces, targets, options)

    def regenerate(self, turn: int, targets: Sequence[str], options: dict[str, Any]) -> None:
        if not self.pending:
            self.end_edit()
            self._ask(None, turn, targets, options)

    def _ask(self, prompt: str | None, replaces: int | None, targets: Sequence[str], options: dict[str, Any]) -> None:
        bridge, known = self._bridge, self.id

        def request(client: Client, conversation: int, job: BackgroundCall) -> list[Reply]:
            def hear(delta: SideDelta) -> None:
                bridge.post(partial(self._extend, delta))

            how = {"on_delta": hear, "on_progress": job.report, "cancel": job.cancel, **options}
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

        bridge.forget(self)
        started = bridge.start("Waiting for a reply", talk, failed=self._fail)
        self.pending, self.error = PendingTurn(prompt, replaces, list(map(StreamingReply, targets)), started), ""
        started.changed.connect(self._progressed)
        self.changed.emit()

    def stop(self) -> None:
        if self.pending:
            self.pending.job.stop()

    def _identify(self, conversation: int | None) -> None:
        self.id = conversation
        self.changed.emit()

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
                self.draft = f"{pending.prompt}\n{self.draft}".strip()
        self.changed.emit()

    def _take(self, conversation: Conversation) -> None:
        self.turns = conversation.turns
        self.changed.emit()

    def _fail(self, message: str) -> None:
        self.error = message
        self.changed.emit()
