"""Commands that install a Linux desktop entry and a systemd user unit."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from string import Template

from platformdirs import user_config_path, user_data_path

from ...common.errors import ConflictError, InvalidInputError, UnavailableError
from ...common.home import Home, user_path
from .. import output
from ..common import group

ENTRY, UNIT = "greenroom.desktop", "greenroom.service"
_MARK = "# Written by Greenroom, which replaces it when it is installed again.\n"
# A session does not read the shell's profile, and would download every model again.
_CACHES = ("HF_HOME", "HF_HUB_CACHE")

commands = group()
desktop = group(commands, "desktop", "Add Greenroom to the desktop's menu, or take it out.")
service = group(commands, "service", "Install or remove a systemd user unit that runs the engine.")


def _for_desktop(word: str) -> str:
    """Quote a word as an argument, then escape it again as the value of a desktop entry's key."""
    return '"' + re.sub(r'["`$\\]', r"\\\g<0>", word).replace("\\", "\\\\").replace("%", "%%") + '"'


def _for_systemd(word: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%").replace("$", "$$") + '"'


def _resource(name: str) -> str:
    return resources.files("greenroom.resources").joinpath(name).read_text(encoding="utf-8")


def _filled(template: str, quote: Callable[[str], str]) -> str:
    """Fill a template with the command that runs this installation on this home."""
    caches = {name: user_path(os.environ[name]).absolute() for name in _CACHES if os.environ.get(name)}
    variables = [f"{name}={path}" for name, path in {"GREENROOM_HOME": Home.find().root, **caches}.items()]
    for word in (*variables, sys.executable):
        # env would take a program with = in its path for one more variable.
        if not word.isprintable() or (word == sys.executable and "=" in word):
            raise InvalidInputError(f"{word!r} cannot be written in {template}. Use a folder with a plainer name.")
    command = f"/usr/bin/env {' '.join(map(quote, [*variables, sys.executable]))} -P -m greenroom.core.cli"
    return _MARK + Template(_resource(f"linux/{template}")).substitute(command=command)


def _own(path: Path) -> Path:
    if sys.platform != "linux":
        raise UnavailableError("This is for Linux. Here, make a shortcut to `greenroom` or `greenroom serve` by hand.")
    if os.path.isfile(path) and not path.read_bytes().startswith(_MARK.encode()):  # noqa: PTH113 - never raises
        raise ConflictError(f"{path} was not written by Greenroom, so it is left alone. Move it away, and try again.")
    return path


def _entry() -> Path:
    return _own(user_data_path() / "applications" / ENTRY)


def _icon() -> Path:
    return user_data_path() / "icons" / "hicolor" / "scalable" / "apps" / "greenroom.svg"


def _unit() -> Path:
    return _own(user_config_path() / "systemd" / "user" / UNIT)


def _install(files: Mapping[Path, str], then: str) -> None:
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise InvalidInputError(f"Cannot write {path}: {error.strerror}. Check who owns its folder.") from None
    output.result({"written": list(files)}, "\n".join([*(f"Wrote {path}" for path in files), then]))


def _remove(*paths: Path, then: str = "") -> None:
    present = [path for path in paths if os.path.lexists(path)]
    for path in present:
        try:
            path.unlink()
        except OSError as error:
            raise InvalidInputError(f"Cannot remove {path}: {error.strerror}. Check who owns its folder.") from None
    said = "\n".join([*(f"Removed {path}" for path in present), then]).rstrip()
    output.result({"removed": present}, said if present else "It was not installed.")


@desktop.command("install")
def install_entry() -> None:
    """Write a menu entry and its icon, for this installation and this home."""
    files = {_entry(): _filled(ENTRY, _for_desktop), _icon(): _resource("icons/greenroom.svg")}
    _install(files, "Greenroom is in the desktop's menu.")


@desktop.command("remove")
def remove_entry() -> None:
    """Remove the menu entry and its icon."""
    _remove(_entry(), _icon())


@service.command("install")
def install_unit() -> None:
    """Write a systemd user unit, for this installation and this home."""
    start = "systemctl --user daemon-reload && systemctl --user enable --now greenroom"
    _install({_unit(): _filled(UNIT, _for_systemd)}, f"To start it now and at each login: greenroom stop; {start}")


@service.command("remove")
def remove_unit() -> None:
    """Remove the unit. An engine that it started runs on until `greenroom stop`."""
    unit = _unit()
    _remove(unit, unit.parent / "default.target.wants" / UNIT, then="`greenroom stop` ends the engine, if it runs.")
