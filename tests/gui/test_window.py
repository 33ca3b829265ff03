"""The window as a whole, and its life with the engine."""

import os
import subprocess
import sys

import psutil

from greenroom.core.client import Client
from greenroom.gui.shell.window import PAGES


def engine_of(user):
    user.wait(lambda: user.bridge.link.value.client)
    return psutil.Process(user.bridge.link.value.client.info().pid)


def modules_after(*names):
    listing = f"import sys, {', '.join(f'greenroom.gui.{name}' for name in names)}; print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True).stdout.split()


def test_the_window_imports_no_torch_and_nothing_of_the_engine():
    modules = modules_after("shell.window", *(f"pages.{page.partition(':')[0]}" for page, _ in PAGES.values()))
    assert "torch" not in modules
    assert {name.split(".")[2] for name in modules if name.startswith("greenroom.core.")} == {
        "client",
        "common",
        "schema",
    }


def test_the_window_opens_before_the_slow_imports():
    assert {"numpy", "pyqtgraph", "qtpy"}.isdisjoint(modules_after("shell.window", "pages.dashboard.page"))


def test_the_window_reopens_on_the_last_page(two_archetypes, open_window):
    first = open_window()
    first.go("Releases")
    first.window.close()
    assert open_window().window.current == "Releases"


def test_a_crashed_engine_is_restarted_until_the_third_time(home, open_window):
    user = open_window(connected=False)
    assert user.window.isVisible()
    assert user.bridge.link.value.state == "starting"
    for state in ("restarting", "restarting", "failed"):
        engine_of(user).kill()
        user.wait(lambda state=state: user.bridge.link.value.state == state)
        assert user.store.status.value is None
    user.sees("The engine keeps stopping")
    user.click("Start again")
    engine = engine_of(user)
    user.wait(lambda: not user.window.banner.text)
    user.window.close()
    # It was started for the window, so it goes with it.
    assert user.wait(lambda: not engine.is_running())


def test_a_stopped_engine_stays_stopped_and_a_new_one_is_found(home, open_window):
    user = open_window()
    with Client.connect() as other:
        other.stop_engine()
    user.sees("The engine was stopped.")
    user.click("Start")
    engine_of(user)
    with Client.connect() as other:
        other.stop_engine()
    user.sees("The engine was stopped.")

    command = [sys.executable, "-m", "greenroom.core.cli", "archetype", "add", "added-meanwhile"]
    subprocess.run(command, env={**os.environ, "GREENROOM_MAX_TOKENS": "33"}, check=True)
    user.wait(lambda: user.store.archetype("added-meanwhile"))
    user.sees("was started with max_tokens 33")
    user.go("Settings")
    user.tab("Replies")
    user.sees("Set by the environment variable GREENROOM_MAX_TOKENS")
    assert not user.named("Reply length (tokens)").isEnabled()
