"""The chat command, for one archetype or several side by side."""

import secrets
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import typer

from ...client import Attachment, Client, InvalidInputError, Reply
from ...schema.attachments import with_attachments
from ...schema.chat import MOST_SIDES
from .. import output
from ..attachments import AttachOption, read_attachments
from ..common import END_OF_INPUT, connect, group
from ..options import (
    EncodingOption,
    MaxTokensOption,
    MinPOption,
    ReasoningOption,
    RepetitionOption,
    TargetArgument,
    TemperatureOption,
    ThinkingOption,
    sampling,
)
from ..replies import reply_target, show_replies

commands = group()


@commands.command()
def chat(
    target: TargetArgument,
    text: Annotated[str | None, typer.Argument(help="Without it, chat interactively.")] = None,
    beside: Annotated[
        list[str] | None, typer.Option("--with", metavar="NAME[@VERSION]", help="Ask this one too. Up to three.")
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Keep it as a new conversation.")] = False,
    conversation: Annotated[int | None, typer.Option(metavar="ID", help="Continue a saved conversation.")] = None,
    reasoning: ReasoningOption = False,
    user: Annotated[
        str | None,
        typer.Option(metavar="CALLER", help="The caller's id, which decides a gradual or test release's side."),
    ] = None,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    min_p: MinPOption = None,
    repetition_penalty: RepetitionOption = None,
    thinking: ThinkingOption = None,
    attach: AttachOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Send a message, or hold a conversation."""
    targets = [target, *(beside or ())]
    if len(targets) > MOST_SIDES:
        raise typer.BadParameter(f"At most {MOST_SIDES} answer side by side. For more, use `greenroom batch run`.")
    if save and conversation is not None:
        raise typer.BadParameter("--save starts a conversation and --conversation continues one. Give one of them.")
    if text is None and output.as_json:
        if sys.stdin.isatty():
            raise typer.BadParameter("With --json, give TEXT or pipe it in.")
        text = sys.stdin.read()
    client = connect()
    attachments = read_attachments(client, attach, encoding)
    number = client.new_conversation().id if save else conversation
    # The engine keeps a saved conversation on one side of a split; one that is not saved needs a name for that.
    caller = user or (secrets.token_hex(8) if number is None else None)
    options = sampling(temperature, max_tokens, top_p, top_k, seed) | {"user": caller}
    options |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "thinking": thinking}
    session = _ChatSession(client, targets, number, options, reasoning, attachments)
    try:
        if text is None:
            session.converse()
        else:
            replies = session.say(text)
            result = {"replies": replies} if beside else replies[0].model_dump()
            output.result(result if number is None else {**result, "conversation": number}, "")
    finally:
        if save and number is not None:
            _keep_unless_empty(client, number)


def _keep_unless_empty(client: Client, conversation: int) -> None:
    if client.conversation(conversation).turns:
        output.remark(f"Saved as conversation {conversation}.")
    else:
        client.delete_conversation(conversation)


@dataclass
class _ChatSession:
    client: Client
    targets: list[str]
    conversation: int | None
    options: dict[str, Any]
    reasoning: bool
    attachments: list[Attachment]
    """For the first message that is answered."""
    _history: list[dict[str, str]] = field(default_factory=list)
    """The messages of an unsaved conversation. The engine keeps those of a saved one."""
    _last: list[Reply] = field(default_factory=list)

    def say(self, text: str) -> list[Reply]:
        asked = [*self._history, {"role": "user", "content": with_attachments(text, self.attachments)}]
        ask = partial(self.client.compare, self.targets, asked, conversation=self.conversation, **self.options)
        self._last = show_replies(self.targets, ask, reasoning=self.reasoning)
        self.attachments = []
        if self.conversation is None:
            lead = min(self._last, key=lambda reply: (reply.error is not None, not reply.text))
            self._history = [*asked, {"role": "assistant", "content": lead.text}]
        return self._last

    def converse(self) -> None:
        if self.conversation is not None:
            self.client.conversation(self.conversation)
        with output.progress() as show:
            first = self.client.load(self.targets[0], on_progress=show)
        names = ", ".join([f"{first.archetype}@{first.version}", *self.targets[1:]])
        picking = " The first reply is continued unless you type /pick N." if len(self.targets) > 1 else ""
        output.remark(f"Talking to {names}.{picking} Ctrl+C stops a reply; {END_OF_INPUT} leaves.")
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return
            try:
                if picking and line.split()[:1] == ["/pick"]:
                    self._pick(line.split()[-1])
                elif line.strip():
                    self.say(line)
            except KeyboardInterrupt:
                self._last = []
                output.remark("\n[stopped]")
            except InvalidInputError as error:
                if not sys.stdin.isatty():
                    raise
                output.remark(f"Error: {error}")

    def _pick(self, number: str) -> None:
        sound = {str(side + 1): side for side, reply in enumerate(self._last) if reply.error is None}
        if number not in sound:
            raise InvalidInputError(f"There is no such reply. Pick one of: {', '.join(sound) or 'none so far'}.")
        reply = self._last[sound[number]]
        if self.conversation is None:
            self._history[-1]["content"] = reply.text
        else:
            sides = self.client.conversation(self.conversation).turns[-1].sides
            if reply not in (shown := [side.reply for side in sides]):
                raise InvalidInputError("The conversation has moved on. Use `greenroom conversation pick`.")
            self.client.pick_reply(self.conversation, sides[shown.index(reply)].id or 0)
        output.remark(f"Continuing from {reply_target(reply)}.")
