"""Other backends in the window, against a stand-in server."""

import pytest

from greenroom.core.client import Client
from tests.gui.user import cells
from tests.support import keyring
from tests.support.servers import StandIn


@pytest.fixture
def server(monkeypatch):
    server = StandIn("<b>tiny</b>.gguf", key="test-key")
    for name, value in (keyring.VARIABLES | {"GROQ_API_URL": server.url, "GROQ_API_KEY": "test-key"}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


def test_a_backend_is_added_given_a_key_watched_edited_and_removed(server, home, open_window):
    user = open_window()
    table = user.go("Dashboard").backends.table
    user.tab("Other backends")

    def states():
        return {row[0]: row[2] for row in cells(table)}

    user.click("Add…")
    user.type("Name", "llama")
    user.type("Address", "nowhere")
    user.sees("not a server's address")
    assert not user.button("Add").isEnabled()
    user.type("Address", server.url, enter=True)
    user.sees("llama needs a key")
    assert states() == {"llama": "down", "groq": "off"}

    user.click("Key…")
    user.type("Key", "test-key", enter=True)
    user.wait(lambda: states()["llama"] == "up" and user.offers("Probe"))
    assert table.selected.models == ["<b>tiny</b>.gguf"]
    server.stop()
    user.click("Probe")
    user.sees("cannot be reached")
    server.start()

    user.click("Edit…")
    user.click("Quota and prices")
    user.click("Use the mindflayer quota")
    user.type("$ for a million tokens out", "0.6")
    user.type("Time-out (s)", "90", enter=True)
    user.wait(lambda: (table.selected.timeout_seconds, table.selected.state) == (90, "up"))
    user.sees("0 of 2,000,000 tokens a day used, $0.00 in and $0.60 out")
    user.click("Remove backend")
    user.click("Remove")
    user.wait(lambda: list(states()) == ["groq"])

    user.select(table, 0)
    user.click("Turn on")
    user.sees(f"may then send conversations to {server.url}")
    user.click("Turn on")
    user.wait(lambda: states() == {"groq": "up"})
    assert not user.button("Remove backend").isEnabled()


def test_an_archetypes_list_is_put_in_order_in_its_editor(server, home, open_window):
    with Client.connect() as client:
        client.add_backend("llama", server.url)
        client.add_archetype("ada", backends=["groq"])
        user = open_window()
        table = user.go("Archetypes").editor.backends.table
        user.sees("Only other servers answer")
        user.pick("Backend to add", "llama")
        user.type("Its model", "qwen3:4b")
        user.click("Add to the list")
        user.click("Try it earlier")
        user.pick("Backend to add", "local")
        user.click("Add to the list")
        assert [row[::2] for row in cells(table)] == [["llama", "down"], ["groq", "off"], ["local", ""]]
        assert not user.button("Add to the list").isEnabled()
        user.select(table, 1)
        user.click("Take it off the list")
        user.click("Save")
        user.sees("Saved")
        assert client.archetype("ada").backends == ["llama=qwen3:4b", "local"]
