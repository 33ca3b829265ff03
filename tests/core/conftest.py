import csv
import os

import pytest

from greenroom.core.engine import Engine
from greenroom.core.inference import failed_trials
from greenroom.core.schema.home import Home
from greenroom.core.store.store import Store
from tests.support.runs import lesson
from tests.support.stagehand import Stagehand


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
def hand(engine, tiny_base):
    return Stagehand(engine, tiny_base)


@pytest.fixture
def rows_csv(tmp_path):
    """Forty short rows whose reply is always the same, which a tiny model can learn."""
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "response"), *((f"item {number}", "ok") for number in range(40))])
    return path


@pytest.fixture
def teach(hand):
    """Train an archetype by a method, on a few rows made for it."""

    def teach(name, method, wait=True, **keys):
        path, recipe = lesson(hand.engine.store.home.root, method)
        return (hand.train if wait else hand.start)(name, path, **recipe | keys)

    return teach


@pytest.fixture(autouse=True)
def own_failed_trials(monkeypatch, tmp_path):
    monkeypatch.setattr(failed_trials, "_folder", lambda: tmp_path / "failed-trials")
