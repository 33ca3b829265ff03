"""The Chat page."""

import json

import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QAbstractButton, QFileDialog, QLabel, QScrollArea

from greenroom.core.client import Reply
from greenroom.gui.pages.chat.reply import ReplyView
from greenroom.gui.pages.chat.session import StreamingReply
from greenroom.gui.pages.chat.transcript import TURNS_AT_ONCE
from greenroom.gui.widgets.markdown import Prose
from tests.gui.user import cells
from tests.support.models import make_base

GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture
def endless(client, tmp_path):
    """Its reply goes on until it is stopped."""
    base = make_base(tmp_path / "endless", max_position_embeddings=100_000, initializer_range=1e-9, seed=1)
    client.add_archetype("endless", base=base, quantization="none")


@pytest.fixture
def saved_as(monkeypatch, tmp_path):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out"), ""))
    return tmp_path / "out"


@pytest.fixture
def no_batches_left(client):
    yield
    for batch in client.batches():
        client.delete_batch(client.stop_batch(batch.id).id)


def replies_in(page):
    return [view for view in page.findChildren(ReplyView) if view.isVisible()]


def said(page):
    return [turn.content for turn in page.session.turns[::2]]


def reopen(user, page):
    user.wait(lambda: page.sidebar_list.rows)
    user.select(page.sidebar_list, 0)
    user.wait(lambda: page.transcript.views)


def stop_at_first_word(page):
    def event_received():
        if page.session.pending and page.session.pending.sides[0].text:
            page.composer.stopped.emit()

    page.session.changed.connect(event_received)


def say(user, text, tokens):
    if not user.button("Sampling").isChecked():
        user.click("Sampling")
    user.type("Max tokens", str(tokens))
    user.type("Temperature", "0")
    user.type("Message", text, enter=True)


def test_a_conversation_is_saved_reopened_renamed_and_deleted(client, two_archetypes, user):
    page = user.go("Chat")
    user.pick("Archetype", "bob")
    for count, text in enumerate(("<b>Hello</b>", "And again"), start=1):
        say(user, text, 4)
        user.wait(lambda count=count: len(page.session.turns) == 2 * count)
    (listed,) = client.conversations()
    turns = client.conversation(listed.id).turns
    assert [turn.content for turn in turns[::2]] == ["<b>Hello</b>", "And again"]
    assert turns[1].content == client.chat("bob", "<b>Hello</b>", temperature=0, max_tokens=4).text

    user.click("New chat")
    user.pick("Archetype", "ada")
    user.sees("Chat with ada")
    user.select(page.sidebar_list, 0)
    user.sees("<b>Hello</b>")
    assert page.target == "bob"
    replies = replies_in(page)
    assert [view.version.text() for view in replies] == ["base", "base"]
    assert f"{turns[1].reply.tokens_per_second:.1f} tokens/s" in replies[0].facts.text()
    assert replies[0].facts.text().startswith("local · ")

    user.click("Rename conversation")
    user.type("Title", "Greetings", enter=True)
    user.wait(lambda: page.sidebar_list.rows[0].title == "Greetings")
    user.click("Delete conversation")
    user.sees("Delete “Greetings”?")
    assert client.conversations()
    user.click("Delete")
    user.wait(lambda: not page.sidebar_list.rows)
    assert client.conversations() == []


def test_stop_ends_a_streaming_reply_and_keeps_what_it_had_said(endless, user):
    page = user.go("Chat")
    stop_at_first_word(page)
    say(user, "Go on", 90_000)
    reply = user.wait(lambda: page.session.turns)[1].reply
    assert reply.finish_reason == "cancelled"
    assert reply.text
    user.sees("stopped")


def test_a_failed_message_returns_to_the_box_and_saves_nothing(client, two_archetypes, user):
    client.edit_archetype("ada", context_length=16)
    page = user.go("Chat")
    message = "far too many words for it " * 8 + "to read"
    say(user, message, 4)
    assert "16" in user.wait(lambda: page.notice.text)
    assert page.composer.box.toPlainText() == message
    assert client.conversations() == []


def test_four_answer_side_by_side_one_is_picked_and_all_return_on_reopening(client, two_archetypes, user):
    client.add_archetype("cramped", base=two_archetypes[0].base, quantization="none", context_length=16)
    user.wait(lambda: user.store.archetype("cramped"))
    user.window.resize(1100, 700)
    page = user.go("Chat")
    for _ in range(3):
        user.click("Compare")
    assert not user.button("Compare").isEnabled()
    user.pick("Version 4", "base")
    assert page.target_picker.targets == ["ada", "bob", "cramped", "ada@base"]
    say(user, "Far more words than sixteen tokens hold", 4)
    user.sees("Continues from reply 1, from ada")
    assert "context of 16 tokens" in user.text()
    assert not user.offers("Pick reply 3")
    user.click("Pick reply 2")
    user.sees("You picked reply 2, from bob.")
    (listed,) = client.conversations()
    assert [side.picked for side in client.conversation(listed.id).turns[1].sides] == [False, True, False, False]

    user.click("New chat")
    for side in (4, 3, 1):
        user.click(f"Take side {side} out of the comparison")
    assert page.target_picker.targets == ["bob"]
    reopen(user, page)
    assert user.button("Pick reply 2").text() == "Picked"
    assert page.target_picker.targets == ["ada", "bob", "cramped", "ada@base"]
    # Two and two in the smallest window, and all in a row where there is room.
    user.wait(lambda: len({view.y() for view in replies_in(page)}) == 2)
    assert user.window.minimumSizeHint().width() <= 1100
    assert all(area.horizontalScrollBar().maximum() == 0 for area in page.findChildren(QScrollArea))
    user.window.resize(1700, 900)
    user.wait(lambda: [view.y() for view in replies_in(page)] == [0] * 4)


def test_a_message_is_edited_and_a_reply_regenerated_and_the_arrows_bring_the_old_ones_back(
    client, two_archetypes, user
):
    talk = client.new_conversation().id
    for text in ("one", "two"):
        client.chat("ada", text, conversation=talk, **GREEDY)
    page = user.go("Chat")
    reopen(user, page)
    user.type("Message", "a draft")
    user.click("Edit this message")
    assert page.composer.box.toPlainText() == "two"
    say(user, "other", 4)
    user.wait(lambda: said(page) == ["one", "other"])
    assert page.composer.box.toPlainText() == "a draft"
    user.sees("2/2")
    user.click("Earlier wording")
    user.sees("1/2")
    assert said(page) == ["one", "two"]

    user.pick("Archetype", "bob")
    user.click("Regenerate")
    user.wait(lambda: page.session.turns[-1].reply.archetype == "bob")
    user.click("Earlier reply")
    user.wait(lambda: page.session.turns[-1].reply.archetype == "ada")
    assert client.conversation(talk).turns == page.session.turns


def test_an_edit_that_fails_or_is_stopped_returns_to_the_box_and_changes_nothing(client, two_archetypes, endless, user):
    talk = client.new_conversation().id
    client.chat("ada", "one", conversation=talk, **GREEDY)
    client.edit_archetype("ada", context_length=16)
    before, page = client.conversation(talk), user.go("Chat")
    reopen(user, page)
    QTest.keyClick(page.composer.box, Qt.Key.Key_Up)
    say(user, "Far more words than sixteen tokens hold", 90_000)
    assert "16" in user.wait(lambda: page.notice.text)
    user.sees("Editing an earlier message")

    user.pick("Archetype", "endless")
    stop_at_first_word(page)
    user.click("Send")
    user.wait(lambda: not page.session.pending)
    assert page.composer.box.toPlainText().startswith("Far more words")
    user.wait(lambda: [view.turn for view in page.transcript.views] == before.turns)
    user.click("Cancel the edit")
    assert (page.composer.box.toPlainText(), client.conversation(talk)) == ("", before)


def test_a_search_leads_into_a_long_conversation_of_which_only_a_stretch_is_built(
    client, two_archetypes, user, saved_as
):
    client.chat("ada", "Another", conversation=client.new_conversation().id, **GREEDY)
    talk = client.new_conversation("Long").id
    client.chat("ada", "Replaced <i>words</i>", conversation=talk, **GREEDY)
    client.edit_message(talk, client.conversation(talk).turns[0].id, "Start", **GREEDY)
    turns = [{"role": ("assistant", "user")[n % 2], "content": "Needle" if n == 9 else "."} for n in range(1, 100)]
    client.chat("ada", turns, conversation=talk, **GREEDY)
    page = user.go("Chat")
    reopen(user, page)
    assert len(page.transcript.views) == TURNS_AT_ONCE
    assert "Needle" not in user.text()

    user.type("Search conversations", "needle")
    user.wait(lambda: cells(page.sidebar_list) == [["Long\nNeedle"]])
    user.select(page.sidebar_list, 0)
    (marked,) = user.wait(lambda: [words for words in page.findChildren(Prose) if words.extraSelections()])
    user.wait(lambda: not marked.visibleRegion().isEmpty())
    assert len(page.transcript.views) == TURNS_AT_ONCE
    user.click("Show later messages")
    assert len(page.transcript.views) == 2 * TURNS_AT_ONCE

    user.type("Search conversations", "<i>")
    user.wait(lambda: "<i>" in cells(page.sidebar_list)[0][0])
    user.select(page.sidebar_list, 0)
    user.click("Bring it back")
    user.sees("Replaced <i>words</i>")

    user.menu("Export", "This conversation as Markdown…")
    user.sees("Wrote 1 conversation")
    assert saved_as.read_text(encoding="utf-8").startswith("# Long")
    user.menu("Export", "All conversations as JSON Lines…")
    user.sees("Wrote 2 conversations")
    assert saved_as.read_text(encoding="utf-8").count('{"messages":') == 2


def test_reasoning_stays_folded_until_asked_for_and_a_fallback_is_named(qtbot):
    view = ReplyView("ada", 0)
    qtbot.addWidget(view)
    view.show()
    reply = Reply(archetype="ada", version="base", backend="vllm", fallback="<b>local</b> is down.")
    view.show_side(StreamingReply("ada", reasoning="<i>Hmm</i>", reply=reply))
    assert (view.reasoning.isVisible(), view.facts.text()) == (False, "vllm · writing…")
    (fold,) = (button for button in view.findChildren(QAbstractButton) if button.accessibleName() == "Reasoning")
    fold.click()
    view.show_side(StreamingReply("ada", "Yes", "<i>Hmm</i> so", reply))
    assert (view.reasoning.isVisible(), view.reasoning.toPlainText()) == (True, "<i>Hmm</i> so")
    assert reply.fallback in [label.text() for label in view.findChildren(QLabel) if label.isVisible()]


def test_a_file_is_answered_by_two_archetypes_read_exported_and_deleted(
    client, two_archetypes, no_batches_left, user, data_file, saved_as
):
    with data_file.open("a") as file:
        file.write(f"\n{'x' * 3000},long")
    page = user.go("Chat")
    user.click("Batches")
    form, monitor = page.batches.form, page.batches.monitor
    user.drop(data_file, form.data)
    user.click("None")
    user.sees("Tick the archetypes that should answer.")
    user.click("All")
    user.type("Max tokens", "2")
    user.click("Start the batch")
    user.sees("26 of 28 answered · 2 failed")
    user.wait(lambda: [item.reply is not None for item in monitor.items.table.rows] == [True] * 28)
    assert [cell[:3] for cell in cells(monitor.items.table)[:2]] == [
        ["1", f"{name}@base", "What is 0 and 0?"] for name in ("ada", "bob")
    ]
    user.pick("Show", "Failed")
    user.wait(lambda: len(monitor.items.table.rows) == 2)
    user.select(monitor.items.table, 0)
    user.sees("Shorten it")
    user.button("Retry the failed")
    user.menu("Export", "JSON Lines…")
    user.sees("Wrote 28 results")
    assert [json.loads(line)["row"] for line in saved_as.read_bytes().splitlines()][-4:] == [13, 13, 14, 14]
    user.click("Delete this batch")
    user.click("Delete")
    user.sees("New batch")
    assert client.batches() == []
    user.click("Back to chat")
    user.sees("Chat with ada")


def test_a_batch_from_another_client_is_resumed_and_cancelled(client, endless, no_batches_left, user, data_file):
    page = user.go("Chat")
    user.click("Batches")
    batch = client.new_batch(data_file, "endless", temperature=0, max_tokens=90_000).id
    user.wait(lambda: page.batches.sidebar_list.rows)
    user.select(page.batches.sidebar_list, 0)
    user.click("Resume")
    user.wait(lambda: client.batch(batch).status == "running")
    user.click("Cancel")
    user.button("Resume")
    # A reply that was cut short is not an answer.
    assert (client.batch(batch).status, client.batch(batch).answered) == ("stopped", 0)


def test_a_temperature_is_sent_only_once_the_user_has_typed_one(two_archetypes, user):
    composer = user.go("Chat").composer
    user.click("Sampling")
    assert composer.options["temperature"] is None
    user.type("Temperature", "0.7")
    assert composer.options["temperature"] == 0.7
