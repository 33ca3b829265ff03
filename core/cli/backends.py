"""Other backends."""

import typer

commands = typer.Typer()
