"""Builds the engine's parts, wires them together, and registers the launchers and integrations."""

import os
import time
from collections.abc import Callable

from .common.home import Home
from .data.manager import DatasetManager
from .hardware.probe import Probe, torch_has_cuda
from .integrations.atropos.source import AtroposSource
from .integrations.tinker.launcher import TinkerLauncher
from .integrations.vllm.backend import VLLMSamplerBackend
from .models.bases import Bases
from .models.hub import Hub
from .models.loader import Loader
from .models.memory.devices import Devices
from .models.pool import ModelPool
from .schema.settings import Settings
from .services.archetypes import ArchetypeService
from .services.automation.service import Automation
from .services.batches.service import Batches
from .services.evaluation.gate import Gate
from .services.evaluation.held_out import HeldOutSuites
from .services.evaluation.suite_evaluation import EvalServices
from .services.evaluation.suites import Suites
from .services.generation.service import GenerationJobs
from .services.models import ModelLibrary
from .services.releases.service import Releases
from .services.storage.service import Storage
from .services.traces.service import Traces
from .serving.backends.local import LocalBackend
from .serving.backends.registry import BackendRegistry
from .serving.chat import Chat
from .serving.dispatcher import Dispatcher
from .serving.embeddings import Embeddings
from .serving.model_manager import ModelManager
from .serving.monitor import Monitor
from .store.store import Store
from .training.explorer_source import ExplorerSource
from .training.launchers.ray import RayLauncher
from .training.launchers.thread import ThreadLauncher
from .training.launchers.torchrun import TorchrunLauncher
from .training.protocols import Implementations
from .training.queue import JobQueue
from .training.services import TrainingServices

IMPLEMENTATIONS = Implementations(
    launchers={
        "thread": ThreadLauncher(),
        "torchrun": TorchrunLauncher(),
        "ray": RayLauncher(),
        "tinker": TinkerLauncher(),
    },
    explorer=ExplorerSource,
    external_sources={"atropos": AtroposSource},
    sampler_backends={"nccl": VLLMSamplerBackend()},
)


class Engine:
    def __init__(self, home: Home, on_error: Callable[[BaseException], None] = lambda _: None) -> None:
        """Build the engine. `on_error` is called with every unexpected failure in a worker thread."""
        self.store = store = Store(home, os.environ)
        probe = Probe(lambda: self.settings().device != "cpu", torch_has_cuda())
        devices = Devices(probe.read, self.settings, time.time)
        self.library = DatasetManager(store)
        self.hub = Hub(store.events)
        self.bases = Bases(self.hub, self.settings)
        self.pool = ModelPool(devices, Loader(), self.settings, store.events.note, time.time)
        self.models = ModelLibrary(store, self.bases, self.pool)
        self.local_backend = LocalBackend(store, self.bases, self.pool, on_error)
        self.pool.on_unload = self.local_backend.drop
        self.backends = BackendRegistry(store, self.bases)
        self.dispatcher = Dispatcher(store, self.local_backend, self.backends)
        self.chat = Chat(store, self.local_backend, self.dispatcher)
        self.embeddings = Embeddings(self.bases, self.pool, self.settings)
        self.batches = Batches(store, self.library, self.dispatcher)
        self.traces = Traces(store, self.library, self.dispatcher)
        self.generation = GenerationJobs(store, self.library, self.dispatcher)
        self.model_manager = ModelManager(store, self.bases, self.pool, self.local_backend, self.backends)
        self.archetypes = ArchetypeService(store, self.bases, self.model_manager, self.backends)
        self.suites = Suites(
            EvalServices(store, self.library, self.bases, self.pool, self.local_backend, self.dispatcher)
        )
        self.gate = Gate(self.suites)
        self.releases = Releases(store, self.model_manager, self.gate, self.dispatcher.traffic)
        self.storage = Storage(store, self.releases, self.model_manager)
        self.training_services = TrainingServices(
            store,
            self.library,
            self.bases,
            self.pool,
            self.model_manager,
            self.local_backend,
            self.dispatcher,
            self.releases,
            HeldOutSuites(self.suites),
        )
        self.jobs = JobQueue(self.training_services, IMPLEMENTATIONS, on_error)
        self.automation = Automation(self.training_services, self.jobs, self.gate, self.releases, on_error)
        self.monitor = Monitor(store.events, self.hub, self.pool, self.local_backend, self.backends)

    def settings(self) -> Settings:
        return self.store.settings.current

    def close(self) -> None:
        self.automation.close()
        self.jobs.close()
        self.releases.close()
        self.monitor.close()
        self.backends.close()
        self.local_backend.close()
        self.store.database.close()
