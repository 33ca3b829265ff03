"""The stand-in servers hear only requests that arrived whole."""

import socket

import pytest

from tests.support.json_server import JsonServer

SIZED = b'Content-Length: 8\r\n\r\n{"a": 1}'
CHUNKED = b'Transfer-Encoding: chunked\r\n\r\n3\r\n{"a\r\n5\r\n": 1}\r\n0\r\n\r\n'


@pytest.mark.parametrize("request_end", [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_a_request_that_is_cut_anywhere_in_its_body_is_dropped(request_end, capsys):
    heard = []
    server = JsonServer(lambda _, body: heard.append(body))
    try:
        for length in range(request_end.index(b"\r\n\r\n") + 4, len(request_end) + 1):
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
                connection.sendall(b"POST / HTTP/1.1\r\n" + request_end[:length])
                connection.shutdown(socket.SHUT_WR)
                assert bool(connection.makefile("rb").read()) == (length == len(request_end))
    finally:
        server.stop()
    assert (heard, capsys.readouterr().err) == ([{"a": 1}], "")
