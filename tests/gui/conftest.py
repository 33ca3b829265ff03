"""The real window on Qt's off-screen platform."""

import gc
import os
import threading

import pytest
from PySide6.QtCore import QCoreApplication, QEvent

from greenroom.gui.theme import theme
from tests.gui.user import User

os.environ["QT_QPA_PLATFORM"] = "offscreen"


@pytest.fixture(autouse=True)
def theme_first(qapp):
    """As the window has it. Made later, it would restyle a widget from inside that widget's own call."""
    theme()


@pytest.fixture
def open_window(qtbot, monkeypatch, tmp_path):
    """Opens a window on GREENROOM_HOME. Name it after the engine's fixture, so that it is closed first."""
    # Runs that end in a test must not show up on the developer's desktop.
    monkeypatch.setattr("greenroom.gui.shell.notifier.SENDER", str(tmp_path / "notify-send"))
    users = []

    def open_one(connected=True):
        users.append(User(qtbot))
        if connected:
            users[-1].wait_for_engine()
        return users[-1]

    yield open_one
    for user in users:
        user.window.leave()
        # The home may be shared with the next test.
        for key in ("page", "archetype"):
            user.window.context.preferences.remove(key)
        user.window.context.preferences.sync()
        user.window.deleteLater()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    # Here, or Qt objects might be collected on the next test's worker threads.
    gc.collect()
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("window-")] == []


@pytest.fixture
def user(client, open_window):
    return open_window()


@pytest.fixture
def two_archetypes(client, tiny_base):
    """Two archetypes on the tiny model."""
    return client.add_archetypes([{"name": name, "base": tiny_base, "quantization": "none"} for name in ("ada", "bob")])


@pytest.fixture
def data_file(tmp_path):
    """Twelve usable rows, and one with no response."""
    path = tmp_path / "sums.csv"
    rows = [f"What is {n} and {n}?,{2 * n}" for n in range(12)]
    path.write_text("\n".join(["prompt,response", *rows, "No answer,"]), encoding="utf-8")
    return path
