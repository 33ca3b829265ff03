"""Ends a job's processes with the job, and with the engine. It is light, as each of them imports it first."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 10


def _end_descendants(process: psutil.Process) -> None:
    """Kill all descendants, repeatedly, since a launcher may start another meanwhile."""
    with contextlib.suppress(psutil.Error):
        while living := [child for child in process.children(recursive=True) if _kill(child)]:
            psutil.wait_procs(living, timeout=0.1)


def _kill(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False


def leave(code: int) -> NoReturn:
    """End this process and all that it started, whatever its threads are doing."""
    _end_descendants(psutil.Process())
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def exit_with_parent() -> None:
    """Exit this guarded process once its input closes, as it does however the engine ends."""
    if sys.platform == "linux":
        # So that what a killed worker had started stays among this process's descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def wait() -> None:
        os.read(0, 1)
        leave(1)

    threading.Thread(target=wait, name="process-guard", daemon=True).start()


@contextlib.contextmanager
def guarded_process(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], output: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    with output.open("ab") as sink:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env={**os.environ, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", **environment},
            stdin=subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            # Ctrl+C in the engine's terminal is for the engine, which has the job save first.
            start_new_session=True,
        )
    try:
        yield process
    finally:
        assert process.stdin, "it was given a pipe"
        process.stdin.close()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            _end_descendants(psutil.Process(process.pid))
            process.kill()
            process.wait()
