"""The Chat page."""

from greenroom.gui.pages.chat.transcript import ReplyView


def say(user, text, tokens):
    if not user.button("Sampling").isChecked():
        user.click("Sampling")
    user.type("Max tokens", str(tokens))
    user.type("Temperature", "0")
    user.type("Message", text, enter=True)


def test_a_conversation_is_saved_reopened_renamed_and_deleted(client, cast, user):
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
    user.select(page.roster, 0)
    user.sees("<b>Hello</b>")
    assert page.target == "bob"
    replies = [view for view in page.findChildren(ReplyView) if view.isVisible()]
    assert [view.version.text() for view in replies] == ["base", "base"]
    assert f"{turns[1].reply.tokens_per_second:.1f} tokens/s" in replies[0].facts.text()

    user.click("Rename conversation")
    user.type("Title", "Greetings", enter=True)
    user.wait(lambda: page.roster.rows[0].title == "Greetings")
    user.click("Delete conversation")
    user.sees("Delete “Greetings”?")
    assert client.conversations()
    user.click("Delete")
    user.wait(lambda: not page.roster.rows)
    assert client.conversations() == []


def test_stop_ends_a_streaming_reply_and_keeps_what_it_had_said(cast, user):
    page = user.go("Chat")
    stop = page.composer.stopped.emit
    # At the first piece, before the tiny model can finish.
    page.session.changed.connect(lambda: page.session.pending and page.session.pending.text and stop())
    say(user, "Go on", 100_000)
    reply = user.wait(lambda: page.session.turns)[1].reply
    assert reply.finish_reason == "cancelled"
    assert reply.text
    user.sees("stopped")


def test_a_failed_message_returns_to_the_box_and_saves_nothing(client, cast, user):
    client.edit_archetype("ada", context_length=16)
    page = user.go("Chat")
    message = "far too many words for it " * 8 + "to read"
    say(user, message, 4)
    assert "16" in user.wait(lambda: page.notice.text)
    assert page.composer.box.toPlainText() == message
    assert client.conversations() == []
