"""The window on an engine that shares no folder with it."""

import socket

import pytest
from PySide6.QtWidgets import QLabel

from greenroom.core.client.remote import RemoteEngine, remember
from greenroom.core.common.home import Home
from greenroom.gui.widgets.data_picker import DataPicker
from tests.gui.user import plotted


def attach(user, url, token):
    user.type("Engine address", url)
    user.type("Token", token)
    user.click("Attach")


def moved(user):
    user.wait(lambda: user.window.context.bridge is not user.bridge)
    user.bridge, user.store = user.window.context.bridge, user.window.context.store
    user.wait_for_engine()


@pytest.mark.slow
def test_the_window_trains_and_chats_through_a_tunnel_that_is_cut(remote_engine, tunnel, home, open_window, data_file):
    remember(Home.find(), RemoteEngine(tunnel.url, remote_engine.token))
    user = open_window()
    place = f"{socket.gethostname()} ({tunnel.url.removeprefix('http://')})"
    user.sees(f"Engine on {place}")
    assert place in user.window.windowTitle()

    user.go("Archetypes")
    user.click("Create an archetype")
    user.type("Name", "ada")
    user.pick("Base model", "Another")
    user.pick("Quantization", "Full")
    user.type("Hub id or folder", "~/base", enter=True)
    user.click("Create")
    user.wait(lambda: user.store.archetype("ada"))

    page = user.go("Training")
    user.drop(data_file, page.findChild(DataPicker))
    user.type("Steps", "100000")
    user.wait(lambda: page.form.figures.labels["Steps"].text() == "100,000")
    user.click("Start training")
    user.wait(lambda: plotted(page, "Loss").get("Training"))
    tunnel.state = "cut"
    user.sees("Is the tunnel up")
    user.sees("No contact with 127.0.0.1")
    seen = len(plotted(page, "Loss")["Training"])
    with remote_engine.client() as client:
        number = client.runs()[0].run
        user.wait(lambda: client.run(number, metrics=False).step > seen + 1)
        client.wait_for_run(client.pause_run(number).run)
        losses = [metric.loss for metric in client.run(number).metrics]
        tunnel.state = "up"
        user.wait(lambda: plotted(page, "Loss").get("Training") == losses)
        assert not user.window.banner.text
        client.update_settings(max_tokens=3)

    user.click("New run")
    user.type("Steps", "3")
    user.wait(lambda: page.form.figures.labels["Steps"].text() == "3")
    user.click("Start training")
    user.sees("and it is live")
    user.click("Chat with it")
    user.type("Message", "Hello", enter=True)
    chat = user.window.page("Chat")
    user.wait(lambda: user.store.conversations.value and len(chat.session.turns) == 2)
    with remote_engine.client() as client:
        assert chat.session.turns[1].reply.version == client.archetype("ada").live_version
        client.resume_run(number)
        user.wait(user.store.active_runs)
        assert user.window.close()
        assert client.run(number, metrics=False).active
    assert not (home / "logs").exists(), "an engine was started on this side"


def test_settings_attach_and_detach(client, two_archetypes, remote_engine, tunnel, open_window):
    user = open_window()
    user.sees("Engine on this machine")
    user.go("Settings")
    user.click("Attach…")
    user.type("Engine address", "box.example:8800")
    user.sees("is plain HTTP")
    attach(user, tunnel.url, "mistaken")
    user.sees("refused the token")
    assert RemoteEngine.chosen(Home.find()) is None
    try:
        attach(user, tunnel.url, remote_engine.token)
        moved(user)
        assert RemoteEngine.chosen(Home.find()) == RemoteEngine(tunnel.url, remote_engine.token)
        assert user.store.archetypes.value == []
        user.go("Settings")
        user.sees(f"with its home at {remote_engine.folder / 'home'}")
        user.sees(f"{tunnel.url}/v1")
        assert not any(remote_engine.token in label.text() for label in user.window.findChildren(QLabel))
        user.tab("Engine")
        user.type("Folder for checkpoints", "runs", enter=True)
        user.sees("whole path")
        user.type("Folder for checkpoints", "~/runs", enter=True)
        user.wait(lambda: user.store.setting("checkpoint_root").value == str(remote_engine.folder / "runs"))
        user.tab("General")
        user.click("Detach")
        user.click("Detach")
        moved(user)
        assert RemoteEngine.chosen(Home.find()) is None
        assert user.store.archetype("ada")
        # The menus that went before have let go of their keys.
        user.press("Ctrl+2")
        user.sees("Chat with ada")
    finally:
        # The home is every test's.
        remember(Home.find(), None)


def test_a_refused_token_or_a_stopped_engine_is_told_and_waited_out(remote_engine, tunnel, home, open_window):
    remember(Home.find(), RemoteEngine(tunnel.url, "mistaken"))
    user = open_window(connected=False)
    user.sees("refused the token")
    remember(Home.find(), RemoteEngine(tunnel.url, remote_engine.token))
    user.wait_for_engine()
    remote_engine.greenroom("stop")
    user.sees("Start it on its own machine")
    assert not user.offers("Start")
    remote_engine.start()
    user.wait(lambda: user.store.status.value and not user.window.banner.text)
    assert not (home / "logs").exists(), "an engine was started on this side"


def test_a_choice_from_the_environment_is_shown_locked_and_no_local_folder_is_offered(
    remote_engine, tunnel, home, open_window, monkeypatch
):
    monkeypatch.setenv("GREENROOM_URL", tunnel.url)
    monkeypatch.setenv("GREENROOM_TOKEN", remote_engine.token)
    monkeypatch.setattr("greenroom.core.client.calls.system.VERSION", "0.0.0")
    with remote_engine.client() as client:
        client.add_archetype("ada", base="~/base", quantization="none")
    user = open_window()
    user.sees("this client is 0.0.0")
    user.go("Settings")
    user.sees("Set by the environment variable GREENROOM_URL")
    assert not user.button("Detach").isEnabled()
    user.go("Archetypes")
    user.named("Hub id or folder")
    assert not user.offers("Browse…")
    user.go("Releases")
    user.tab("Storage")
    user.sees(f"The store is {remote_engine.folder}")
    assert not user.offers("Choose a folder")
