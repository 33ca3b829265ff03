"""A real OpenEnv server, on loopback. It plays the game in openenv_game.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import eventually

PROVIDED = Path(__file__).parents[2] / ".venv" / "openenv"
"""Where `packaging/run.py test` installs the library."""


class OpenEnvServer:
    """A context manager. `start` after `kill` brings it back at the same `url`."""

    def __init__(self, capacity=8):
        if not (PROVIDED / "openenv").is_dir():
            pytest.skip("needs openenv, which `python3 packaging/run.py test` installs")
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self._port = free.getsockname()[1]
        self.url, self._capacity = f"http://127.0.0.1:{self._port}", capacity

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        # -P, or this file would hide the library.
        game = Path(__file__).with_name("openenv_game.py")
        command = [sys.executable, "-P", game, str(self._port), str(self._capacity)]
        self._process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(PROVIDED)})
        try:
            eventually(self._listens)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, "the OpenEnv server ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
