"""As much of the Hub's HTTP protocol as downloads, searches and uploads use, on loopback."""

import base64
import contextlib
import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

from tests.support.request_handler import RequestHandler

COMMIT = "a" * 40
ACCOUNT, TOKEN = "me", "stand-in-token"
LISTED_AT_ONCE = 10


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 1

    @property
    def head(self):
        return f"{self.commits:040x}"


def listed(model, parameters=None, dtype="BF16", tags=("license:apache-2.0",), **fields):
    """A model as a search gives it."""
    weights = {"safetensors": {"parameters": {dtype: parameters}, "total": parameters}} if parameters else {}
    usual = {"pipeline_tag": "text-generation", "gated": False, "downloads": 0}
    return {"id": model, "tags": ["safetensors", *tags], **usual, **weights, **fields}


class StandInHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}
        self.gated = set()
        self.fetched = []
        self.listing = []
        self.repositories = {}
        self.blobs = {}
        self.requests = []
        self.refusals = {}
        """The status to answer with, by a part of the path."""
        self.on_request = lambda _: None
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Handler(RequestHandler):
    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def _json(self, value, **headers):
        self._send(200, json.dumps(value).encode(), Content_Type="application/json", **headers)

    def _answer(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.body
        hub.requests.append(path)
        hub.on_request(path)
        if status := next((status for part, status in hub.refusals.items() if part in path), None):
            limit = {"RateLimit": '"api";r=0;t=240'} if status == 429 else {}
            self._send(status, X_Error_Message="Invalid credentials in Authorization header" * (status == 401), **limit)
        elif path == "/":
            self._send(200)
        elif path == "/api/models":
            self._search(parse_qs(urlsplit(self.path).query))
        elif self.command == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            self._send(200)
        elif "/resolve/" in path or "/tree/" in path:
            self._download()
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self._send(401, X_Error_Message="Invalid credentials in Authorization header")
        elif self.command == "POST":
            self._write(path, body)
        elif path == "/api/whoami-v2":
            self._json({"name": ACCOUNT})
        else:
            self._describe(path.removeprefix("/api/models/"))

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def _search(self, query):
        words, start = query["search"][0].lower().split(), int(query.get("cursor", [0])[0])
        found = [one for one in self.server.listing if all(word in one["id"].lower() for word in words)]
        found = [one for one in found if set(query["filter"]) <= set(one["tags"])]
        found.sort(key=lambda one: -one[query["sort"][0]])
        end = start + min(int(query["limit"][0]), LISTED_AT_ONCE)
        following = f"{self.server.url}/api/models?{urlencode(query | {'cursor': end}, doseq=True)}"
        link = {"Link": f'<{following}>; rel="next"'} if end < len(found) else {}
        self._json(
            [{key: one[key] for key in ("id", *query["expand"]) if key in one} for one in found[start:end]], **link
        )

    def _describe(self, model):
        def sibling(name, data):
            lfs = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
            return {"rfilename": name} | ({"lfs": lfs} if _is_large(name) and "blobs=" in self.path else {})

        if found := self.server.repositories.get(model):
            files = [sibling(name, data) for name, data in found.files.items()]
            self._json({"id": model, "private": found.private, "sha": found.head, "siblings": files})
        else:
            self._send(404, X_Error_Code="RepoNotFound")

    def _write(self, path, body):
        hub = self.server
        if "/commit/" in path:
            self._commit(path.removeprefix("/api/models/").partition("/commit/")[0], map(json.loads, body.splitlines()))
            return
        asked = json.loads(body)
        if path == "/api/repos/create":
            model = f"{asked['organization']}/{asked['name']}"
            if model in hub.repositories or asked["organization"] != ACCOUNT:
                self._send(409 if model in hub.repositories else 403, X_Error_Message="You cannot create that model")
            else:
                hub.repositories[model] = Repository(asked.get("visibility") == "private")
                self._json({"url": f"{hub.url}/{model}"})
        elif "/preupload/" in path:
            modes = {one["path"]: "lfs" if _is_large(one["path"]) else "regular" for one in asked["files"]}
            self._json({"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]})
        elif path.endswith("/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{hub.url}/storage"}}}
            self._json({"transfer": "basic", "objects": [one | actions for one in asked["objects"]]})
        elif path == "/api/validate-yaml":
            self._json({})
        else:
            self._send(404)

    def _commit(self, model, lines):
        found, (header, *changes) = self.server.repositories[model], lines
        if header["value"].get("parentCommit", found.head) != found.head:
            self._send(412, X_Error_Message="A commit has happened since")
            return
        for change in changes:
            file = change["value"]
            data = self.server.blobs[file["oid"]] if change["key"] == "lfsFile" else base64.b64decode(file["content"])
            found.files[file["path"]] = data
        found.commits += 1
        url = f"{self.server.url}/{model}/commit/{found.head}"
        self._json({"commitUrl": url, "commitOid": found.head, "pullRequestUrl": None})

    def _download(self):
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


def _is_large(name):
    return name.endswith(".safetensors")
