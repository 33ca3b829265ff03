"""Finding the engine of a home, and starting one."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..common.engine_lock import engine_lock
from ..common.errors import FULL_DISK, UnavailableError
from ..common.home import Home, insist
from ..common.units import MB

START_SECONDS = 60


class Address(NamedTuple):
    url: str
    token: str
    pid: int


def _client_lock(home: Home) -> FileLock:
    home.require_writable()
    # Probing takes the engine's lock for an instant, which another client must not mistake for an engine.
    return FileLock(home.root / "client.lock")


def _lock_is_held(home: Home) -> bool:
    try:
        with engine_lock(home):
            return False
    except Timeout:
        return True


def _read_address(home: Home) -> Address | None:
    try:
        fields = json.loads(home.engine_file.read_text(encoding="utf-8"))
        return Address(fields["url"], fields["token"], fields["pid"])
    except (OSError, ValueError, KeyError):
        return None


def is_running(home: Home) -> bool:
    with _client_lock(home):
        return _lock_is_held(home)


@contextlib.contextmanager
def without_engine(home: Home) -> Iterator[None]:
    """Keep any engine from starting while clients wait. Raises `Timeout` if one is running."""
    with _client_lock(home), engine_lock(home):
        yield


def find_engine(home: Home, *, start: bool, transient: bool = False) -> Address:
    with _client_lock(home):
        deadline = time.monotonic() + START_SECONDS
        # A held lock with no address is an engine on its way up or down.
        while _lock_is_held(home):
            if address := _read_address(home):
                return address
            if time.monotonic() > deadline:
                raise UnavailableError(f"An engine holds {home.engine_lock} but does not answer. End that process.")
            time.sleep(0.05)
        if not start:
            raise UnavailableError(f"No engine is running for {home.root}. Start one with `greenroom serve`.")
        return _start(home, transient)


def _start(home: Home, transient: bool) -> Address:
    home.forget_address()
    home.logs.mkdir(exist_ok=True)
    output = home.logs / "console.log"
    if output.exists():
        # It may hold the last words of a crash.
        # The last engine has it open until its process ends, a moment after it gives up the lock.
        insist(lambda: output.replace(home.logs / "console.previous.log"))
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    with output.open("wb") as sink:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "greenroom.core.cli", "serve", *(["--transient"] if transient else [])],
            env={**os.environ, "GREENROOM_HOME": str(home.root)},
            cwd=home.root,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
            creationflags=flags,
        )
    # Reaps the engine if it ends while this process lives.
    threading.Thread(target=process.wait, name="engine-reaper", daemon=True).start()
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        ended = process.poll() is not None
        if address := _read_address(home):
            return address
        if ended:
            # On a full disk it could not even write why.
            silence = "it gave no reason." if shutil.disk_usage(home.root).free > MB else FULL_DISK
            said = output.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [silence]
            raise UnavailableError(f"The engine could not start: {said[-1].removeprefix('Error: ')}")
        time.sleep(0.03)
    process.kill()
    raise UnavailableError(f"The engine did not start within {START_SECONDS} s. See {output}.")
