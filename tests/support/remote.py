"""Another machine, as nearly as this one allows, and a tunnel to it that can be cut."""

import contextlib
import json
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

from greenroom.core.client import Client, GreenroomError
from tests.support.engines import eventually

_DONE = "--done--"
_PYTHON = shlex.quote(sys.executable)


def _unshare():
    for flags in ("-m", "-Urm"):
        probe = ["unshare", flags, "mount", "-t", "tmpfs", "none", "/mnt"]
        if shutil.which("unshare") and subprocess.run(probe, capture_output=True, check=False).returncode == 0:
            return probe[:2]
    return []


class RemoteMachine:
    """A shell with an engine and the tiny base in its own `~`.

    Where it can have a mount namespace, it sees an empty tmpfs in place of `tests_folder`. So it finds none of a test's
    files, and no test finds its. That disk holds `disk_bytes`, if they are given.
    """

    def __init__(self, tests_folder, base, disk_bytes=None, variables=None):
        self.folder = tests_folder / "far"
        unshare = _unshare()
        self.apart = bool(unshare)
        self._shell = subprocess.Popen(
            [*unshare, "sh"],
            cwd=base,
            env={
                **os.environ,
                "HOME": str(self.folder),
                "GREENROOM_HOME": str(self.folder / "home"),
                "HF_HUB_OFFLINE": "1",
                **(variables or {}),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self.apart:
            # The working directory stays in reach under the mount.
            size = f"-o size={disk_bytes}" if disk_bytes else ""
            self.run(f"mount -t tmpfs {size} none {shlex.quote(str(tests_folder))}")
        self.run("mkdir ~ && cp -r . ~/base && cd ~")
        self.start()

    def run(self, command):
        print(f"{command}\necho {_DONE} $?", file=self._shell.stdin, flush=True)
        lines = []
        while not (line := self._shell.stdout.readline()).startswith(_DONE):
            assert line, "the shell has ended"
            lines.append(line)
        assert line.split()[1] == "0", (command, lines)
        return "".join(lines)

    def greenroom(self, arguments):
        return self.run(f"{_PYTHON} -m greenroom.core.cli {arguments}")

    def execute(self, database, sql):
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1], isolation_level=None).execute(sys.argv[2])"
        self.run(f"{_PYTHON} -c {shlex.join([code, str(database), sql])}")

    def start(self):
        address = json.loads(self.greenroom("address --json"))
        self.url, self.token = address["url"], address["token"]

    def wait_until_stopped(self):
        check = "from greenroom.core.client.launch import Home, is_running; print(is_running(Home.find()))"
        eventually(lambda: self.run(f"{_PYTHON} -c '{check}'") == "False\n")

    def is_running(self):
        with contextlib.suppress(GreenroomError), self.client() as client:
            return bool(client.info())
        return False

    def client(self):
        """Straight to the engine, to see what has happened there."""
        return Client(self.url, self.token, remote=True)

    def close(self):
        try:
            self.greenroom("stop")
        finally:
            self._shell.communicate()


class Tunnel:
    """As `ssh -L`. While it is cut it keeps its port, and hangs up on whoever calls."""

    def __init__(self, url):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.state = "up"
        """Or 'cut', or 'silent', which closes nothing and passes nothing on."""
        self._closed = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def _accept(self):
        while not self._closed:
            if select.select([self._listener], [], [], 0.02)[0]:
                threading.Thread(target=self._forward, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as remote_engine:
            while self.state != "cut" and not self._closed:
                for source in select.select([near, remote_engine], [], [], 0.02)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if self.state == "up":
                        (remote_engine if source is near else near).sendall(data)

    def close(self):
        self._closed = True
        self._thread.join()
        self._listener.close()
