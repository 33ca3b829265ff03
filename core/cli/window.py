"""Opening the window, as a process of its own."""

import os
import subprocess
import sys

from ..common.errors import UnavailableError


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")))


def open_window() -> int:
    if not has_display():
        raise UnavailableError(
            "There is no display for the window. Without one, use the commands: `greenroom serve`, `status`, "
            "`archetype add`, `chat`, `train`, `benchmark` and `deploy`. `greenroom --help` lists them all."
        )
    command = [sys.executable, "-P", "-m", "greenroom.gui"]
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)
