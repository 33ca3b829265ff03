"""Describing backends: addresses, variables, keys, and the hosted fallback."""

import contextlib
import logging

import keyring
import keyring.backends.fail
import keyring.backends.null
import pytest

from greenroom.core.common.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.backends import BackendChanges, BackendSetup, NewBackend, clean_url
from greenroom.core.serving.backends.server import BackendServer
from greenroom.core.store.store import Store
from tests.support.keyring import MemoryKeyring
from tests.support.servers import DONE, Refusal, piece

KEY = "gsk_not-a-real-key"


@pytest.fixture
def ring(monkeypatch):
    ring = MemoryKeyring()
    monkeypatch.setattr(keyring.core, "_keyring_backend", ring)
    return ring


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (" http://box:8080/ ", "http://box:8080/v1"),
        ("http://[::1]:1234/v1/", "http://[::1]:1234/v1"),
        ("https://box/behind/proxy", "https://box/behind/proxy/v1"),
        ("https://box/openai/v1/chat/completions", "https://box/openai/v1"),
    ],
)
def test_an_address_may_be_given_with_or_without_its_ending(given, kept):
    assert clean_url(given) == clean_url(kept) == kept


@pytest.mark.parametrize(
    "url", [KEY, "box:80", "http://", "http://box:x", f"http://me:{KEY}@box", f"http://box?k={KEY}"]
)
def test_a_bad_address_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidInputError, match="address") as refusal:
        NewBackend.parse({"name": "far", "url": url})
    assert KEY not in str(refusal.value)


def test_the_variables_give_addresses_but_turn_nothing_on(tmp_path):
    def described(**environment):
        store = Store(Home.find(tmp_path / "home"), environment)
        for setup in store.backends.all().values():
            store.backends.save(setup)
        store.database.close()
        return {setup.name: (setup.url, setup.enabled) for setup in store.backends.all().values()}

    assert described(VLLM_PORT="7")["vllm"] == ("http://localhost:7/v1", True)
    assert described(VLLM_PORT="7", VLLM_BASE_URL="http://box:1")["vllm"] == ("http://box:1/v1", True)
    assert described(GROQ_API_URL="http://box/v1", GROQ_API_KEY=KEY) == {"groq": ("http://box/v1", False)}


def test_the_hosted_fallback_is_never_called_until_it_is_turned_on(
    remote_server, caller, driver, stand_in, monkeypatch
):
    groq = stand_in("other", "openai/gpt-oss-20b", key=KEY)
    driver.set(groq_api_url=f"{groq.url}/openai/v1")
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    caller.archetype("cy", "far", "groq")
    remote_server.stop()
    with pytest.raises(UnavailableError, match="The hosted fallback, groq, is off"):
        caller.ask("cy")
    assert (caller.engine.backends.probe("groq")[0].state, groq.heard) == ("off", [])

    found = caller.engine.backends.edit("groq", BackendChanges(enabled=True))
    assert (found.state, found.key_source, caller.engine.settings().hosted_fallback) == ("up", "GROQ_API_KEY", True)
    usage = {"x_groq": {"usage": {"prompt_tokens": 40, "completion_tokens": 3}}}
    groq.script.append([piece(content="Hosted"), piece("stop") | usage, DONE])
    reply = caller.ask("cy")
    assert (reply.backend, reply.model, reply.tokens, reply.prompt_tokens) == ("groq", "openai/gpt-oss-20b", 3, 40)
    assert reply.fallback.startswith("groq answers in place of far.")

    with pytest.raises(UnavailableError, match="groq does not offer logprobs or logit_bias"):
        caller.ask("cy", top_logprobs=1, logit_bias={1: 1})
    with pytest.raises(UnavailableError, match="cannot be reached"):
        caller.ask("ada")
    assert len(groq.bodies("/openai/v1/chat/completions")) == 1
    monkeypatch.delenv("GROQ_API_KEY")
    assert "groq needs a key" in caller.engine.backends.probe("groq")[0].problem


def test_a_model_that_the_provider_has_retired_is_named_as_the_cause(
    remote_server, caller, driver, stand_in, monkeypatch
):
    groq = stand_in("other", "openai/gpt-oss-20b", key=KEY)
    driver.set(groq_api_url=f"{groq.url}/openai/v1"), monkeypatch.setenv("GROQ_API_KEY", KEY)
    caller.archetype("cy", "groq")
    caller.engine.backends.edit("groq", BackendChanges(enabled=True))
    assert "gpt-oss" not in driver.engine.store.database.rows("SELECT body FROM backends WHERE name = 'groq'")[0][0]
    groq.script.append(Refusal(400, "The model `openai/gpt-oss-20b` has been decommissioned."))
    with pytest.raises(UnavailableError, match=r"no longer has that model.*backend edit groq --model"):
        caller.ask("cy")


def test_a_key_is_in_the_keyring_and_nowhere_else(remote_server, caller, ring, caplog):
    caplog.set_level(logging.DEBUG)
    backends, remote_server.key = caller.engine.backends, KEY
    shown = [backends.probe("far")[0], backends.set_key("far", f"{KEY}-wrong"), backends.set_key("far", f"{KEY}\n")]
    assert "far needs a key (401)" in shown[0].problem
    assert "far refused its key (401)" in shown[1].problem
    assert (shown[2].state, shown[2].key_source, list(ring.held.values())) == ("up", "keyring", [KEY])
    remote_server.script.append(Refusal(400, f"No credit on {KEY}."))
    with pytest.raises(InvalidInputError, match=r"No credit on \[key\]"):
        caller.ask("ada")
    with pytest.raises(InvalidInputError, match="is not a key") as refusal:
        backends.set_key("far", f"{KEY} é")

    store = caller.engine.store
    said = [shown, refusal.value, caplog.text, store.events.recent(99), store.settings.describe(), backends.describe()]
    assert KEY not in repr(said)
    assert not [path for path in store.home.root.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    with pytest.raises(ConflictError, match="far is a backend of ada"):
        backends.remove("far")
    caller.engine.archetypes.remove("ada")
    backends.remove("far")
    assert (ring.held, [backend.name for backend in backends.describe()]) == ({}, ["groq"])


@pytest.mark.parametrize("absent", [keyring.backends.fail.Keyring, keyring.backends.null.Keyring])
def test_without_a_keyring_the_error_names_the_variable_that_works(remote_server, caller, monkeypatch, absent):
    monkeypatch.setattr(keyring.core, "_keyring_backend", absent())
    remote_server.key = KEY
    with pytest.raises(UnavailableError, match="has no system keyring.*GREENROOM_KEY_FAR"):
        caller.engine.backends.set_key("far", KEY)
    assert caller.health("far").key_source is None
    monkeypatch.setenv("GREENROOM_KEY_FAR", KEY)
    assert caller.ask("ada").backend == "far"
    with pytest.raises(ConflictError, match="set by the variable GREENROOM_KEY_FAR"):
        caller.engine.backends.set_key("far", "another")


def test_mistakes_in_a_list_or_a_backend_are_refused(remote_server, caller):
    for order, problem in [([], "needs a backend"), (["far", "Far"], "twice"), (["local=x"], "takes no model")]:
        with pytest.raises(InvalidInputError, match=problem):
            caller.archetype("cy", *order)
    with pytest.raises(NotFoundError, match="no backend 'fat'. Did you mean 'far'"):
        caller.engine.archetypes.edit("ada", ArchetypeChanges(backends=["fat"]))
    for name in ("local", "groq", "far"):
        with pytest.raises(ConflictError, match="already a backend"):
            caller.backend(name, remote_server)
    with pytest.raises(ConflictError, match="Turn it off"):
        caller.engine.backends.remove("groq")


def test_the_base_is_looked_at_only_once_the_archetype_runs_here(remote_server, caller, tmp_path):
    (tmp_path / "empty").mkdir()
    caller.archetype("cy", "far", base=str(tmp_path / "empty"))
    assert caller.ask("cy").backend == "far"
    with pytest.raises((InvalidInputError, NotFoundError), match="config.json"):
        caller.engine.archetypes.edit("cy", ArchetypeChanges(backends=["far", "local"]))


def test_a_gguf_as_a_base_is_told_where_it_can_go(caller, tmp_path):
    (tmp_path / "model.gguf").touch()
    for base in (tmp_path / "model.gguf", tmp_path, "model.GGUF", "Org/Model-GGUF:Q4_K_M"):
        with pytest.raises(InvalidInputError, match="is a GGUF model.*greenroom backend add"):
            caller.archetype("cy", "local", base=str(base))


def test_a_stored_key_does_not_follow_its_backend_to_another_host(ring, caller, stand_in):
    # It is off, so no address is called.
    backends, server = caller.engine.backends, stand_in("tiny.gguf")
    caller.backend("far", server, enabled=False)
    backends.set_key("far", KEY)
    backends.edit("far", BackendChanges(url=server.url.replace("127.0.0.1", "localhost")))
    with pytest.raises(ConflictError, match="would be sent to other.invalid"):
        backends.edit("far", BackendChanges(url="https://other.invalid"))


@pytest.mark.parametrize(
    ("url", "given"),
    [
        ("http://models.invalid", False),
        ("https://models.invalid", True),
        ("http://10.0.0.7", True),
        ("http://gpu", True),
    ],
)
def test_a_key_is_not_given_out_for_plain_http_over_the_internet(store, monkeypatch, url, given):
    """Only the key is asked for. Nothing is sent."""
    monkeypatch.setenv("GREENROOM_KEY_FAR", KEY)
    server = BackendServer(BackendSetup(name="far", kind="openai", url=url), store.keys, print, float)
    with contextlib.nullcontext() if given else pytest.raises(UnavailableError, match="unencrypted"):
        assert server._credential(OperationContext()) == KEY
