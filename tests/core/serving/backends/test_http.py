"""Requests share one client and one event loop, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.errors import CancelledError
from greenroom.core.common.operation import OperationContext
from greenroom.core.serving.backends.http import exchange
from tests.support import servers
from tests.support.engines import eventually
from tests.support.servers import HANG, piece, saying


def ask(server, task, listener):
    return exchange(f"{server.url}/v1/completions", None, {"model": "m"}, task.check, 60, listener)


def test_more_requests_than_httpx_allows_by_default_run_at_once_on_one_thread(stand_in):
    server, gate, threads = stand_in("m"), threading.Event(), set()
    server.script.extend([[gate, *saying("a")]] * 110)
    with ThreadPoolExecutor(110) as callers:
        asked = [
            callers.submit(ask, server, OperationContext(), lambda _: threads.add(threading.current_thread()))
            for _ in range(110)
        ]
        try:
            eventually(lambda: not server.script)
        finally:
            gate.set()
    assert ([one.result() for one in asked], len(threads)) == ([b""] * 110, 1)


def test_stopping_a_request_hangs_up_on_it_alone(stand_in):
    server, gate, lines, stopped = stand_in("m"), threading.Event(), [], OperationContext()
    server.script.extend([[gate, *saying("whole")], [piece(content="So far"), HANG]])
    with ThreadPoolExecutor(1) as callers:
        other = callers.submit(ask, server, OperationContext(), lines.append)
        eventually(lambda: len(server.script) == 1)
        with pytest.raises(CancelledError):
            ask(server, stopped, lambda _: stopped.stop.set())
        hung_up = server.hung_up.wait(60)
        gate.set()
    assert hung_up and other.result() == b"" and b"whole" in b"".join(lines)


def test_one_servers_cookie_is_not_sent_to_another(stand_in, monkeypatch):
    cookies, end_headers = [], servers._Handler.end_headers

    def with_cookie(handler):
        cookies.append(handler.headers["Cookie"])
        handler.send_header("Set-Cookie", "session=secret; Path=/")
        end_headers(handler)

    monkeypatch.setattr(servers._Handler, "end_headers", with_cookie)
    for server in (stand_in("m"), stand_in("m")):
        ask(server, OperationContext(), None)
    assert cookies == [None, None]
