"""Stores on loopback: a real S3 server, which is SeaweedFS, and a stand-in for Vercel Blob."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests.support.engines import eventually
from tests.support.request_handler import RequestHandler

VENV = Path(__file__).parents[2] / ".venv"
S3_LIBRARIES = VENV / "s3"
"""Where `packaging/run.py test` installs s3fs."""
KEYS = {"AWS_ACCESS_KEY_ID": "greenroom-test-id", "AWS_SECRET_ACCESS_KEY": "greenroom-test-secret"}
TOKEN = "vercel_blob_rw_store_greenroomtestsecret"


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=VENV / "seaweedfs" / "bin")


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives the variables that lead an AWS client to it, and to nothing else."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as held:
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 20,
    }
    variables = KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("wb") as log:
        environment = variables | {"HOME": str(folder)}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text(errors="replace")[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        eventually(is_ready, 120)
        yield variables
    finally:
        process.kill()
        process.wait()
        for part in ("master", "volume", "filer", "s3"):
            for name in (f"{part}-{ports[f'{part}.port']}", f"{part}-grpc-{ports[f'{part}.port.grpc']}"):
                Path(f"/tmp/seaweedfs-{name}.sock").unlink(missing_ok=True)


class BlobStandIn(ThreadingHTTPServer):
    """A private store, after the requests that Vercel's SDK makes. A page of a listing has three blobs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _BlobHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.blobs, self.parts, self.heard = {}, {}, []
        self.hiccups = 0
        """How many uploads to refuse next, in the way that the SDK tries again."""
        self.variables = {
            "BLOB_READ_WRITE_TOKEN": TOKEN,
            "VERCEL_BLOB_API_URL": f"{self.url}/api",
            "VERCEL_TELEMETRY_BRIDGE_URL": f"{self.url}/telemetry",
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def describe(self, name):
        url = f"{self.url}/blobs/{quote(name)}"
        kind = {"contentType": "application/octet-stream", "contentDisposition": "attachment"}
        facts = {"size": len(self.blobs[name]), "uploadedAt": "2026-01-31T14:00:00.000Z"}
        return {"url": url, "downloadUrl": f"{url}?download=1", "pathname": name, **kind, **facts}

    def answer(self, method, path, query, headers, body):
        action = headers.get("x-mpu-action")
        self.heard.append((method, path, query, action))
        if (given := headers.get("Authorization")) != f"Bearer {TOKEN}":
            return 400, {"error": {"code": "bad_request", "message": f"No store takes {given}"}}
        if path.startswith("/blobs/"):
            return 200, self.blobs[unquote(path.removeprefix("/blobs/"))]
        if path == "/api/delete":
            for url in json.loads(body)["urls"]:
                del self.blobs[unquote(url.partition("/blobs/")[2])]
            return 200, None
        if method == "GET":
            names = sorted(name for name in self.blobs if name.startswith(query.get("prefix", "")))
            end = int(query.get("cursor", 0)) + 3
            page = [self.describe(name) for name in names[end - 3 : end]]
            return 200, {"blobs": page, "hasMore": end < len(names), "cursor": str(end)}
        if headers.get("x-vercel-blob-access") != "private" or headers.get("x-add-random-suffix") != "0":
            return 400, {"error": {"code": "bad_request", "message": "Not a private blob under its own name"}}
        if self.hiccups:
            self.hiccups -= 1
            return 503, {"error": {"code": "service_unavailable"}}
        name = query["pathname"]
        if action == "create":
            return 200, {"uploadId": "upload", "key": name}
        if action == "upload":
            self.parts[etag := f"{name}#{headers['x-mpu-part-number']}"] = body
            return 200, {"etag": etag}
        self.blobs[name] = b"".join(self.parts.pop(part["etag"]) for part in json.loads(body)) if action else body
        return 200, self.describe(name)


class _BlobHandler(RequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        status, answer = self.server.answer(self.command, url.path, query, self.headers, self.body)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST = do_GET
