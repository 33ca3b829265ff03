"""The engine as a process."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from greenroom.core.api.lifetime import OTHER_CLIENT_GRACE, QUIET_GRACE, Lifetime
from greenroom.core.client import Cancel, Client, UnavailableError, launch
from greenroom.core.common.home import Home
from tests.support.engines import eventually, kill_engine


def address(home):
    return json.loads((home / "engine.json").read_text())


def http(home):
    found = address(home)
    return httpx.Client(base_url=found["url"], headers={"Authorization": f"Bearer {found['token']}"}, trust_env=False)


def test_plain_http_gets_json_and_errors_in_one_shape(client, shared_home, tiny_base):
    client.add_archetype("a", base=tiny_base)
    body = {"target": "a", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "temperature": 0}
    with http(shared_home) as web:
        assert web.post("/api/chat", json=body, timeout=120).json()["tokens"] == 3
        failures = [
            web.post("/api/chat", json=body | {"target": "b"}),
            web.post("/api/chat", content="{", headers={"Content-Type": "application/json"}),
            web.post("/api/datasets", json={"name": "x", "files": [{"upload": "../greenroom.db", "name": "x"}]}),
            web.get(f"/api/runs/{10**30}"),
            web.get("/api/nothing"),
        ]
    assert [response.status_code for response in failures] == [404, 400, 404, 400, 404]
    assert all(response.json()["error"].keys() == {"code", "message"} for response in failures)


def test_the_event_stream_opens_with_the_status_and_carries_changes(client, tiny_base):
    cancel, kinds = Cancel(), []
    for event in client.events(cancel):
        kinds.append(event.type)
        if len(kinds) == 1:
            client.add_archetype("a", base=tiny_base)
        if event.type == "activity":
            cancel.cancel()
    assert kinds[0] == "status"
    assert {"changed", "activity"} <= set(kinds)


def test_clients_that_race_share_one_engine_which_answers_before_it_has_torch(home, tiny_base):
    with ThreadPoolExecutor(4) as threads:
        clients = list(threads.map(lambda _: Client.connect(home), range(4)))
    (pid,) = {client.info().pid for client in clients}
    clients[0].add_archetype("plain", base=tiny_base), clients[0].add_archetype("listed", base="openai/gpt-oss-20b")
    clients[0].status(), clients[0].catalogue(), clients[0].search_models("")
    assert not any("libtorch" in mapping.path for mapping in psutil.Process(pid).memory_maps())
    assert address(home).keys() == {"url", "token", "pid"}
    assert os.name != "posix" or (home / "engine.json").stat().st_mode & 0o777 == 0o600
    second = subprocess.run([sys.executable, "-m", "greenroom.core.cli", "serve"], capture_output=True, text=True)
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    log = (home / "logs/engine.log").read_text()
    assert '"model_tier":"small"' in log
    assert address(home)["token"] not in log


def test_the_token_and_the_port_outlast_a_crash_and_a_stale_file_is_not_trusted(home):
    client = Client.connect()
    before = address(home)
    kill_engine(client, home)
    with pytest.raises(UnavailableError, match="No engine is running"):
        Client.connect(start=False)
    with pytest.raises(UnavailableError, match="Lost contact"):
        client.status()
    Client.connect().stop_engine()
    assert json.loads((home / "identity.json").read_text())["token"] == before["token"]
    assert Client.connect().url == before["url"]
    Client.connect().stop_engine()
    with socket.create_server(("127.0.0.1", int(before["url"].rpartition(":")[2]))):
        assert Client.connect().url != before["url"]


def test_an_engine_that_cannot_start_says_why(home, monkeypatch):
    monkeypatch.setenv("MODEL_TIER", "enormous")
    with pytest.raises(UnavailableError, match="The variable MODEL_TIER is wrong"):
        Client.connect()


def test_a_client_is_told_when_its_environment_differs(client, monkeypatch):
    assert client.mismatches() == []
    monkeypatch.setenv("AVAILABLE_VRAM_GB", "2")
    assert "available_vram_gb unset in its environment, and here it is 2" in client.mismatches()[0]


@pytest.mark.slow
def test_a_run_outlives_a_stop_and_a_kill(home, tiny_base, rows_csv):
    client = Client.connect()
    client.add_archetype("a", base=tiny_base)
    run = client.train("a", rows_csv, max_steps=100_000, save_steps=5).run
    eventually(lambda: client.run(run).step > 5)
    client.stop_engine()
    client = Client.connect()
    stopped = client.run(run)
    assert stopped.status == "interrupted"
    assert (home / f"runs/{run}/checkpoint-{stopped.step}").is_dir()
    client.resume_run(run)
    eventually(lambda: client.run(run).step > stopped.step)
    kill_engine(client, home)
    killed = Client.connect().run(run)
    assert killed.status == "interrupted"
    assert [metric.step for metric in killed.metrics] == list(range(1, killed.step + 1))


def test_a_transient_engine_stops_when_its_last_listener_leaves(home):
    client = Client.connect(transient=True)
    events = client.events()
    next(events)
    client.update_settings(max_tokens=5)
    events.close()
    eventually(lambda: not launch.is_running(Home.find(home)))
    assert not (home / "engine.json").exists()


def test_a_run_or_another_client_keeps_a_transient_engine():
    now, work = [0.0], [True]
    lifetime = Lifetime(lambda: work[0], lambda: now[0])

    def needed_after(seconds):
        now[0] += seconds
        return lifetime.is_needed()

    lifetime.begin(), lifetime.end(by_other_client=False)
    assert needed_after(10_000)
    work[0] = False
    assert not needed_after(QUIET_GRACE)
    lifetime.begin()
    assert needed_after(10_000)
    lifetime.end(by_other_client=True)
    assert needed_after(OTHER_CLIENT_GRACE - 1)
    assert not needed_after(1)
