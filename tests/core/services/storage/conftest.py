import json
import random

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.storage import StorageQuery, StorageRequest
from greenroom.core.schema.trajectories import NewTrajectory, TrajectoryFilter
from greenroom.core.services.storage.definition import Definition, ensure_archetype
from greenroom.core.store.tables.versions import CONFIG, WEIGHTS


class Clerk:
    """Works one home's storage. To storage a version is only bytes, so these are random ones."""

    WINDOW = "2026-01-31T14:00"

    def __init__(self, engine, url):
        self.engine, self.store, self.url = engine, engine.store, url

    def version(self, seed, size=2000, **provenance):
        definition = Definition(name="ada", system_prompt="Be «brief».", base="someone/model", quantization="8bit")
        ensure_archetype(self.store, "ada", definition)
        with self.store.staging.folder() as staged:
            (staged / WEIGHTS).write_bytes(random.Random(seed).randbytes(size))
            (staged / CONFIG).write_text(json.dumps({"r": 4}))
            return self.store.versions.add("ada", staged, "greenroom", base="someone/model", **provenance)

    def record(self, name, **fields):
        call = {"user_prompt": "Buy?\u2028", "response": f" {name} ", "system_prompt": "Trade.", "max_tokens": 5}
        step = {
            "step_number": 3,
            "environment_state": {"camelCase": 1, "snake_case": [None]},
            "provider_accesses": [{"provider_name": "prices", "data": {"lastPrice": 2}}],
            "llm_calls": [call],
            "action": {"action_type": "buy", "parameters": {"marketId": "m"}},
        }
        own = {"trajectory_id": name, "archetype": "ada", "start_time": 1_769_868_060_000, "steps": [step]}
        self.store.trajectories.add(NewTrajectory(**own | fields))

    def window(self):
        self.record("judged", scenario_id="s", ai_judge_reward=0.25, ai_judge_reasoning="Meh.", final_pnl=-3.5)
        self.record("late", scenario_id="s", metadata={"scenarioId": "other"}, metrics={"winRate": 0.5})
        self.store.trajectories.set_reward("late", 2)
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "", "weight": 0}]
        self.record("talk", steps=[], messages=messages, source="api", used_in_training=True, is_training_data=False)
        return f"ada@{self.WINDOW}"

    def trajectories(self):
        stored = self.store.trajectories
        return {name: stored.get(name) for name in stored.ids(TrajectoryFilter())}

    def files(self, version):
        return {path.name: path.read_bytes() for path in self.store.versions.folder(version).iterdir()}

    def push(self, target, task=None):
        return self.engine.storage.push(StorageRequest(target=target, url=self.url), task or OperationContext())

    def pull(self, target):
        return self.engine.storage.pull(StorageRequest(target=target, url=self.url), OperationContext())

    def delete_copy(self, target):
        return self.engine.storage.delete_copy(StorageRequest(target=target, url=self.url), OperationContext())

    def listed(self, name=None):
        items = self.engine.storage.listing(StorageQuery(archetype=name, url=self.url), OperationContext()).items
        return {item.target: (item.status, item.stored) for item in items}


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "shelf")


@pytest.fixture
def here(engine, url):
    return Clerk(engine, url)


@pytest.fixture
def there(tmp_path, url):
    """A second home, empty."""
    engine = Engine(Home.find(tmp_path / "other-home"))
    yield Clerk(engine, url)
    engine.close()
