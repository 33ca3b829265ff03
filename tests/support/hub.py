"""As much of the Hub's HTTP protocol as a download uses, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class StandInHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.gated = set()
        self.fetched = []
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        owner, name, verb, _, *rest = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        model = f"{owner}/{name}"
        folder = self.server.models.get(model)
        if model in self.server.gated:
            self._send(401, X_Error_Code="GatedRepo")
        elif folder is None:
            self._send(401, X_Error_Code="RepoNotFound")
        elif verb == "tree":
            files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in folder.iterdir()]
            self._send(200, json.dumps(files).encode())
        elif (folder / rest[0]).exists():
            body = (folder / rest[0]).read_bytes()
            if self.command == "GET":
                self.server.fetched.append(rest[0])
                if rest[0].endswith(".safetensors"):
                    self.server.flowing.wait(60)
            self._send(200, body, X_Repo_Commit=COMMIT, ETag=f'"{hashlib.sha256(body).hexdigest()}"')
        else:
            self._send(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET
