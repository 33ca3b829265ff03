"""Trajectories."""

import typer

commands = typer.Typer()
