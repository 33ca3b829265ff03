"""No route answers without the token."""

import json

import httpx


def test_no_route_answers_without_the_token(client, shared_home):
    address = json.loads((shared_home / "engine.json").read_text())
    token = address["token"]
    refused = [{}, *({"Authorization": given} for given in ("Bearer", f"Bearer {token[:-1]}", token))]
    with httpx.Client(base_url=address["url"], trust_env=False) as web:
        paths = web.get("/openapi.json", headers={"Authorization": f"Bearer {token}"}).json()["paths"]
        assert {"/api/events", "/api/uploads", "/api/stop", "/v1/models"} <= paths.keys()
        # Paths that the description leaves out, or that nothing serves, are refused alike.
        for path, methods in (paths | {path: ["get"] for path in ("/openapi.json", "/docs", "/")}).items():
            for method in (*methods, "head", "options"):
                for headers in refused:
                    assert web.request(method, path, headers=headers).status_code == 401, (method, path, headers)
