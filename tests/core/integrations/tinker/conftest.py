import keyring.core
import pytest

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from tests.support.driver import EngineDriver
from tests.support.keyring import MemoryKeyring
from tests.support.tinker import KEY, MODEL, stand_ins


@pytest.fixture
def tinker(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(keyring.core, "_keyring_backend", MemoryKeyring())
    with stand_ins(tiny_base, tmp_path / "cache", monkeypatch) as tinker:
        yield tinker


@pytest.fixture
def start_engine(tinker, tmp_path):
    def start():
        engine = Engine(Home.find(tmp_path / "home"))
        engine.store.settings.update({"device": "cpu", "dtype": "float32"})
        # The Hub's library read its variables when it was imported.
        engine.hub._endpoint, engine.hub._cache = tinker.hub.url, tmp_path / "cache"
        return engine

    return start


@pytest.fixture
def driver(start_engine):
    """With a key in the keyring, and the archetype `a` on a base that Tinker offers."""
    driver = EngineDriver(start_engine(), MODEL)
    driver.engine.store.keys.set_tinker(KEY)
    driver.add("a")
    yield driver
    driver.engine.close()
