"""Commands that choose the live version, and say why it is live."""

from typing import Annotated

import typer

from ...client import Release, ReleaseEntry, Split, WeightsUsed
from ...common.units import format_moment
from ...schema.archetypes import Strategy
from ...schema.releases import ROLLBACK_P
from .. import output
from ..common import connect, drop_none, group
from ..options import NameArgument

commands = group()
release = group(
    commands, "release", "What is live and why: splits, the audit trail, pins, and the weights that answered."
)

NoteOption = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the audit trail.")]


@commands.command()
def deploy(
    target: Annotated[str, typer.Argument(metavar="NAME@VERSION")],
    strategy: Annotated[Strategy, typer.Option(help="To everyone, to a share of callers, or to listed ones.")] = (
        "immediate"
    ),
    percent: Annotated[
        float | None, typer.Option(metavar="P", min=0, max=100, help="For gradual: the share, 10 by default.")
    ] = None,
    callers: Annotated[
        list[str] | None, typer.Option("--caller", metavar="USER", help="For test: one who gets it. Repeat it.")
    ] = None,
    hours: Annotated[
        float | None,
        typer.Option(
            "--complete-after", metavar="HOURS", min=0, help="For gradual: when it goes to everyone. 24; 0 is never."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Without asking the gate. This is recorded.")] = False,
    note: NoteOption = "",
) -> None:
    """Make a version live if it passes the gate. Run it again to widen or complete a gradual release."""
    if "@" not in target:
        raise typer.BadParameter(f"Name the version too, as in {target}@v1.0.1.")
    if (percent, hours) != (None, None) and strategy != "gradual":
        raise typer.BadParameter(f"{'--complete-after' if percent is None else '--percent'} needs --strategy gradual.")
    if callers and strategy != "test":
        raise typer.BadParameter("--caller needs --strategy test.")
    split = drop_none(percent=percent, complete_after_hours=hours, callers=callers)
    done = output.tracked(connect().deploy, target, strategy=strategy, force=force, note=note, **split)
    output.warn(done.warnings)
    if not done.deployed:
        output.fail(
            done, "refused", done.reason, "\n".join([f"{done.summary} --force deploys it anyway.", *done.advice])
        )
    output.result(done, done.summary)


@commands.command()
def rollback(
    name: NameArgument,
    to: Annotated[str | None, typer.Option(metavar="VERSION", help="By default, the one live before.")] = None,
    note: NoteOption = "",
) -> None:
    """End a gradual or test release, or else make an earlier version live again."""
    done = connect().rollback(name, to=to, note=note)
    output.warn(done.warnings)
    output.result(done, done.summary)


@release.command()
def show(name: NameArgument) -> None:
    """Show why the live version is live, and both sides of a gradual or test release."""
    _show(connect().release(name))


@release.command()
def pin(name: NameArgument, note: NoteOption = "") -> None:
    """Keep automation from replacing the live version."""
    _show(connect().pin_release(name, note=note))


@release.command()
def unpin(name: NameArgument, note: NoteOption = "") -> None:
    """Let automation replace the live version."""
    _show(connect().pin_release(name, False, note=note))


@release.command()
def history(name: NameArgument) -> None:
    """Show the audit trail, newest first."""
    entries = connect().release_history(name)
    rows = ((format_moment(e.time), e.what, e.version, e.actor, e.verdict or None, e.explanation) for e in entries)
    header = ("When", "What", "Version", "By", "Gate", "Why")
    output.result(entries, output.table(header, rows) if entries else "Nothing has been deployed.")


@release.command()
def usage(name: NameArgument) -> None:
    """Show which weights answered requests. Exits 1 if any were not the intended ones."""
    found = connect().release_usage(name)

    def row(one: WeightsUsed) -> list[object]:
        use = (one.replies, one.recent, format_moment(one.last_used))
        return [one.version, one.sha256 and one.sha256[:12], one.backend, *use, one.problem or "ok"]

    header = ("Version", "SHA-256", "Backend", "Replies", "Recent", "Last used", "Check")
    text = f"{found.summary}\n\n{output.table(header, map(row, found.weights))}" if found.weights else found.summary
    if found.verified is False:
        output.fail(found, "wrong_weights", found.summary, text)
    output.result(found, text)


def _show(found: Release) -> None:
    lines = [f"{found.archetype}@{found.live} is live{', and pinned' if found.pinned else ''}.", _why(found.why)]
    if found.rolled_back:
        lines.append(f"Rolled back, so never deployed automatically: {', '.join(found.rolled_back)}.")
    if split := found.split or found.last_split:
        lines += ["", *_describe(split)]
    output.warn(found.warnings)
    output.result(found, "\n".join(lines))


def _why(entry: ReleaseEntry | None) -> str:
    if entry is None:
        return "Nothing has been deployed."
    return f"Since {format_moment(entry.time)}, by {entry.agent}. {entry.explanation}"


def _describe(split: Split) -> list[str]:
    title = f"{split.strategy} release of {split.candidate.version} to {split.audience}"
    rows = (
        (s.version, s.requests, s.errors, s.rewards, None if s.mean_reward is None else f"{s.mean_reward:.3g}")
        for s in (split.live, split.candidate)
    )
    since = f"A {title}, since {format_moment(split.started_at)}:"
    table = output.table(("Version", "Requests", "Errors", "Scored", "Mean reward"), rows)
    lines = [f"The {title} has ended. {split.ending}" if split.ending else since, table]
    if split.strategy == "gradual" and not split.ending:
        lines.append(
            f"Is it worse? Errors p = {split.errors_p:.2g}, rewards p = {split.rewards_p:.2g}. "
            f"It is rolled back when either reaches {ROLLBACK_P}. {split.outlook}".strip()
        )
    return lines
