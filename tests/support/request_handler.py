"""The request handler that the stand-in servers share."""

from http.server import BaseHTTPRequestHandler


class RequestHandler(BaseHTTPRequestHandler):
    """Reads each request's bytes into `body`, and logs nothing.

    A cancelled client may hang up between its headers and its body. Like a real server, this drops that request.
    """

    def parse_request(self):
        try:
            if not super().parse_request():
                return False
            chunked = self.headers["Transfer-Encoding"] == "chunked"
            self.body = self._read_chunks() if chunked else self._read(int(self.headers.get("Content-Length", 0)))
        except ConnectionError:
            self.close_connection = True
            return False
        return True

    def log_message(self, *_):
        pass

    def _read(self, size):
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionAbortedError
        return data

    def _read_chunks(self):
        chunks = []
        while chunk := self._read(int(self.rfile.readline() or "0", 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)
