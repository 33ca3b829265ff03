"""Opening the window, as a process of its own."""

import os
import subprocess
import sys

from ..schema.errors import UnavailableError


def open_window() -> int:
    displays = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(os.environ.get(name) for name in displays):
        raise UnavailableError(
            "There is no display for the window. Without one, use the commands: `greenroom serve`, `status`, "
            "`archetype add`, `chat`, `train`, `benchmark` and `deploy`. `greenroom --help` lists them all."
        )
    command = [sys.executable, "-P", "-m", "greenroom.gui"]
    if os.name == "posix":
        os.execv(sys.executable, command)
    return subprocess.call(command)
