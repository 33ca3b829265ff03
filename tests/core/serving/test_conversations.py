"""Replies side by side, and what can be done to a saved conversation, through a real engine process."""

import io
import json
import os
import shutil

import pytest
from markdown_it import MarkdownIt

from greenroom.core.client import Cancel, InvalidInputError, NotFoundError, Reply, Turn
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.chat import CompareRequest, ConversationExportRequest
from greenroom.core.services.exports.conversations import export_conversations
from greenroom.core.store.database import MIGRATIONS, Database
from greenroom.core.store.store import Store
from tests.support.aux_models import playing
from tests.support.models import make_adapter, make_base

GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"temperature": 0, "max_tokens": 90_000}


@pytest.fixture(scope="module")
def adapter(tiny_base, tmp_path_factory):
    return make_adapter(tiny_base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def endless_base(tmp_path_factory):
    """Its top token never changes and its context is long: a reply goes on until it is stopped."""
    folder = tmp_path_factory.mktemp("endless")
    return make_base(folder, max_position_embeddings=100_000, initializer_range=1e-9, seed=1)


@pytest.fixture
def talk(client, tiny_base, adapter):
    """An empty conversation, and `a` with a version that answers unlike its base."""
    client.add_archetype("a", base=tiny_base, adapter=adapter, quantization="none")
    return client.new_conversation().id


def contents(client, conversation):
    return [turn.content for turn in client.conversation(conversation).turns]


def history(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def save(store, conversation, prompt, *answers):
    """Turns with any text at all, which no tiny model could be made to say."""
    replies = [answer if isinstance(answer, Reply) else Reply(archetype="a", text=answer) for answer in answers]
    turns = [Turn(role="assistant", content=reply.text, time=0, reply=reply, target="a") for reply in replies]
    opening = store.conversations.opening(conversation)
    store.conversations.extend(conversation, opening, [Turn(role="user", content=prompt, time=0)], turns)


def test_each_side_streams_its_own_reply_and_a_failure_spoils_no_other(client, talk):
    deltas, targets = [], ["nobody", "a", "a@base", "a@v9.9.9"]
    replies = client.compare(targets, "hi", conversation=talk, on_delta=deltas.append, **GREEDY)
    alone = [client.chat(target, "hi", **GREEDY).text for target in targets[1:3]]
    assert [reply.text for reply in replies] == ["", *alone, ""]
    assert alone[0] != alone[1]
    assert "no archetype 'nobody'" in replies[0].error
    for side, reply in enumerate(replies):
        own = [delta for delta in deltas if delta.side == side]
        assert "".join(delta.text for delta in own) == reply.text
        assert (own[-1].ended, own[-1].reply) == (True, reply)
    saved = client.conversation(talk)
    assert (saved.targets, saved.target) == (targets, "a")
    assert [side.reply for side in saved.turns[1].sides] == replies
    assert (saved.turns[1].reply, saved.turns[1].picked, saved.turns[1].takes) == (replies[1], False, [])


def test_the_sides_stream_at_once_and_stop_keeps_what_each_had_said(client, talk, endless_base):
    client.add_archetypes([{"name": name, "base": endless_base, "quantization": "none"} for name in "xy"])
    cancel, heard = Cancel(), set()

    def hear(delta):
        # Neither ends by itself, so both are heard only if neither waits for the other.
        heard.update([delta.side] * bool(delta.text))
        if len(heard) == 2:
            cancel.cancel()

    replies = client.compare(["x", "y"], "hi", conversation=talk, on_delta=hear, cancel=cancel, **ENDLESS)
    assert [(reply.finish_reason, bool(reply.text)) for reply in replies] == [("cancelled", True)] * 2
    assert [side.reply for side in client.conversation(talk).turns[1].sides] == replies


def test_bases_that_do_not_fit_together_take_turns(driver, tmp_path):
    driver.set(max_loaded_bases=1)
    driver.add("a")
    driver.add("b", make_base(tmp_path / "other", seed=3))
    request = CompareRequest(targets=["a", "b"], messages=history("hi"), **GREEDY)
    replies = driver.engine.chat.compare(request, OperationContext())
    assert [reply.text for reply in replies] == [driver.chat(name, "hi", **GREEDY).text for name in "ab"]


def test_a_comparison_that_nobody_answers_is_an_error_and_saves_nothing(client, talk):
    with pytest.raises(NotFoundError, match="'nobody'.*'no-one'"):
        client.compare(["nobody", "no-one"], "hi", conversation=talk)
    with pytest.raises(InvalidInputError, match="at most 4"):
        client.compare(["a"] * 5, "hi", conversation=talk)
    assert contents(client, talk) == []


def test_a_pick_is_what_the_conversation_continues_from_and_the_others_are_kept(client, talk):
    first, second, _ = client.compare(["a", "a@base", "nobody"], "one", conversation=talk, **GREEDY)
    question, answer = client.conversation(talk).turns
    unpicked = client.chat("a", "two", conversation=talk, **GREEDY)
    picked = client.pick_reply(talk, answer.sides[1].id)
    assert [turn.content for turn in picked.turns] == ["one", second.text]
    assert [(side.picked, side.content) for side in picked.turns[1].sides] == [
        *((False, first.text), (True, second.text), (False, ""))
    ]
    after = client.chat("a", "two", conversation=talk, **GREEDY)
    assert after.text == client.chat("a", history("one", second.text, "two"), **GREEDY).text
    back = client.pick_reply(talk, answer.sides[0].id)
    assert [turn.content for turn in back.turns] == ["one", first.text, "two", unpicked.text]
    assert [side.picked for side in back.turns[1].sides] == [True, False, False]
    with pytest.raises(InvalidInputError, match="failed, so nothing can follow"):
        client.pick_reply(talk, answer.sides[2].id)
    with pytest.raises(InvalidInputError, match="not one of several"):
        client.pick_reply(talk, question.id)
    with pytest.raises(NotFoundError, match="has no turn"):
        client.pick_reply(client.new_conversation().id, answer.id)


def test_an_edit_replaces_what_followed_and_all_of_it_can_be_brought_back(client, talk):
    for text in ("one", "two", "three"):
        client.chat("a@base", text, conversation=talk, **GREEDY)
    before = client.conversation(talk).turns
    (reply,) = client.edit_message(talk, before[2].id, "other", **GREEDY)
    assert reply.text == client.chat("a@base", history("one", before[1].content, "other"), **GREEDY).text
    edited = client.conversation(talk).turns
    assert [turn.content for turn in edited] == ["one", before[1].content, "other", reply.text]
    assert edited[2].takes == [before[2].id, edited[2].id]
    (match,) = client.search_conversations("THREE")
    assert (match.turn, match.replaced) == (before[4].id, True)
    assert [turn.id for turn in client.restore_turn(talk, match.turn).turns] == [turn.id for turn in before]
    assert client.restore_turn(talk, edited[2].id).turns == edited


def test_regenerating_asks_the_same_or_others_and_a_replaced_pick_is_remembered(client, talk):
    client.compare(["a", "a@base"], "hi", conversation=talk, **GREEDY)
    picked = client.pick_reply(talk, client.conversation(talk).turns[1].sides[1].id).turns[1]
    assert [reply.version for reply in client.regenerate(talk, picked.id, **GREEDY)] == ["v1.0.0", "base"]
    (single,) = client.regenerate(talk, picked.id, targets="a", **GREEDY)
    last = client.conversation(talk).turns[1]
    assert (last.reply, last.sides, len(last.takes), last.takes[0]) == (single, [], 3, picked.id)
    assert client.restore_turn(talk, picked.id).turns[1].sides == picked.sides


def test_an_edit_or_a_new_reply_that_fails_or_is_cancelled_changes_nothing(client, talk, endless_base):
    client.add_archetype("endless", base=endless_base, quantization="none")
    client.chat("a", "one", conversation=talk, **GREEDY)
    before = client.conversation(talk)
    question, answer = (turn.id for turn in before.turns)
    for attempt, message in (
        (lambda: client.edit_message(talk, question, "x" * 5000), "tokens long"),
        (lambda: client.edit_message(talk, question, " "), "message is empty"),
        (lambda: client.edit_message(talk, answer, "x"), "not a message of yours"),
        (lambda: client.regenerate(talk, question), "not a reply"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            attempt()
    for ask, arguments in ((client.regenerate, [answer]), (client.edit_message, [question, "two"])):
        cancel = Cancel()
        stop = {"cancel": cancel, "on_delta": lambda delta, cancel=cancel: delta.text and cancel.cancel()}
        assert ask(talk, *arguments, targets="endless", **stop, **ENDLESS)[0].finish_reason == "cancelled"
    assert client.conversation(talk) == before


def test_turns_that_two_clients_add_at_once_all_stay_in_view(store):
    talk = store.conversations.add("").id
    opening = store.conversations.opening(talk)
    save(store, talk, "quick", "first")
    late = [Turn(role="user", content="slow", time=0)], [Turn(role="assistant", content="second", time=0)]
    store.conversations.extend(talk, opening, *late)
    assert [turn.content for turn in store.conversations.get(talk).turns] == ["quick", "first", "slow", "second"]


@pytest.mark.parametrize(
    ("text", "titles"),
    [
        ("STRASSE", ["one"]),
        ("été", ["one"]),
        ("%", ["two"]),
        ("_", []),
        ("'; drop table turns; --", ["two"]),
        ('"a" OR *', []),
        ("after nul", ["two"]),
        ("assistant", []),
        ("TWO", ["two"]),
        ("shared", ["two", "one"]),
    ],
)
def test_search_takes_its_text_as_text_whatever_the_case(store, text, titles):
    save(store, store.conversations.add("one").id, "ß" * 300 + " Die Straße im ÉTÉ", "shared")
    save(store, store.conversations.add("two").id, "100% '; DROP TABLE turns; --", "\0 after NUL", "not picked, shared")
    found = store.conversations.search(text, 10)
    assert [match.conversation.title for match in found] == titles
    assert all(text.casefold() in match.excerpt.casefold() and not match.replaced for match in found if match.count)


def test_exported_json_lines_are_imported_as_the_same_chat(client, talk, tmp_path):
    with playing(client, far=lambda messages: f"Reply {len(messages)}."):
        first = client.compare(["far", "a@base"], "one\u2028", conversation=talk, **GREEDY)[0]
        second = client.chat("far", "two", conversation=talk, **GREEDY)
    client.new_conversation("Nothing said")
    made = client.export_conversations(tmp_path / "chats.jsonl")
    assert (made.rows, made.warnings[-1]) == (1, "1 conversation with no reply left out.")
    report = client.inspect_data(tmp_path / "chats.jsonl")
    assert (report.kind, report.rows, report.skipped) == ("chat", 1, [])
    assert report.preview == [{"messages": history("one\u2028", first.text, "two", second.text)}]
    with pytest.raises(NotFoundError, match="no conversation 99999"):
        client.export_conversations(io.BytesIO(), [99999])


def exported(store, form):
    made = export_conversations(store, ConversationExportRequest(format=form), OperationContext())
    with store.staging.take_transfer(made.id) as path:
        return path.read_text(encoding="utf-8"), made.warnings


def test_json_lines_keep_reasoning_and_leave_out_an_empty_reply(store):
    talk = store.conversations.add("").id
    save(store, talk, "lost", "")
    save(store, talk, "why", Reply(archetype="a", text="because", reasoning="hmm"))
    text, warnings = exported(store, "jsonl")
    answer = {"role": "assistant", "content": "because", "reasoning_content": "hmm"}
    assert json.loads(text) == {"messages": [*history("why"), answer]}
    assert warnings == ["1 exchange with an empty reply left out."]


def test_exported_markdown_renders_replies_and_takes_nothing_else_as_markup(store):
    talk = store.conversations.add("<b>*title*</b>").id
    remote = Reply(archetype="b", version="base", backend="vllm", text="**bold**", fallback="The <base> answers.")
    save(store, talk, "``` <script>\n# mine", "```\nleft open", "<img src=x>", "![](http://example.invalid/x)", remote)
    store.conversations.pick(talk, store.conversations.get(talk).turns[1].sides[3].id)
    html = MarkdownIt("commonmark").render(exported(store, "markdown")[0])
    assert not any(tag in html for tag in ("<script", "<img", "<b>", "<base>"))
    assert (html.count("<h1>"), html.count("<h2>")) == (1, 5)
    assert all(
        part in html for part in ("<strong>bold</strong>", "b@base", "vllm · picked", "The &lt;base&gt;", "# mine")
    )


def test_conversations_from_before_they_were_trees_open_whole(tmp_path):
    (old := tmp_path / "old").mkdir()
    for script in sorted(MIGRATIONS.glob("*.sql"))[:2]:
        shutil.copy(script, old)
    home = Home.find(tmp_path / "home")
    database = Database(home.root / "greenroom.db", old)
    database.execute("INSERT INTO conversations VALUES (1, 'One', 'a@base', 1), (2, 'Two', 'b', 2), (3, '', NULL, 3)")
    said = {1: [], 2: []}
    for place in range(8):
        conversation, role = 1 + place // 2 % 2, ("user", "assistant")[place % 2]
        reply = {"archetype": "a", "text": f"Été {place}"} if place % 2 else None
        body = {"role": role, "content": f"Été {place}", "time": place, "reply": reply}
        database.execute("INSERT INTO turns VALUES (NULL, ?, ?)", conversation, json.dumps(body))
        said[conversation].append(body["content"])
    database.close()

    store = Store(home, os.environ)
    found = [store.conversations.get(number) for number in (1, 2, 3)]
    assert [[turn.content for turn in item.turns] for item in found] == [said[1], said[2], []]
    assert [item.targets for item in found] == [["a@base"], ["b"], []]
    assert found[0].turns[-1].target == "a@base"
    assert [match.conversation.id for match in store.conversations.search("éTÉ 5", 10)] == [1]
    save(store, 1, "more", "yes")
    assert [turn.content for turn in store.conversations.get(1).turns] == [*said[1], "more", "yes"]
    store.database.close()
