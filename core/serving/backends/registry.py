"""The configured remote backends: adding, editing and probing them, and unloading their idle adapters."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from ...common.errors import (
    CancelledError,
    ConflictError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    did_you_mean,
)
from ...common.hosts import host_of
from ...common.operation import OperationContext
from ...models.bases import Bases
from ...schema.backends import HOSTED, LOCAL, VLLM_URL, Backend, BackendChanges, BackendEntry, BackendSetup, NewBackend
from ...store.keys import key_variable
from ...store.store import Store
from .quota import Quota
from .server import BackendServer, ProbeResult
from .vllm_adapters import PushedAdapter, PushedAdapters

log = logging.getLogger(__name__)


class ConfiguredBackend(NamedTuple):
    server: BackendServer
    adapters: PushedAdapters
    quota: Quota


class BackendRegistry:
    def __init__(self, store: Store, bases: Bases, clock: Callable[[], float] = time.time) -> None:
        self._store, self._bases = store, bases
        self.clock = clock
        self.tokens_generated = 0
        self._lock = threading.Lock()
        self._editing = threading.Lock()
        self._remotes: dict[str, ConfiguredBackend] = {}
        use = store.backends.use
        self._quotas = {name: self._new_quota(name, use.last_day(name, clock())) for name in use.backends()}
        """They outlast a change of address, and being turned off."""
        self._outgoing: list[ConfiguredBackend] = []
        """Removed, moved or turned off, with their adapters still to unload."""
        self._tending: dict[ConfiguredBackend, threading.Thread] = {}
        self._reconciled: dict[str, ProbeResult] = {}
        self._closing = OperationContext()

    def _new_quota(self, name: str, earlier: list[tuple[float, int]]) -> Quota:
        return Quota(name, earlier, self._store.backends.use, lambda: self.clock())

    def _current(self) -> dict[str, ConfiguredBackend]:
        """Return the backends, synced with the store at each use, since a change of settings changes them too."""
        with self._lock:
            before, self._remotes = dict(self._remotes), {}
            for name, setup in self._store.backends.all().items():
                if name not in self._quotas:
                    self._quotas[name] = self._new_quota(name, [])
                old = before[name].server.setup if name in before else None
                if old and (old.url, old.kind, old.enabled) == (setup.url, setup.kind, setup.enabled):
                    self._remotes[name] = before.pop(name)
                    self._remotes[name].server.setup = setup
                else:
                    server = BackendServer(setup, self._store.keys, self._store.events.note, self.clock)
                    adapters = PushedAdapters(server, self._store, self._bases, self.clock)
                    self._remotes[name] = ConfiguredBackend(server, adapters, self._quotas[name])
            self._outgoing += before.values()
            return self._remotes

    def get(self, name: str) -> ConfiguredBackend:
        remotes = self._current()
        if name == LOCAL:
            raise InvalidInputError("local is the engine itself, with nothing to set up. `greenroom status` shows it.")
        if name not in remotes:
            hint = did_you_mean(name, [LOCAL, *remotes]) or f" Make it with `greenroom backend add {name} --url URL`."
            raise NotFoundError(f"There is no backend '{name}'.{hint}")
        return remotes[name]

    def require(self, order: Iterable[str]) -> None:
        for name in {BackendEntry.parse(entry).backend for entry in order} - {LOCAL}:
            self.get(name)

    def describe(self) -> list[Backend]:
        """Describe each backend from what is known, without calling any server."""
        return [self._describe(remote) for remote in self._current().values()]

    def _describe(self, remote: ConfiguredBackend) -> Backend:
        server, result = remote.server, remote.server.last_probe
        state, problem = server.health
        day_requests, day_tokens = remote.quota.last_day()
        return Backend(
            **server.setup.model_dump(),
            state=state,
            problem=problem,
            probed_at=result.time if result else None,
            latency_ms=1000 * result.seconds if result and not result.problem else None,
            models=[card.id for card in result.models if not card.parent] if result else [],
            adapters=sorted(pushed.label for pushed in remote.adapters.loaded()),
            requests=server.requests,
            failures=server.failures,
            day_requests=day_requests,
            day_tokens=day_tokens,
            key_source=self._store.keys.source(server.setup),
            key_variable=key_variable(server.name),
            from_settings=server.name in self._store.backends.addresses_in_settings(),
        )

    def probe(self, name: str | None) -> list[Backend]:
        """Reset and probe one backend, or with None all. One that is off is never called."""
        remotes = list(self._current().values()) if name is None else [self.get(name)]

        def probe(remote: ConfiguredBackend) -> Backend:
            remote.server.reset()
            if remote.server.setup.enabled:
                self._reconcile(remote, remote.server.probe(self._closing))
            return self._describe(remote)

        with ThreadPoolExecutor(len(remotes), "probe") as threads:
            return list(threads.map(probe, remotes))

    # Changes. Each ends with a probe, so that its answer says whether the backend works.

    def add(self, request: NewBackend) -> Backend:
        url = request.url or (VLLM_URL if request.kind == "vllm" else None)
        if url is None:
            raise InvalidInputError("Give the server's address, such as http://127.0.0.1:8080.")
        with self._editing:
            if request.name == LOCAL or request.name in self._current():
                raise ConflictError(
                    f"There is already a backend called {request.name}. Edit it, or choose another name."
                )
            self._save(BackendSetup(**request.model_dump() | {"url": url}))
        return self._changed(request.name, f"Added the backend {request.name}, at {url}.")

    def edit(self, name: str, changes: BackendChanges) -> Backend:
        with self._editing:
            before = self.get(name).server.setup
            given = {key: value for key, value in changes if value not in (None, getattr(before, key))}
            after = before.model_copy(update=given)
            _check(after)
            if before.key_stored and (host := host_of(after.url)) != host_of(before.url):
                raise ConflictError(
                    f"The stored key of {name} was given for {host_of(before.url)}, and would be sent to {host}. "
                    f"Take it out first, with `greenroom backend key {name} --remove`."
                )
            settings: dict[str, Any] = {}
            if "url" in given and name in self._store.backends.addresses_in_settings():
                settings["groq_api_url" if name == HOSTED else "vllm_base_url"] = after.url
            if "enabled" in given and name == HOSTED:
                settings["hosted_fallback"] = after.enabled
            if settings:
                self._store.settings.update(settings)
                self._store.events.changed("settings")
            self._save(after)
        turned = f"Turned {name} {'on' if after.enabled else 'off'}."
        return self._changed(name, turned if "enabled" in given else f"Changed the backend {name}.")

    def set_key(self, name: str, key: str | None) -> Backend:
        """Store a backend's key, or with None remove it."""
        with self._editing:
            setup, keys = self.get(name).server.setup, self._store.keys
            if (variable := key_variable(name)) == keys.source(setup) and (key is not None or not setup.key_stored):
                raise ConflictError(
                    f"The key of {name} is set by the variable {variable}, which overrides the keyring. "
                    "Unset it and restart the engine."
                )
            if key is not None:
                keys.set(name, key)
            elif setup.key_stored:
                keys.delete(name)
            self._save(setup.model_copy(update={"key_stored": key is not None}))
        return self._changed(name, f"{'Removed' if key is None else 'Stored'} the key of {name}.")

    def remove(self, name: str) -> None:
        store = self._store
        with self._editing:
            setup = self.get(name).server.setup
            if name in store.backends.addresses_in_settings():
                how = "Turn it off" if name == HOSTED else "Unset vllm_base_url and vllm_port, or turn it off"
                raise ConflictError(f"{name} comes from the settings, and cannot be removed. {how}.")
            with store.database.transaction():
                store.in_use.require_unused("backend", name)
                store.backends.remove(name)
            self._unload_outgoing()
            self._quotas.pop(name, None)
            store.events.note("backend", f"Removed the backend {name}.")
            if setup.key_stored:
                try:
                    store.keys.delete(name)
                except UnavailableError:
                    store.events.note("warning", f"The keyring could not be opened, and still holds the key of {name}.")

    def _save(self, setup: BackendSetup) -> None:
        _check(setup)
        self._store.backends.save(setup)

    def _changed(self, name: str, what: str) -> Backend:
        self._store.events.note("backend", what)
        self._unload_outgoing()
        return self.probe(name)[0]

    # Adapters

    def retire(self, chosen: Callable[[str, PushedAdapter], bool]) -> tuple[list[str], list[str]]:
        """Unload the adapters for which `chosen(backend, adapter)` holds. Returns the unloaded and the busy."""
        gone, busy = [], []
        for name, remote in self._current().items():
            labels = remote.adapters.retire(partial(chosen, name))
            gone += labels[0]
            busy += labels[1]
        return gone, busy

    def _unload_outgoing(self) -> None:
        self._current()
        with self._lock:
            outgoing, self._outgoing = self._outgoing, []
        for remote in outgoing:
            remote.adapters.retire(lambda _: True)

    def _reconcile(self, remote: ConfiguredBackend, result: ProbeResult) -> None:
        self._reconciled[remote.server.name] = result
        if remote.server.setup.kind == "vllm" and not result.problem:
            remote.adapters.reconcile(result)

    def tend(self) -> None:
        """Renew expired probes and unload idle adapters, on other threads. The monitor calls this at each tick."""
        self._tending = {remote: thread for remote, thread in self._tending.items() if thread.is_alive()}
        for remote in self._current().values():
            server = remote.server
            stale = server.needs_probe or server.last_probe not in (None, self._reconciled.get(server.name))
            idle = any(map(self._is_idle, remote.adapters.loaded()))
            if (stale or idle or self._outgoing) and remote not in self._tending:
                self._tending[remote] = threading.Thread(target=self._tend, args=(remote,), name="probe", daemon=True)
                self._tending[remote].start()

    def _is_idle(self, pushed: PushedAdapter) -> bool:
        timeout = self._store.settings.current.idle_timeout_seconds
        return not pushed.users and 0 < timeout <= self.clock() - pushed.last_used

    def _tend(self, remote: ConfiguredBackend) -> None:
        try:
            with contextlib.suppress(CancelledError):
                self._unload_outgoing()
                if remote.server.setup.enabled:
                    self._reconcile(remote, remote.server.probe(self._closing))
                remote.adapters.retire(self._is_idle)
        except Exception:
            log.exception("Could not look after %s", remote.server.name)

    def close(self) -> None:
        """Stop probing and unload every pushed adapter. Call it after the monitor has closed."""
        self._closing.stop.set()
        for thread in self._tending.values():
            thread.join()
        for remote in (*self._current().values(), *self._outgoing):
            remote.adapters.retire(lambda _: True, at_once=True)


def _check(setup: BackendSetup) -> None:
    if setup.versions_folder and setup.kind != "vllm":
        raise InvalidInputError(f"Only vLLM is sent adapters, so {setup.name} has no use for a versions folder.")
