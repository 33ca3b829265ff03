"""The judge, and traces."""

import typer

commands = typer.Typer()
