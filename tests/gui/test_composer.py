"""The Chat page's attachments, thinking switch, context meter and Continue."""

import threading

import pytest
from PySide6.QtWidgets import QFileDialog

from greenroom.gui.widgets.basics import Choice
from tests.support.aux_models import scripted
from tests.support.servers import Refusal, cut_short, saying


@pytest.fixture
def server(client):
    with scripted(client, "ada", "bob") as server:
        yield server


def attached(page):
    return [attachment.name for attachment in page.session.attachments]


def test_dropped_files_are_attached_survive_a_refusal_and_are_shown_folded(client, server, user, tmp_path, monkeypatch):
    notes, table, photo = (tmp_path / name for name in ("a&b.toml", "rows.csv", "photo.png"))
    notes.write_text("secret = '<b>words</b>'")
    table.write_text("prompt,response\na,b")
    photo.write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20)
    page, datasets = user.go("Chat"), client.datasets()
    user.type("Message", "Why?")
    user.drop([photo, notes])
    user.sees("photo.png is not text")
    user.wait(lambda: attached(page) == ["a&b.toml"])
    user.drop(table, page.composer.box.viewport())
    user.click("Remove rows.csv")
    assert (user.window.current, client.datasets(), attached(page)) == ("Chat", datasets, ["a&b.toml"])

    server.script.append(Refusal(400, "The request exceeds the context size"))
    user.click("Send")
    user.wait(lambda: "does not fit with a&b.toml attached" in page.notice.text)
    assert (page.composer.box.toPlainText(), attached(page)) == ("Why?", ["a&b.toml"])
    user.click("Send")
    user.wait(lambda: page.transcript.views)
    assert (attached(page), "secret" in user.text()) == ([], False)
    user.click("a&b.toml")
    assert user.named("Text of a&b.toml").toPlainText() == notes.read_text()

    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(table)], ""))
    user.click("Attach files")
    user.wait(lambda: attached(page) == ["rows.csv"])
    user.click("Edit this message")
    assert (page.composer.box.toPlainText(), attached(page)) == ("Why?", ["a&b.toml"])
    user.click("Cancel the edit")
    user.click("Send")
    user.wait(lambda: len(page.session.turns) == 4)
    assert page.session.turns[2].content == "Attached file: rows.csv\n```\nprompt,response\na,b\n```"


def test_a_cut_reply_goes_on_in_place_and_the_meter_shows_only_what_is_known(server, user):
    go_on = threading.Event()
    rest = saying(" two", " three")
    server.script += [cut_short("One"), [*rest[:2], go_on, *rest[2:]], cut_short(reasoning_content="Hmm")]
    page = user.go("Chat")
    assert page.composer.meter.isHidden()
    user.type("Message", "Count.", enter=True)
    user.sees("12 / 100 tokens")
    user.click("Continue reply")
    user.sees("One two")
    go_on.set()
    user.sees("13 / 100 tokens")
    assert [turn.content for turn in page.session.turns] == ["Count.", "One two three"]
    assert not user.offers("Continue reply")
    user.pick("Archetype", "bob")
    assert page.composer.meter.isHidden()

    user.click("Sampling")
    assert [choice.accessibleName() for choice in page.composer.findChildren(Choice)] == ["Thinking"]
    user.pick("Thinking", "Thinking: high")
    user.type("Message", "Think.", enter=True)
    user.sees("cut off in its reasoning")
    first, *_, last = server.bodies("chat/completions")
    assert (first.get("chat_template_kwargs"), last["chat_template_kwargs"]["reasoning_effort"]) == (None, "high")
