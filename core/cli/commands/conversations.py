"""Commands that read, change, search and export saved conversations."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import typer

from ...client import Client, Conversation, Reply, Turn
from ...common.errors import NotFoundError
from ...common.units import format_moment
from ...schema.attachments import split_attachments
from .. import output
from ..attachments import AttachOption, read_attachments
from ..common import connect, group, write_out
from ..options import (
    EncodingOption,
    IdArgument,
    MaxTokensOption,
    OutOption,
    ReasoningOption,
    TemperatureOption,
    sampling,
)
from ..replies import facts, in_full, show_replies

commands = group()
conversation = group(commands, "conversation", "Read, change, search and export saved conversations.")
TurnArgument = Annotated[int, typer.Argument(metavar="TURN", help="Its number in `conversation show`.")]
ReplyArgument = Annotated[int | None, typer.Argument(metavar="[TURN]", help="Default: the last reply.")]
ToOption = Annotated[
    list[str] | None, typer.Option("--to", metavar="NAME[@VERSION]", help="Up to four. Default: those asked before.")
]


def _describe(found: Conversation, *, reasoning: bool = False) -> str:
    parts = [f"Conversation {found.id}: {found.title or 'New chat'}"]
    for turn in found.turns:
        others = ", ".join(f"#{take}" for take in turn.takes if take != turn.id)
        for side in turn.sides or [turn]:
            followed = side.id == turn.id
            standing = "picked" if side.picked else "continued from" if followed and turn.sides else None
            replaced = f"in place of {others}" if followed and others else None
            parts.append(_describe_turn(side, [standing, side.thumb and f"thumb {side.thumb}", replaced], reasoning))
            if side.correction is not None:
                parts.append(f"Your correction of #{side.id}\n{side.correction}")
    return "\n\n".join(parts)


def _describe_turn(turn: Turn, notes: list[str | None], reasoning: bool) -> str:
    heading = " · ".join(filter(None, [f"#{turn.id} {facts(turn.reply) if turn.reply else turn.role}", *notes]))
    if turn.reply is None:
        typed, attachments = split_attachments(turn.content)
        folded = (f"(attached: {attachment.name}, {attachment.extent})" for attachment in attachments)
        return "\n".join(filter(None, [heading, *folded, typed]))
    fallback = f"\n(fallback: {turn.reply.fallback})" if turn.reply.fallback else ""
    return in_full(heading + fallback, turn.reply, reasoning=reasoning)


@conversation.command("list")
def list_conversations() -> None:
    """List the conversations, newest first."""
    found = connect().conversations()
    rows = ([c.id, format_moment(c.updated_at), ", ".join(c.targets) or None, c.title] for c in found)
    empty = "There are no conversations yet. `greenroom chat NAME --save` starts one."
    output.result(found, output.table(["Id", "Updated", "With", "Title"], rows) if found else empty)


@conversation.command()
def show(number: IdArgument, reasoning: ReasoningOption = False) -> None:
    """Print a conversation, with the number of each turn."""
    found = connect().conversation(number)
    output.result(found, lambda: _describe(found, reasoning=reasoning))


@conversation.command()
def search(text: str, limit: Annotated[int | None, typer.Option(min=1, help="Default: every match.")] = None) -> None:
    """Find plain text in titles and turns, whatever its case."""
    every = connect().search_conversations(text)
    found = every[:limit]
    rows = (
        [m.conversation.id, m.conversation.title, m.turn and f"#{m.turn}{' (replaced)' * m.replaced}", m.excerpt]
        for m in found
    )
    output.result(found, output.table(["Id", "Title", "Turn", "Text"], rows) if found else "Nothing matches.")
    output.note_cut(len(found), len(every), "matching conversations", "Leave out --limit for all.")


@conversation.command()
def edit(
    number: IdArgument,
    turn: TurnArgument,
    text: str,
    to: ToOption = None,
    reasoning: ReasoningOption = False,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    attach: AttachOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Send TEXT in the place of an earlier message. `restore` brings back what it replaces."""
    client, options = connect(), sampling(temperature, max_tokens, top_p, top_k, seed)
    ask = partial(client.edit_message, number, turn, text, attach=read_attachments(client, attach, encoding), **options)
    _ask_again(ask, to or _asked_at(client, number, turn), reasoning)


@conversation.command()
def regenerate(
    number: IdArgument,
    turn: ReplyArgument = None,
    to: ToOption = None,
    reasoning: ReasoningOption = False,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
) -> None:
    """Ask again for a reply. `restore` brings back what it replaces."""
    client, options = connect(), sampling(temperature, max_tokens, top_p, top_k, seed)
    turn = _last_reply(client, number) if turn is None else turn
    _ask_again(partial(client.regenerate, number, turn, **options), to or _asked_at(client, number, turn), reasoning)


@conversation.command("continue")
def continue_reply(
    number: IdArgument,
    turn: ReplyArgument = None,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
) -> None:
    """Go on with a reply that was stopped or cut off, and print the rest of it."""
    client, options = connect(), sampling(temperature, max_tokens, top_p, top_k, seed)
    turn = _last_reply(client, number) if turn is None else turn
    ask = partial(client.continue_reply, number, turn, **options)
    (reply,) = show_replies([f"#{turn}"], lambda **hooks: [ask(**hooks)], reasoning=False)
    output.result(reply, "")


def _last_reply(client: Client, number: int) -> int:
    turns = client.conversation(number).turns
    if not turns or turns[-1].id is None:
        raise NotFoundError(f"Conversation {number} has no reply yet. Use `greenroom chat NAME --conversation`.")
    return turns[-1].id


def _asked_at(client: Client, number: int, turn: int) -> list[str]:
    """Return the targets of the first reply from this turn on. Empty for a replaced turn, which the engine knows."""
    reached = False
    for found in client.conversation(number).turns:
        sides = found.sides or [found]
        reached |= any(side.id == turn for side in sides)
        if reached and found.reply:
            return [side.target or side.reply.archetype for side in sides if side.reply]
    return []


def _ask_again(ask: Callable[..., list[Reply]], targets: list[str], reasoning: bool) -> None:
    output.result({"replies": show_replies(targets, partial(ask, targets=targets), reasoning=reasoning)}, "")


@conversation.command()
def pick(number: IdArgument, turn: TurnArgument) -> None:
    """Continue from one of the replies given side by side, and record the preference."""
    output.result(connect().pick_reply(number, turn), f"Conversation {number} continues from #{turn}.")


@conversation.command()
def rate(
    number: IdArgument,
    turn: TurnArgument,
    thumb: Annotated[Literal["up", "down", "none"], typer.Argument(metavar="up|down|none")],
) -> None:
    """Rate a reply up or down, which makes it a scored trajectory."""
    found = connect().rate_reply(number, turn, None if thumb == "none" else thumb)
    output.result(found, f"#{turn} has {'no thumb' if thumb == 'none' else f'a thumb {thumb}'}.")


@conversation.command()
def correct(
    number: IdArgument, turn: TurnArgument, text: Annotated[str, typer.Argument(help="An empty one takes it back.")]
) -> None:
    """Say what a reply should have been, which makes an example for SFT and a pair for DPO."""
    found = connect().correct_reply(number, turn, text or None)
    output.result(found, f"#{turn} has {'a' if text else 'no'} correction.")


@conversation.command()
def restore(number: IdArgument, turn: TurnArgument) -> None:
    """Bring back a replaced turn, with all that followed it."""
    found = connect().restore_turn(number, turn)
    output.result(found, lambda: _describe(found))


@conversation.command()
def export(
    numbers: Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="Default: all of them.")] = None,
    form: Annotated[
        Literal["markdown", "jsonl"] | None, typer.Option("--format", help="By default, from FILE, else markdown.")
    ] = None,
    out: OutOption = None,
) -> None:
    """Export conversations as Markdown, or as JSON Lines to train on."""
    write_out(out, "conversation", lambda sink: connect().export_conversations(sink, numbers or None, format=form))


@conversation.command()
def rename(number: IdArgument, title: str) -> None:
    """Rename a conversation."""
    output.result(connect().rename_conversation(number, title), f"Renamed conversation {number}.")


@conversation.command()
def remove(number: IdArgument) -> None:
    """Delete a conversation, with its replaced turns and its feedback."""
    connect().delete_conversation(number)
    output.result({"removed": number}, f"Removed conversation {number}.")
