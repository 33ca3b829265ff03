"""Builds the engine's parts and wires them together."""

import os
import time
from collections.abc import Callable

from .data.library import Library
from .hardware.probe import Probe, torch_has_cuda
from .models.bases import Bases
from .models.devices import Devices
from .models.hub import Hub
from .models.loader import Loader
from .models.pool import Pool
from .pipeline.automation.service import Automation
from .pipeline.batches.service import Batches
from .pipeline.benchmark.gate import Gatekeeper
from .pipeline.benchmark.sitting import Bench
from .pipeline.benchmark.suites import Suites
from .pipeline.cast import Cast
from .pipeline.releases.service import Releases
from .pipeline.storage.service import Storage
from .pipeline.traces.service import Traces
from .schema.home import Home
from .schema.settings import Settings
from .serving.chat import Chat
from .serving.dispatch import Dispatcher
from .serving.monitor import Monitor
from .serving.remote.registry import Registry
from .serving.residency import Residency
from .serving.router import Router
from .store.store import Store
from .training.queue import JobQueue
from .training.workshop import Workshop


class Engine:
    def __init__(self, home: Home, on_error: Callable[[BaseException], None] = lambda _: None) -> None:
        """`on_error` hears of every unexpected failure in a worker thread."""
        self.store = store = Store(home, os.environ)
        probe = Probe(lambda: self.settings().device != "cpu", torch_has_cuda())
        devices = Devices(probe.read, self.settings, time.time)
        self.library = Library(store)
        self.hub = Hub(store.feed)
        self.bases = Bases(self.hub, self.settings)
        self.pool = Pool(devices, Loader(), self.settings, store.feed.note, time.time)
        self.router = Router(store, self.bases, self.pool, on_error)
        self.pool.on_unload = self.router.drop
        self.backends = Registry(store)
        self.dispatcher = Dispatcher(store, self.router, self.backends)
        self.chat = Chat(store, self.router, self.dispatcher)
        self.batches = Batches(store, self.library, self.dispatcher)
        self.traces = Traces(store, self.library, self.dispatcher)
        self.residency = Residency(store, self.bases, self.pool, self.router, self.backends)
        self.cast = Cast(store, self.bases, self.residency, self.backends)
        self.suites = Suites(Bench(store, self.library, self.bases, self.pool, self.router, self.dispatcher))
        self.gatekeeper = Gatekeeper(self.suites)
        self.releases = Releases(store, self.residency, self.gatekeeper, self.dispatcher.traffic)
        self.storage = Storage(store, self.releases, self.residency)
        self.workshop = Workshop(
            store,
            self.library,
            self.bases,
            self.pool,
            self.residency,
            self.router,
            self.dispatcher,
            self.releases,
        )
        self.jobs = JobQueue(self.workshop, on_error)
        self.automation = Automation(self.workshop, self.jobs, self.gatekeeper, self.releases, on_error)
        self.monitor = Monitor(store.feed, self.hub, self.pool, self.router, self.backends)

    def settings(self) -> Settings:
        return self.store.settings.current

    def close(self) -> None:
        self.automation.close()
        self.jobs.close()
        self.releases.close()
        self.monitor.close()
        self.backends.close()
        self.router.close()
        self.store.database.close()
