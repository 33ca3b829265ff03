"""Short ways to drive an engine that runs inside the test's process."""

import contextlib
import json
import shutil

from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import NewArchetype
from greenroom.core.schema.chat import ChatRequest
from greenroom.core.schema.data import NewDataset
from greenroom.core.schema.names import Target
from greenroom.core.schema.training import TrainRequest
from greenroom.core.services.doctor import examine
from greenroom.core.serving.resolve import resolve


class EngineDriver:
    def __init__(self, engine, base):
        self.engine = engine
        self.base = base

    def set(self, **settings):
        self.engine.store.settings.update(settings)

    def upload(self, path):
        return shutil.copyfile(path, self.engine.store.staging.new_transfer()).name

    def add(self, name, base=None, adapter=None, **fields):
        if adapter:
            config = json.loads((adapter / "adapter_config.json").read_text())
            fields["adapter"] = {"config": config, "weights": self.upload(adapter / "adapter_model.safetensors")}
        fields = {"system_prompt": "", "quantization": "none", **fields}
        return self.engine.archetypes.add(NewArchetype(name=name, base=str(base or self.base), **fields))

    def load(self, target, pin=None):
        return self.engine.model_manager.load(Target.parse(target), pin, OperationContext())

    def chat(self, target, text="hello", task=None, **options):
        options = {"temperature": 0, "max_tokens": 12, **options}
        request = ChatRequest(target=target, messages=[{"role": "user", "content": text}], **options)
        return self.engine.chat.send(request, task or OperationContext())

    @contextlib.contextmanager
    def busy(self, target):
        """Hold the lease that a request holds. Yields the resident and its base's engine."""
        route = resolve(self.engine.store, Target.parse(target))
        base, _ = self.engine.local_backend.prepare(route, OperationContext())
        with self.engine.local_backend.acquire(route, base, 0, OperationContext()) as seat:
            yield seat

    def dataset(self, path):
        return self.engine.library.add(
            NewDataset(name=path.name, files=[{"upload": self.upload(path), "name": path.name}]), OperationContext()
        ).id

    def start(self, name, path, **recipe):
        return self.engine.jobs.submit(TrainRequest(archetype=name, dataset=self.dataset(path), recipe=recipe)).run

    def wait(self, run):
        self.engine.jobs.wait(run, OperationContext())
        return self.engine.store.runs.detail(run)

    def train(self, name, path, **recipe):
        return self.wait(self.start(name, path, **recipe))

    def doctor(self):
        return list(examine(self.engine.store, self.engine.pool, self.engine.backends))

    def loaded(self):
        return sorted(item.archetype for item in self.engine.monitor.status().loaded)

    def activity(self, kind):
        return [entry.message for entry in reversed(self.engine.store.events.recent(500)) if entry.kind == kind]
