"""Chat through a real engine process."""

import pytest

from greenroom.core.client import Cancel, ChatRequest, DamagedError, InvalidInputError, NotFoundError
from tests.support.engines import eventually
from tests.support.models import SMOLLM, make_adapter, make_base

GREEDY = {"temperature": 0, "max_tokens": 16}


@pytest.fixture(scope="module")
def adapter(tiny_base, tmp_path_factory):
    return make_adapter(tiny_base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def trained(client, tiny_base, adapter):
    return client.add_archetype("a", base=tiny_base, adapter=adapter)


@pytest.fixture
def endless(client, tmp_path):
    """Its prompt and its top token never change, and its context is long: a reply goes on until it is stopped."""
    base = make_base(tmp_path / "endless", max_position_embeddings=100_000, initializer_range=1e-9, seed=1)
    client.add_archetype("endless", base=base, quantization="none")
    return {"temperature": 0, "max_tokens": 90_000}


def test_a_reply_streams_and_names_what_produced_it(client, trained):
    deltas = []
    reply = client.chat(" A ", "hi", on_delta=deltas.append, **GREEDY)
    assert "".join(delta.text for delta in deltas) == reply.text
    assert len(deltas) > 1
    assert (reply.archetype, reply.version, reply.backend) == ("a", "v1.0.0", "local")
    assert reply.adapter_sha256 == trained.versions[0].sha256
    bare = client.chat("a@base", "hi", **GREEDY)
    assert (bare.version, bare.adapter_sha256) == ("base", None)
    assert bare.text != reply.text


def test_a_seed_repeats_a_sampled_reply(client, trained):
    first, again, other = (client.chat("a", "hi", seed=seed, temperature=1, max_tokens=16).text for seed in (1, 1, 2))
    assert first == again != other


def test_stop_returns_and_saves_the_reply_so_far(client, endless):
    cancel, conversation = Cancel(), client.new_conversation().id
    reply = client.chat(
        "endless", "hi", conversation=conversation, on_delta=lambda _: cancel.cancel(), cancel=cancel, **endless
    )
    assert reply.finish_reason == "cancelled"
    assert client.conversation(conversation).turns[-1].content == reply.text != ""


def test_hanging_up_frees_the_slot(client, endless):
    def hang_up(_):
        raise KeyboardInterrupt

    # Or the prompt would rightly stay in memory.
    client.update_settings(prefix_cache_gb=0)
    with pytest.raises(KeyboardInterrupt):
        client.chat("endless", "hi", on_delta=hang_up, **endless)
    eventually(lambda: not client.status().bases[0].busy, seconds=20)
    assert client.status().devices[-1].owners["cache"] == 0


def test_a_conversation_is_saved_and_sent_as_history(client, trained):
    conversation, question = client.new_conversation().id, "<b>one</b>'); DROP TABLE turns; --\u2028"
    first = client.chat("a", question, conversation=conversation, **GREEDY)
    with pytest.raises(InvalidInputError, match="too long|tokens long"):
        client.chat("a", "x" * 5000, conversation=conversation)
    second = client.chat("a", "two", conversation=conversation, **GREEDY)
    saved = client.conversation(conversation)
    assert [turn.content for turn in saved.turns] == [question, first.text, "two", second.text]
    assert (saved.title, saved.target, saved.turns[1].reply) == (question.strip(), "a", first)
    history = [{"role": turn.role, "content": turn.content} for turn in saved.turns[:3]]
    assert client.chat("a", history, **GREEDY).text == second.text


def test_a_batch_keeps_its_order_and_one_failure_spoils_no_other(client, trained):
    targets = ["a", "nobody", "a@base", "a@v9.9.9", "a"]
    requests = [
        ChatRequest(target=target, messages=[{"role": "user", "content": "hi"}], **GREEDY) for target in targets
    ]
    replies = client.chat_batch(requests)
    assert [reply.version for reply in replies] == ["v1.0.0", None, "base", None, "v1.0.0"]
    assert [bool(reply.text) for reply in replies] == [True, False, True, False, True]
    assert "no archetype 'nobody'" in replies[1].error
    assert "It has: base, v1.0.0" in replies[3].error


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" ", {}, "message is empty"),
        ("hi", {"temperature": -1}, "temperature"),
        ("hi", {"temperature": float("nan")}, "temperature"),
        ("hi", {"max_token": 5}, "Did you mean 'max_tokens'"),
        ("\ud800", {}, "unicode"),
        ("x" * 1_000_000, {}, "far too long"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_explained_and_loads_nothing(client, trained, text, options, message):
    with pytest.raises(InvalidInputError, match=message):
        client.chat("a", text, **options)
    assert client.status().bases == []


def test_the_settings_that_override_the_live_version(client, trained, tiny_base):
    client.add_archetype("untrained", base=tiny_base)
    client.update_settings(use_rl_model=False)
    reply = client.chat("a", "hi", **GREEDY)
    assert (reply.version, "use_rl_model" in reply.fallback) == ("base", True)
    client.rollback("a")
    client.update_settings(use_rl_model=None, rl_model_version="1.0.0")
    assert client.chat("a", "hi", **GREEDY).version == "v1.0.0"
    assert client.chat("untrained", "hi", **GREEDY).version == "base"
    client.update_settings(rl_model_version="v2.0.0")
    with pytest.raises(NotFoundError, match="rl_model_version"):
        client.chat("a", "hi")
    client.update_settings(rl_fallback_to_base=True)
    assert "no version v2.0.0" in client.chat("a", "hi", **GREEDY).fallback


def test_a_damaged_version_is_an_error_unless_a_fallback_was_asked_for(client, trained, shared_home):
    weights = shared_home / "versions/a/v1.0.0/adapter_model.safetensors"
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(DamagedError, match="does not match its checksum"):
        client.chat("a", "hi")
    assert [check.name for check in client.doctor() if not check.ok] == ["Versions"]
    client.update_settings(rl_fallback_to_base=True)
    reply = client.chat("a", "hi", **GREEDY)
    assert (reply.version, "checksum" in reply.fallback) == ("base", True)
    with pytest.raises(DamagedError):
        client.chat("a@v1.0.0", "hi")


@pytest.mark.real_model
@pytest.mark.parametrize("quantization", ["4bit", "8bit", "none"])
def test_the_real_model_answers_at_each_precision(client, quantization):
    client.add_archetype("real", base=SMOLLM, quantization=quantization, system_prompt="")
    reply = client.chat("real", "What is the capital of France? Answer in one word.", temperature=0, max_tokens=20)
    assert "Paris" in reply.text
    assert "in one batch" in client.status().bases[0].notes[-1]
