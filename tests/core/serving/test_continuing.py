"""Going on with a reply that was cut off."""

import io
import json

import pytest

from greenroom.core.client import Cancel, ConflictError, InvalidInputError, UnavailableError
from tests.support.aux_models import playing, scripted
from tests.support.servers import HANG, Refusal, cut_short, piece, saying


@pytest.fixture
def server(client):
    with scripted(client, "ada", "bob") as server:
        yield server


def begin(client, *targets, **options):
    talk = client.new_conversation().id
    client.compare(targets, "Count.", conversation=talk, **options)
    return talk, client.conversation(talk).turns[-1]


def test_the_parts_become_one_reply_to_train_on_and_the_cut_one_is_kept(client, server):
    server.script += [cut_short("One,", " two\ufffd", reasoning_content="Easy."), saying(" three.")]
    talk, cut = begin(client, "ada")
    client.rate_reply(talk, cut.id, "down")
    deltas = []
    whole = client.continue_reply(talk, cut.id, on_delta=deltas.append)
    begun = {"role": "assistant", "content": "One, two", "reasoning_content": "Easy."}
    assert server.bodies("chat/completions")[-1]["messages"][-1] == begun
    assert (whole.text, whole.reasoning, whole.tokens, whole.finish_reason) == ("One, two three.", "Easy.", 3, "stop")
    assert ("".join(delta.text for delta in deltas), deltas[-1].reply) == (" three.", whole)
    assert whole.context_use == (11 + 1, 100)

    _, turn = client.conversation(talk).turns
    assert (turn.content, turn.target, turn.thumb, turn.takes) == (whole.text, "ada", None, [cut.id, turn.id])
    client.export_conversations(out := io.BytesIO(), [talk], format="jsonl")
    assert json.loads(out.getvalue())["messages"][-1] == begun | {"content": whole.text}
    with pytest.raises(InvalidInputError, match="was not cut off"):
        client.continue_reply(talk, turn.id)
    kept = client.restore_turn(talk, cut.id).turns[-1]
    assert (kept.reply, kept.thumb) == (cut.reply, "down")


def test_a_stop_keeps_what_was_added_and_a_failure_changes_nothing(client, server):
    server.script += [cut_short("One"), Refusal(400), [piece(content=" two"), HANG]]
    talk, cut = begin(client, "ada")
    with pytest.raises(InvalidInputError, match="refused"):
        client.continue_reply(talk, cut.id)
    assert client.conversation(talk).turns[-1] == cut
    cancel = Cancel()
    client.continue_reply(talk, cut.id, cancel=cancel, on_delta=lambda delta: delta.text and cancel.cancel())
    stopped = client.conversation(talk).turns[-1].reply
    # The server had not yet sent its counts.
    assert (stopped.text, stopped.finish_reason, stopped.context_use) == ("One two", "cancelled", None)


def test_one_of_several_is_continued_and_can_still_be_picked_over_the_others(client, server):
    server.script += [cut_short("One"), cut_short("One"), saying(" two")]
    talk, cut = begin(client, "ada", "bob")
    client.continue_reply(talk, cut.sides[1].id)
    turn = client.conversation(talk).turns[-1]
    assert (turn.target, [side.content for side in turn.sides]) == ("bob", ["One", "One two"])
    assert client.pick_reply(talk, turn.id).turns[-1].picked


def test_no_other_model_finishes_it(client, server):
    server.script += [cut_short("One"), [piece(content=" two") | {"model": "other.gguf"}, HANG]]
    talk, cut = begin(client, "ada")
    with pytest.raises(ConflictError, match="weights that began this reply"):
        client.continue_reply(talk, cut.id)
    client.add_backend("spare", server.url)
    client.edit_archetype("ada", backends=["spare"])
    with pytest.raises(UnavailableError, match="far is no longer a backend of ada"):
        client.continue_reply(talk, cut.id)
    assert client.conversation(talk).turns[-1] == cut


def test_a_reply_cut_in_its_reasoning_is_refused(client, server):
    server.script.append(cut_short(reasoning_content="Let me"))
    talk, cut = begin(client, "ada")
    with pytest.raises(InvalidInputError, match="cut off in its reasoning"):
        client.continue_reply(talk, cut.id)
    with pytest.raises(InvalidInputError, match="is not a reply"):
        client.continue_reply(talk, client.conversation(talk).turns[0].id)


def test_a_plain_server_has_no_known_context_and_cannot_continue(client):
    with playing(client, plain=lambda _: cut_short("One")):
        talk, cut = begin(client, "plain")
        assert cut.reply.context_use is None
        with pytest.raises(InvalidInputError, match="far cannot continue a reply"):
            client.continue_reply(talk, cut.id)


def test_the_version_that_began_it_goes_on_after_a_deploy(client, tiny_base, three_adapters):
    client.add_archetype("a", base=tiny_base, adapter=three_adapters[0], quantization="none", context_length=512)
    talk, cut = begin(client, "a", temperature=0, max_tokens=6)
    client.deploy(f"a@{client.import_version('a', three_adapters[1]).version}", force=True)
    whole = client.continue_reply(talk, cut.id, temperature=0, max_tokens=5)
    assert (whole.version, whole.adapter_sha256) == ("v1.0.0", cut.reply.adapter_sha256)
    assert whole.text.startswith(cut.reply.text_to_continue)
    assert (whole.tokens, whole.context_length) == (11, 512)
