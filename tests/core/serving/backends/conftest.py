import os
import time

import pytest

from greenroom.core.common.operation import OperationContext, TextDelta
from greenroom.core.schema.archetypes import NewArchetype
from greenroom.core.schema.backends import NewBackend
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.names import Target
from greenroom.core.serving.request import GenerationRequest
from tests.support.servers import StandIn


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in [name for name in os.environ if name == "GROQ_API_KEY" or name.startswith("GREENROOM_KEY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def stand_in():
    """Starts stand-ins. Name it before the engine, so that they outlast it."""
    started = []
    yield lambda *models, **options: started.append(StandIn(*models, **options)) or started[-1]
    for server in started:
        server.stop()


class Caller:
    """Asks an engine's dispatcher, and keeps what was said along the way."""

    def __init__(self, engine):
        self.engine = engine
        self.ahead = 0
        engine.backends.clock = lambda: time.time() + self.ahead

    def backend(self, name, server, **fields):
        return self.engine.backends.add(NewBackend(name=name, url=server.url, **fields))

    def archetype(self, name, *backends, **fields):
        return self.engine.archetypes.add(NewArchetype(name=name, backends=list(backends), **fields))

    def health(self, name):
        return next(backend for backend in self.engine.monitor.status().backends if backend.name == name)

    def ask(self, target, text="hello", *, sampling=None, on=lambda task, news: None, **fields):
        self.told = told = []

        def hear(news):
            told.append(news)
            on(task, news)

        task = OperationContext(hear)
        fields = {"messages": [{"role": "user", "content": text}], "on_start": told.append} | fields
        question = GenerationRequest(Sampling(**{"temperature": 0, "max_tokens": 12} | (sampling or {})), **fields)
        return self.engine.dispatcher.reply(Target.parse(target), question, task)

    @property
    def streamed(self):
        return "".join(news.text for news in self.told if isinstance(news, TextDelta))


@pytest.fixture
def caller(stand_in, engine):
    return Caller(engine)


@pytest.fixture
def remote_server(caller, stand_in):
    """A stand-in that is the backend `remote_server`, and the only one of the archetype `ada`."""
    server = stand_in("tiny.gguf")
    caller.backend("far", server)
    caller.archetype("ada", "far", system_prompt="Be Ada.")
    return server


@pytest.fixture
def spare(remote_server, caller, stand_in):
    """A second one. The archetype `bob` lists `remote_server`, then `spare`."""
    server = stand_in("spare.gguf")
    caller.backend("spare", server)
    caller.archetype("bob", "far", "spare")
    return server
