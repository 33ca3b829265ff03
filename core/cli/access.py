"""The OpenAI-compatible API's address and key."""

import typer

commands = typer.Typer()
