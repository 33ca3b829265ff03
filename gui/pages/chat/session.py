"""The state of one conversation. It outlives its view, so a reply goes on while another conversation is shown."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenroom.core.client import Client, Conversation, Delta, GreenroomError, Turn

from ...bridge.calls import Bridge, Job
from ...observe import Source


@dataclass
class Exchange:
    """A message whose reply is on its way."""

    prompt: str
    target: str
    job: Job
    text: str = ""
    reasoning: str = ""


class Session(Source):
    def __init__(self, bridge: Bridge, conversation: int | None = None) -> None:
        super().__init__()
        self._bridge = bridge
        self.id = conversation
        self.turns: list[Turn] = []
        self.pending: Exchange | None = None
        self.draft = ""
        self.error = ""

    def fetch(self) -> None:
        if (conversation := self.id) is not None and not self.pending:
            self._bridge.call(lambda client: client.conversation(conversation), self._take, self._fail, key=self)

    def send(self, target: str, prompt: str, options: dict[str, Any]) -> None:
        bridge, known = self._bridge, self.id

        def talk(client: Client, job: Job) -> Conversation:
            conversation = client.new_conversation().id if known is None else known
            bridge.post(partial(self._identify, conversation))
            try:
                client.chat(
                    target,
                    prompt,
                    conversation=conversation,
                    on_delta=lambda delta: bridge.post(partial(self._extend, delta)),
                    on_progress=job.report,
                    cancel=job.cancel,
                    **options,
                )
            except GreenroomError:
                if known is None:
                    # A first message that failed leaves no empty conversation behind.
                    bridge.post(partial(self._identify, None))
                    with contextlib.suppress(GreenroomError):
                        client.delete_conversation(conversation)
                raise
            saved = client.conversation(conversation)
            bridge.post(partial(self._answered, saved))
            return saved

        bridge.forget(self)
        started = bridge.start("Waiting for a reply", talk, failed=self._fail)
        self.pending, self.draft, self.error = Exchange(prompt, target, started), "", ""
        started.changed.connect(self._progressed)
        self.changed.emit()

    def stop(self) -> None:
        if self.pending:
            self.pending.job.stop()

    def _identify(self, conversation: int | None) -> None:
        self.id = conversation
        self.changed.emit()

    def _extend(self, delta: Delta) -> None:
        if self.pending:
            self.pending.text += delta.text
            self.pending.reasoning += delta.reasoning
            self.changed.emit()

    def _answered(self, saved: Conversation) -> None:
        # If it was stopped before anything was saved, the message is still owed to the user.
        if len(saved.turns) > len(self.turns):
            self.pending = None
        self._take(saved)

    def _progressed(self) -> None:
        if self.pending and not self.pending.job.running:
            self.draft = f"{self.pending.prompt}\n{self.draft}".strip()
            self.pending = None
        self.changed.emit()

    def _take(self, conversation: Conversation) -> None:
        self.turns = conversation.turns
        self.changed.emit()

    def _fail(self, message: str) -> None:
        self.error = message
        self.changed.emit()
