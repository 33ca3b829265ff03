"""A real llama-server, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import httpx

from tests.support.engines import eventually

PROVIDED = Path(__file__).parents[2] / ".venv" / "llama.cpp" / "bin"
"""Where `packaging/run.py test` installs it."""


def find_llama_server():
    return shutil.which("llama-server") or shutil.which("llama-server", path=PROVIDED)


class LlamaServer:
    def __init__(self, model, *options, program=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = Path(model).with_name(f"llama-server-{port}.log")
        self._command = [program or find_llama_server(), "-m", model, "--host", "127.0.0.1", "--port", port, *options]
        self.process = None

    def start(self):
        # A developer's own LLAMA_ARG_* and LLAMA_API_KEY must not reach it.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with self._log.open("ab") as log:
            command = list(map(str, self._command))
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            eventually(self._is_ready)
        except BaseException:
            self.kill()
            raise
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self._log.read_text(errors="replace")[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False, verify=False).is_success

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
