"""The command that publishes a version to the Hugging Face Hub."""

from typing import Annotated

import typer

from ...common.units import format_bytes
from .. import output
from ..common import confirm, connect, group
from ..options import TargetArgument, YesOption

commands = group()


@commands.command()
def publish(
    target: TargetArgument,
    repo: Annotated[str | None, typer.Argument(metavar="[REPO]", help="OWNER/NAME, or NAME in your account.")] = None,
    public: Annotated[bool, typer.Option("--public", help="For anyone to read. The default is private.")] = False,
    only_card: Annotated[bool, typer.Option("--card", help="Print the model card, and upload nothing.")] = False,
    yes: YesOption = False,
) -> None:
    """Upload a version's adapter and model card to the Hugging Face Hub."""
    if repo is None and not only_card:
        raise typer.BadParameter("Give a repository, or --card.")
    client, warned = connect(), []
    if only_card or not yes:
        card = output.tracked(client.preview_publication, target)
        target, warned = card.target, card.warnings
        if only_card:
            output.warn(warned)
            output.result(card, card.text.removesuffix("\n"))
            return
        output.remark(card.text, f"Files: {', '.join(card.files)} ({format_bytes(sum(card.files.values()))}).")
        output.warn(warned)
    confirm(f"Publish {target} to {repo}, {'for anyone to read' if public else 'privately'}?", yes=yes)
    made = output.tracked(client.publish, target, repo, public=public)
    output.warn(warning for warning in made.warnings if warning not in warned)
    output.result(made, made.summary)
