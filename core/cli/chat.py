"""Talking to an archetype."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from ..client import Client, Delta, InvalidInputError, Reply, UnavailableError
from . import output
from .common import TargetArgument, connect, group

commands = group()


@commands.command()
def chat(
    target: TargetArgument,
    text: Annotated[str | None, typer.Argument(help="Left out: a conversation, a line at a time.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option()] = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
) -> None:
    """Send a message, or hold a conversation."""
    options = {"temperature": temperature, "max_tokens": max_tokens, "top_p": top_p, "top_k": top_k, "seed": seed}
    if text is None and output.as_json:
        if sys.stdin.isatty():
            raise typer.BadParameter("With --json, give TEXT or pipe it in.")
        text = sys.stdin.read()
    client = connect()
    if text is None:
        _converse(client, target, options)
    else:
        output.result(_ask(client, target, [{"role": "user", "content": text}], options), "")


def _ask(client: Client, target: str, messages: list[dict[str, str]], options: dict[str, Any]) -> Reply:
    with contextlib.ExitStack() as loading:

        def show(delta: Delta) -> None:
            loading.close()
            print(output.printable(delta.reasoning), end="", file=sys.stderr, flush=True)
            print(output.printable(delta.text), end="", flush=True)

        progress = loading.enter_context(output.progress())
        reply = client.chat(
            target, messages, on_delta=None if output.as_json else show, on_progress=progress, **options
        )
    if reply.finish_reason == "cancelled":
        raise UnavailableError("The engine was stopped before the reply had ended. Ask again.")
    if not output.as_json:
        print(flush=True)
        speed = f" · {reply.tokens_per_second:.0f} tokens/s" if reply.tokens_per_second else ""
        cut = " · cut at the token limit" if reply.finish_reason == "length" else ""
        step = "" if reply.step is None else f" · run {reply.run}, step {reply.step}"
        output.remark(
            f"[{reply.archetype}@{reply.version}{step} · {reply.backend} · {reply.tokens} tokens{speed}{cut}]"
        )
    output.warn(filter(None, [reply.fallback]))
    return reply


def _converse(client: Client, target: str, options: dict[str, Any]) -> None:
    with output.progress() as show:
        loaded = client.load(target, on_progress=show)
    output.remark(f"Talking to {loaded.archetype}@{loaded.version}. Ctrl+C stops a reply; Ctrl+D leaves.")
    messages: list[dict[str, str]] = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _ask(client, target, asked, options).text}]
        except KeyboardInterrupt:
            output.remark("\n[stopped]")
        except InvalidInputError as error:
            if not sys.stdin.isatty():
                raise
            output.remark(f"Error: {error}")
