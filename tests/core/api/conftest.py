import json

import httpx
import openai
import pytest


@pytest.fixture
def api(client):
    """OpenAI's own client, with the inference key. It checks every reply against its types."""
    access = client.api_access()
    options = {"max_retries": 0, "timeout": 200, "_strict_response_validation": True}
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=access.base_url, api_key=access.key, http_client=direct, **options) as api:
        yield api


@pytest.fixture
def web(client, shared_home):
    """Plain HTTP, with the token."""
    token = json.loads((shared_home / "engine.json").read_text())["token"]
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=client.url, headers=headers, trust_env=False, timeout=200) as web:
        yield web


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tests.support.encoders import make_encoder

    return make_encoder(tmp_path_factory.mktemp("models") / "tiny-encoder")
