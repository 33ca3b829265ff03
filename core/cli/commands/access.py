"""The OpenAI-compatible API's address and key."""

from typing import Annotated

import typer

from ...schema.access import Language
from .. import output
from ..common import connect, group

commands = group()


@commands.command()
def api(
    rotate: Annotated[bool, typer.Option("--rotate", help="Make a new key; the old one stops working.")] = False,
    snippet: Annotated[Language | None, typer.Option(help="Print a first request, ready to run.")] = None,
) -> None:
    """Show the address and the key for OpenAI clients."""
    client = connect()
    access = client.rotate_api_key() if rotate else client.api_access()
    if snippet:
        code = access.snippet(next((archetype.name for archetype in client.archetypes()), "NAME"), snippet)
        output.result(access.model_dump() | {"snippet": code}, code)
    else:
        output.result(access, f"OPENAI_BASE_URL={access.base_url}\nOPENAI_API_KEY={access.key}")
