"""A client that stops reading holds nothing up, and costs a bounded amount of memory.

The engine's app is served from the test's process, where what it still holds can be counted.
"""

import contextlib
import socket
import threading
import weakref

import pytest
import uvicorn
from fastapi import Request

from greenroom.core.api.app import build_app
from greenroom.core.api.keys import ApiKeys
from greenroom.core.api.lifetime import Lifetime
from greenroom.core.api.streams import BACKLOG, Operations
from greenroom.core.client import ActivityEvent, Client, Progress
from greenroom.core.schema.status import Activity
from tests.core.conftest import engine  # noqa: F401 - a fixture
from tests.fault_injection.faults import RECIPE
from tests.support.engines import eventually
from tests.support.runs import ROWS, jsonl

BATCH = 500
# Far more than the backlog and the sockets' buffers hold together.
SENT, TEXT = 4 * BACKLOG, "x" * 4000


class Served:
    def __init__(self, engine):  # noqa: F811
        self.engine, self.operations = engine, Operations(lambda _: None)
        self.app = build_app(engine, ApiKeys(engine.store.home, "token"), self.operations, Lifetime(lambda: False))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._server = uvicorn.Server(uvicorn.Config(self.app, lifespan="off", ws="none", log_config=None))
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()
        self.client = Client(f"http://127.0.0.1:{self._listener.getsockname()[1]}", "token")

    def close(self):
        self.client.close()
        self._server.should_exit = True
        self._thread.join()

    @contextlib.contextmanager
    def stalled(self, request):
        """Reads the start of the answer, and no more until the test does."""
        with socket.create_connection(self._listener.getsockname()) as reader:
            reader.sendall(f"{request} HTTP/1.0\r\nAccept: text/event-stream\r\n\r\n".encode())
            with reader.makefile("rb") as stream:
                assert any(line.startswith(b"event: ") for line in stream)
                yield stream

    def flood(self, make, send):
        """Returns how many of them are still in memory. A request is answered after each batch."""
        made = []
        for _ in range(SENT // BATCH):
            for _ in range(BATCH):
                made.append(weakref.ref(news := make()))
                send(news)
            self.client.new_conversation()
        assert len(self.client.conversations()) == SENT // BATCH
        return sum(reference() is not None for reference in made)


@pytest.fixture
def served(engine):  # noqa: F811
    with contextlib.closing(Served(engine)) as served:
        yield served


def test_work_goes_on_past_a_stalled_event_reader_which_is_then_cut_off(served, tiny_base, tmp_path):
    client, activity = served.client, Activity(time=0, kind="load", message=TEXT)
    with served.stalled("GET /api/events") as stream:
        held = served.flood(lambda: ActivityEvent(activity=activity), served.engine.store.events.publish)
        assert 0 < held <= BACKLOG + 2 * BATCH
        client.add_archetype("ada", base=tiny_base, quantization="none")
        run = client.train("ada", jsonl(tmp_path / "rows.jsonl", ROWS["sft"]), **RECIPE)
        assert client.wait_for_run(run.run).status == "completed"
        assert client.chat("ada", "Hello", max_tokens=2).version == "v1.0.0"
        # The stream ends, which tells its reader to fetch afresh.
        assert 0 < stream.read().count(b"event: activity") < SENT - BACKLOG


def test_progress_does_not_pile_up_behind_a_stalled_reader_which_still_gets_the_result(served):
    held = []

    def work(task):
        held.append(served.flood(lambda: Progress(message=TEXT), task.emit))
        return "done"

    @served.app.post("/long")
    async def long(request: Request):
        return await served.operations.respond(request, work)

    with served.stalled("POST /long") as stream:
        assert 0 < eventually(lambda: held)[0] <= BACKLOG + 2 * BATCH
        assert stream.read().endswith(b'event: result\ndata: "done"\n\n')
