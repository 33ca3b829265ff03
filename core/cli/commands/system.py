"""Commands about the engine itself."""

import logging
import os
import sys
from typing import Annotated

import typer

from ...client import Client, Setting, Status, launch
from ...client.recipes import toml_value
from ...client.remote import LOCAL, URL_VARIABLE, RemoteEngine
from ...common.errors import ConflictError
from ...common.home import Home
from ...common.units import format_bytes
from .. import output
from ..common import connect, group

commands = group()
settings = group(commands, "settings", "Show and change settings.")


@commands.command()
def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535)] = None,
    transient: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the engine in the foreground."""
    from ...api import server

    def ready(url: str) -> None:
        output.result({"url": url, "pid": os.getpid()}, f"The engine is at {url}. Ctrl+C stops it.")
        sys.stdout.flush()

    server.serve(Home.find(), host=host, port=port, transient=transient, on_ready=ready)
    # A worker may still be inside torch, where the interpreter's own shutdown would abort.
    logging.shutdown()
    os._exit(0)


@commands.command()
def stop(
    remote: Annotated[bool, typer.Option("--remote", help="Stop the engine that you are attached to.")] = False,
) -> None:
    """Stop the engine. A running job saves a checkpoint and can be resumed."""
    home = Home.find()
    attached = RemoteEngine.chosen(home)
    if attached and not remote:
        raise ConflictError(
            f"You are attached to the engine at {attached.url}, which cannot be started again from here. "
            f"Add --remote to stop it, or set {URL_VARIABLE}={LOCAL} to stop this machine's."
        )
    if remote and not attached:
        raise ConflictError("You are not attached to a remote engine. Leave out --remote to stop this machine's.")
    if attached:
        Client.connect().stop_engine()
        output.result({"stopped": True}, f"The engine at {attached.url} is stopping.")
        return
    running = launch.is_running(home)
    if running:
        Client.connect(home.root, start=False).stop_engine()
    output.result({"stopped": running}, "Stopped the engine." if running else "No engine was running.")


@commands.command()
def doctor() -> None:
    """Check the set-up, and the arithmetic on each device."""
    checks = _connect_and_say().doctor()
    healthy = all(check.ok for check in checks)
    output.result({"ok": healthy, "checks": checks}, "\n".join(check.line for check in checks))
    raise typer.Exit(0 if healthy else 1)


@commands.command()
def status() -> None:
    """Show the devices and what is loaded."""
    found = _connect_and_say().status()
    output.result(found, lambda: _describe(found))


def _connect_and_say() -> Client:
    """Connect, and name a remote engine's machine so that its readings do not pass for this one's."""
    client = connect()
    if client.remote:
        output.remark(f"From the engine on {client.info().machine or 'another machine'}, at {client.url}:")
    return client


def _describe(found: Status) -> str:
    def size(count: int | None) -> str | None:
        return None if count is None else format_bytes(count)

    devices = (
        [d.name, *map(size, (d.used_bytes, d.total_bytes, d.budget_bytes)), d.problem or ""] for d in found.devices
    )
    parts = [output.table(["Device", "Used", "Total", "Budget", ""], devices)]
    rows: list[list[object]] = []
    for base in found.bases:
        rows.append([base.model, base.quantization, size(base.bytes), "", "loading" if base.loading else ""])
        for item in found.loaded:
            if item.base == base.id:
                state = "busy" if item.active_requests else "pinned" if item.pinned else ""
                rows.append([f"- {item.archetype}@{item.version}", "", size(item.bytes), item.requests, state])
    parts.append(output.table(["Loaded", "Bits", "Memory", "Requests", ""], rows) if rows else "Nothing is loaded.")
    parts += [f"Downloading {d.model}: {size(d.done_bytes)} of {size(d.total_bytes)}" for d in found.downloads]
    return "\n\n".join(parts)


@settings.command("list")
def list_settings() -> None:
    """Show each setting and where its value comes from."""
    found = connect().settings()
    output.result(found, output.table(["Setting", "Value", "From"], ([s.name, s.value, s.source] for s in found)))


@settings.command("set")
def set_setting(name: str, value: str) -> None:
    """Save a setting. VALUE is TOML, or else plain text."""
    _show(connect().update_settings(**{name: toml_value(value)}), name)


@settings.command("unset")
def unset_setting(name: str) -> None:
    """Return a setting to its default."""
    _show(connect().update_settings(**{name: None}), name)


def _show(found: list[Setting], name: str) -> None:
    setting = next(setting for setting in found if setting.name == name)
    later = " It applies after `greenroom stop`." if setting.restart_needed else ""
    output.result(setting, f"{name} is {'unset' if setting.value is None else setting.value}.{later}")
