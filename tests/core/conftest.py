import csv
import os

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from greenroom.core.inference import failed_trials
from greenroom.core.store.store import Store
from tests.support.driver import EngineDriver
from tests.support.runs import lesson


@pytest.fixture
def store(tmp_path):
    store = Store(Home.find(tmp_path / "home"), os.environ)
    yield store
    store.database.close()


@pytest.fixture
def engine(tmp_path):
    """An engine inside the test's own process, on the processor, for tests that look at its insides."""
    engine = Engine(Home.find(tmp_path / "home"))
    engine.store.settings.update({"device": "cpu"})
    yield engine
    engine.close()


@pytest.fixture
def driver(engine, tiny_base):
    return EngineDriver(engine, tiny_base)


@pytest.fixture
def rows_csv(tmp_path):
    """Forty short rows whose reply is always the same, which a tiny model can learn."""
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "response"), *((f"item {number}", "ok") for number in range(40))])
    return path


@pytest.fixture
def train_by(driver):
    """Train an archetype by a method, on a few rows made for it."""

    def train_by(name, method, wait=True, **keys):
        path, recipe = lesson(driver.engine.store.home.root, method)
        return (driver.train if wait else driver.start)(name, path, **recipe | keys)

    return train_by


@pytest.fixture(autouse=True)
def own_failed_trials(monkeypatch, tmp_path):
    monkeypatch.setattr(failed_trials, "_folder", lambda: tmp_path / "failed-trials")
