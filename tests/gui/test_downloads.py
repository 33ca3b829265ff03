"""Downloading a model from the window."""

import threading

import pytest

from tests.support.hub import StandInHub

MODEL = "maker/tiny"


class Gate(list):
    """As the Hub's record of fetches, it holds back the weights until opened."""

    def __init__(self):
        super().__init__()
        self.opened = threading.Event()

    def append(self, name):
        super().append(name)
        if name.endswith(".safetensors"):
            self.opened.wait()


@pytest.fixture
def gate(tiny_base, tmp_path, monkeypatch):
    hub = StandInHub()
    hub.models[MODEL], hub.fetched = tiny_base, Gate()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield hub.fetched
    hub.fetched.opened.set()
    hub.close()


def test_a_download_shows_on_the_dashboard_is_cancelled_there_and_can_be_finished(gate, home, open_window, tmp_path):
    user = open_window()
    user.click("Create my own")
    user.pick("Base model", "Another")
    user.type("Hub id or folder", "maker/unknown", enter=True)
    user.sees("maker/unknown")
    user.type("Hub id or folder", MODEL, enter=True)
    user.click("Download")
    user.wait(lambda: "model.safetensors" in gate)
    user.go("Dashboard")
    user.sees(f"Downloading {MODEL}")
    user.click("Cancel")
    user.wait(lambda: user.offers("Cancelling…") or not user.store.status.value.downloads)
    gate.opened.set()
    user.wait(lambda: not user.store.status.value.downloads)
    assert not list((tmp_path / "cache").rglob("model.safetensors"))

    user.go("Archetypes")
    user.click("Download")
    user.sees(f"{MODEL} is downloaded")
    assert list((tmp_path / "cache").rglob("model.safetensors"))
    assert not user.window.errors.text
