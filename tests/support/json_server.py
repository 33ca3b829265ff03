"""A server on loopback whose answers are one function's."""

import contextlib
import json
import threading
from http.server import ThreadingHTTPServer

from tests.support.request_handler import RequestHandler


class JsonServer:
    """`answer(path, body)` returns JSON, or a status alone. `start` after `stop` brings it back at the same `url`."""

    def __init__(self, answer):
        class Handler(RequestHandler):
            def do_POST(self):
                body = json.loads(self.body or "null")
                result = answer(self.path, body)
                status, result = (result, {}) if isinstance(result, int) else (200, result)
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(result).encode())

            do_GET = do_POST

        self._handler, self._port = Handler, 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        self._server = _Server(("127.0.0.1", self._port), self._handler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
