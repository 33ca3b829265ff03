"""Environments."""

import typer

commands = typer.Typer()
