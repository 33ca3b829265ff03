"""Replies in a terminal, alone or side by side."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from ..client import Delta, Reply, UnavailableError
from ..common.units import plural
from ..schema.chat import SideDelta
from . import output

_ENDINGS = {"length": "cut at the token limit", "cancelled": "stopped"}


def reply_target(reply: Reply) -> str:
    return "@".join(filter(None, [reply.archetype, reply.version]))


def facts(reply: Reply) -> str:
    if reply.error:
        return f"{reply_target(reply)} · failed"
    step = None if reply.step is None else f"run {reply.run}, step {reply.step}"
    speed = f"{reply.tokens_per_second:.0f} tokens/s" if reply.tokens_per_second else None
    ending = _ENDINGS.get(reply.finish_reason)
    sure = None if reply.confidence is None else f"{reply.confidence:.0%} confident"
    context = "context {:,} of {:,}".format(*reply.context_use) if reply.context_use else None
    parts = [reply_target(reply), sure, step, reply.backend, plural(reply.tokens, "token"), speed, context, ending]
    return " · ".join(filter(None, parts))


def show_replies(targets: Sequence[str], ask: Callable[..., list[Reply]], *, reasoning: bool) -> list[Reply]:
    """Call `ask` with `on_delta` and `on_progress`, and print the replies. One streams; several print at the end."""
    show: Callable[[SideDelta], None] | None = None
    with contextlib.ExitStack() as screen:

        def hear(delta: SideDelta) -> None:
            nonlocal show
            if delta.text or delta.reasoning:
                if show is None:
                    # The progress bar gives way.
                    screen.close()
                    show = _stream(reasoning) if len(targets) == 1 else screen.enter_context(_columns(targets))
                show(delta)

        replies = ask(on_delta=None if output.as_json else hear, on_progress=screen.enter_context(output.progress()))
    if any(reply.finish_reason == "cancelled" for reply in replies):
        raise UnavailableError("The engine was stopped before the reply had ended. Ask again.")
    if not output.as_json and len(targets) == 1:
        print(flush=True)
        output.remark(f"[{facts(replies[0])}]")
    elif not output.as_json:
        parts = (in_full(f"[{n}] {facts(reply)}", reply, reasoning=reasoning) for n, reply in enumerate(replies, 1))
        print(output.printable("\n\n".join(parts)), flush=True)
    output.warn(dict.fromkeys(filter(None, (reply.fallback for reply in replies))))
    return replies


def in_full(heading: str, reply: Reply, *, reasoning: bool) -> str:
    thought = reply.reasoning.strip()
    if thought:
        thought = f"(reasoning: {thought})" if reasoning else "(reasoning folded away)"
    return "\n".join(filter(None, [heading, thought, reply.error, reply.text]))


def _stream(reasoning: bool) -> Callable[[Delta], None]:
    thinking = False

    def show(delta: Delta) -> None:
        nonlocal thinking
        if reasoning:
            print(output.printable(delta.reasoning), end="", file=sys.stderr, flush=True)
        elif delta.reasoning.strip() and not thinking:
            thinking = True
            output.remark("(reasoning folded away)")
        print(output.printable(delta.text), end="", flush=True)

    return show


@contextlib.contextmanager
def _columns(targets: Sequence[str]) -> Iterator[Callable[[SideDelta], None]]:
    """Show the end of each reply in columns as it grows, on a terminal, and erase them afterwards."""
    if not (targets and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    console, texts = Console(stderr=True), [""] * len(targets)

    def draw() -> Table:
        table = Table(box=None, expand=True)
        for target in targets:
            table.add_column(Text(output.printable(target)), ratio=1)
        width, height = max(console.width // len(targets) - 2, 1), max(console.height - 3, 1)
        ends = (Text(output.printable(text[-width * height :])).wrap(console, width) for text in texts)
        table.add_row(*(Text("\n").join(lines[-height:]) for lines in ends))
        return table

    def show(delta: SideDelta) -> None:
        texts[delta.side] += delta.text

    with Live(console=console, get_renderable=draw, transient=True, refresh_per_second=10):
        yield show
