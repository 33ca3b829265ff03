"""A stand-in on loopback for vLLM, Groq or any OpenAI-compatible server, after their documented protocols."""

import contextlib
import json
import threading
from collections import deque
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from tests.support.request_handler import RequestHandler

DONE = b"data: [DONE]\n\n"
DROP = "drop the connection"
HANG = "say nothing until the client hangs up"


class Refusal(NamedTuple):
    status: int
    message: str = "Not now."
    retry_after: str | None = None


def piece(finish=None, logprobs=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish}]}


def saying(*words):
    """The steps of a whole reply."""
    usage = {"prompt_tokens": 11, "completion_tokens": len(words), "prompt_tokens_details": {"cached_tokens": 7}}
    pieces = [piece(content=word) for word in words]
    return [piece(role="assistant", content=""), *pieces, piece("stop"), {"choices": [], "usage": usage}, DONE]


def cut_short(*words, **delta):
    """The steps of a reply that reaches its token limit."""
    *steps, _, usage, done = saying(*words)
    return [piece(**delta), *steps, piece("length"), usage, done]


class StandIn:
    """A completion is answered by the next of `script`, else by naming the model that was asked.

    An item is a `Refusal`, or a list of steps: a chunk, bytes, DROP, HANG, or an event to wait for.
    """

    def __init__(self, *models, key=None, lora=False):
        self.models = [{"id": model, "root": str(model)} if isinstance(model, str) else model for model in models]
        self.key, self.lora = key, lora
        self.adapters = {}
        self.script = deque()
        self.listing = None
        """Answers /v1/models in place of the models, like an item of the script."""
        self.heard = []
        self.hanging, self.hung_up = threading.Event(), threading.Event()
        self._port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        self._http = _Server(("127.0.0.1", self._port), _Handler)
        self._http.stand_in, self._port = self, self._http.server_address[1]
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, ending):
        return [body for path, body in self.heard if path.endswith(ending)]

    def answer(self, path, body):
        if path == "models":
            parent = self.models[0]["id"] if self.models else None
            cards = [{"id": name, "root": root, "parent": parent} for name, root in self.adapters.copy().items()]
            return self.listing or {"object": "list", "data": self.models + cards}
        if path in ("chat/completions", "completions"):
            if body["model"] not in (*self.adapters, *(model["id"] for model in self.models)):
                return Refusal(404, f"The model `{body['model']}` does not exist.")
            return self.script.popleft() if self.script else saying("I am ", body["model"])
        if path == "load_lora_adapter" and self.lora:
            if body["lora_name"] in self.adapters:
                return Refusal(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
            if not (Path(body["lora_path"]) / "adapter_model.safetensors").is_file():
                return Refusal(404, f"No adapter found for {body['lora_path']}")
            self.adapters[body["lora_name"]] = body["lora_path"]
            return "Success"
        if path == "unload_lora_adapter" and self.lora:
            return "Success" if self.adapters.pop(body["lora_name"], None) else Refusal(404, "It cannot be found.")
        return Refusal(404, "Not Found")


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(RequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        stand_in, given = self.server.stand_in, self.headers.get("Authorization")
        body = json.loads(self.body or "null")
        stand_in.heard.append((self.path, body))
        self.close_connection = True
        if stand_in.key and given != f"Bearer {stand_in.key}":
            answer = Refusal(401, f"Incorrect API key provided: {given}")
        else:
            answer = stand_in.answer(self.path.partition("/v1/")[2], body)
        with contextlib.suppress(ConnectionError):
            if isinstance(answer, Refusal):
                self._send(answer.status, {"error": {"message": answer.message}}, answer.retry_after)
            elif isinstance(answer, list):
                self._stream(answer)
            else:
                self._send(200, answer)

    do_GET = do_POST

    def _send(self, status, answer, retry_after=None):
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, steps):
        if steps[0] not in (DROP, HANG):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        for step in steps:
            if step == HANG:
                self.server.stand_in.hanging.set()
                with contextlib.suppress(ConnectionError):
                    self.rfile.read(1)
                self.server.stand_in.hung_up.set()
            if step in (DROP, HANG):
                return
            if isinstance(step, threading.Event):
                step.wait()
                continue
            data = step if isinstance(step, bytes) else f"data: {json.dumps(step, ensure_ascii=False)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
