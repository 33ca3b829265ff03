"""Who may call the engine, from where, and with how much."""

import json
import os
import subprocess
import sys

import openai
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from greenroom.core.api.keys import ApiKeys
from greenroom.core.api.lifetime import Lifetime
from greenroom.core.api.middleware import MOST_CONTROL_BYTES, MOST_INFERENCE_BYTES, RequestGuard
from greenroom.core.cli.main import run
from greenroom.core.common.home import Home
from greenroom.core.common.units import MB


def test_the_inference_key_opens_v1_alone_until_it_is_replaced(client, api, web, shared_home):
    key = {"Authorization": f"Bearer {api.api_key}"}
    for path, methods in web.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert (web.request(method, path, headers=key).status_code == 403) == path.startswith("/api/")
    fresh = client.rotate_api_key().key
    with pytest.raises(openai.AuthenticationError) as refusal:
        api.models.list()
    assert refusal.value.code == "invalid_api_key"
    assert list(api.with_options(api_key=fresh).models.list()) == []
    assert web.get("/v1/models").status_code == 200
    assert fresh not in (shared_home / "logs/engine.log").read_text()


def test_the_key_outlasts_the_engine_and_is_its_owners_alone(tmp_path):
    home = Home.find(tmp_path)
    keys = ApiKeys(home, "token")
    assert ApiKeys(home, "token").inference == keys.inference
    keys.rotate()
    assert ApiKeys(home, "token").inference == keys.inference
    assert os.name != "posix" or (tmp_path / "inference.key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "inference.key").write_text("\n")
    assert len(ApiKeys(home, "token").inference) > 40


def test_a_foreign_host_or_origin_is_refused_and_a_tunnel_is_not(client, web):
    def status(**headers):
        (code,) = {web.get(path, headers=headers).status_code for path in ("/api/info", "/v1/models")}
        return code

    assert {status(Host=host) for host in ("localhost:9", "127.0.0.1:9", "[::1]:9", "LOCALHOST.")} == {200}
    assert {status(Host=host) for host in ("foreign.test", "127.0.0.1.foreign.test", "localhost:9@foreign.test")} == {
        403
    }
    assert {status(Origin=origin) for origin in ("https://foreign.test", "null", "http://localhost:9")} == {403}
    assert status(Origin=client.url) == 200
    assert web.get("/api/access", headers={"Host": "localhost:9"}).json()["base_url"] == "http://localhost:9/v1"


def test_an_engine_put_on_the_network_answers_to_any_name_but_to_no_page(tmp_path):
    guard = RequestGuard(
        Response(), ApiKeys(Home.find(tmp_path), "token"), Lifetime(lambda: False), host="0.0.0.0", exposed=True
    )
    web = TestClient(guard, base_url="http://gpu-box.test:8000")
    assert web.get("/").status_code == 401
    web.headers["Authorization"] = "Bearer token"
    assert web.get("/").status_code == 200
    assert web.get("/", headers={"Origin": "http://gpu-box.test:8000"}).status_code == 403


def test_a_body_is_limited_whether_or_not_it_declares_its_length_but_an_upload_is_not(web, shared_home):
    def beyond(limit):
        return (b" " * MB for _ in range(limit // MB + 1))

    for body in (b"".join(beyond(MOST_INFERENCE_BYTES)), beyond(MOST_INFERENCE_BYTES)):
        refusal = web.post("/v1/chat/completions", content=body)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (413, "too_large")
    assert web.post("/api/chat", content=beyond(MOST_CONTROL_BYTES)).status_code == 413
    upload = web.post("/api/uploads", content=beyond(MOST_CONTROL_BYTES)).json()
    assert upload["bytes"] > MOST_CONTROL_BYTES
    next(shared_home.rglob(upload["id"])).unlink()


def test_the_command_prints_the_key_and_a_snippet_that_runs(client, tiny_base, capsys):
    def printed(*arguments):
        assert run(["api", *arguments]) == 0
        return capsys.readouterr().out

    before = client.api_access()
    assert printed().split() == [f"OPENAI_BASE_URL={client.url}/v1", f"OPENAI_API_KEY={before.key}"]
    assert before.key != json.loads(printed("--rotate", "--json"))["key"] == client.api_access().key
    client.add_archetype("a", base=tiny_base, quantization="none")
    client.update_settings(max_tokens=2)
    direct = os.environ | {"no_proxy": "*", "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", printed("--snippet", "python")], env=direct, check=True)
    assert client.status().loaded[0].requests == 1
