"""Commands for stored copies, and disk use."""

import sys
from typing import Annotated, Literal

import typer

from ...client import Prunable, StorageListing, StorageResult
from ...common.units import format_bytes, plural
from .. import output
from ..common import confirm, connect, group
from ..options import YesOption

commands = group()
storage = group(
    commands,
    "storage",
    "Keep versions and windows in a folder, S3, any fsspec URL or Vercel Blob; see and free disk space.",
)

URL_HELP = "A folder, s3://BUCKET/PATH, vercel://PATH or any fsspec URL. Default: the storage_url setting."
ItemArgument = Annotated[
    str, typer.Argument(metavar="NAME@VERSION", help="Or NAME@WINDOW, for an hour's trajectories.")
]
UrlArgument = Annotated[str | None, typer.Argument(metavar="[URL]", help=URL_HELP)]


def _report(result: StorageResult) -> None:
    output.warn(result.warnings)
    output.result(result, result.message)


@storage.command()
def push(target: ItemArgument, url: UrlArgument = None) -> None:
    """Copy a version or a window to the store, and check it there."""
    _report(output.tracked(connect().push, target, url))


@storage.command()
def pull(target: ItemArgument, url: UrlArgument = None) -> None:
    """Fetch a version or a window, with its archetype if that is missing. What is live stays live."""
    _report(output.tracked(connect().pull, target, url))


@storage.command("list")
def list_items(
    url: UrlArgument = None,
    archetype: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one's.")] = None,
) -> None:
    """List versions and windows, here and at the store."""
    listing = connect().storage(archetype, url)
    output.result(listing, lambda: _listing(listing))


def _listing(listing: StorageListing) -> str:
    if not listing.items:
        return f"No version or window is here, or at {listing.url}."
    rows = (
        (item.target, item.status, item.trajectories, item.copy_in_words, item.bytes and format_bytes(item.bytes))
        for item in listing.items
    )
    return f"Store: {listing.url}\n{output.table(('NAME', 'STATUS', 'TRAJECTORIES', 'COPY', 'SIZE'), rows)}"


@storage.command()
def delete(
    target: ItemArgument,
    url: UrlArgument = None,
    local: Annotated[bool, typer.Option("--local", help="The version in the home, not the store's copy.")] = False,
    yes: YesOption = False,
) -> None:
    """Delete the store's copy for good, or with --local move a version to the trash. A live one is refused."""
    if local and url is not None:
        raise typer.BadParameter("It deletes from the home, so it takes no URL.", param_hint="--local")
    client = connect()
    confirm(f"Delete {target} from the {'home' if local else 'store, for good'}?", yes=yes)
    _report(client.delete_version(target) if local else client.delete_copy(target, url))


@storage.command()
def usage() -> None:
    """Show what the home takes on disk, by kind."""
    found = connect().disk_usage()
    lines = [
        output.table(("KIND", "SIZE"), ((part.title, format_bytes(part.bytes)) for part in found.parts)),
        f"{format_bytes(found.total_bytes)} in all. {format_bytes(found.free_bytes)} is free at {found.home}.",
    ]
    if found.prunable:
        lines.append(f"`greenroom storage prune` would free {_size(found.prunable)}.")
    output.result(found, "\n".join(lines))


@storage.command()
def prune(
    only: Annotated[Literal["checkpoints", "trash"] | None, typer.Option(help="Prune only this kind.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first. Needed outside a terminal.")] = False,
) -> None:
    """List the checkpoints of ended runs and the trash, and delete them for good."""
    client = connect()
    going = [entry for entry in client.disk_usage().prunable if only in (None, entry.kind)]
    if going:
        rows = ((entry.title, format_bytes(entry.bytes), entry.path) for entry in going)
        output.remark(output.table(("WHAT", "SIZE", "PATH"), rows))
    if not going or not (yes or sys.stdin.isatty()):
        text = f"Nothing was deleted. With --yes, these would go: {_size(going)}." if going else "Nothing to prune."
        output.result({"offered": going, "removed": [], "bytes": 0, "warnings": []}, text)
        return
    confirm(f"Delete these for good, to free {_size(going)}?", yes=yes)
    pruned = output.tracked(client.prune, going)
    output.warn(pruned.warnings)
    text = f"Deleted {plural(len(pruned.removed), 'item')}, which freed {format_bytes(pruned.bytes)}."
    output.result({"offered": going, **dict(pruned)}, text)


def _size(entries: list[Prunable]) -> str:
    return format_bytes(sum(entry.bytes for entry in entries))
