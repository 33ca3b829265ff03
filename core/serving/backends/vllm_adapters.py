"""Load and unload LoRA adapters on one vLLM server, from their first request until nothing needs them."""

import contextlib
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import GreenroomError, UnavailableError
from ...common.operation import OperationContext
from ...models.bases import Bases
from ...models.runtime import FairLock
from ...schema.archetypes import Version
from ...store.files import put_in_place, remove_tree
from ...store.store import Store
from .http import HttpError
from .server import BackendServer, ProbeResult
from .vllm_copies import translate_for_vllm

log = logging.getLogger(__name__)
PREFIX = "greenroom-"


def adapter_name(version: Version) -> str:
    """Name a version on the server. With hashes, since vLLM caches by name and an archetype can be made again."""
    return f"{PREFIX}{version.archetype}-{version.version}-{version.sha256[:16]}-{version.config_sha256[:8]}"


@dataclass(eq=False)
class PushedAdapter:
    name: str
    version: Version | None
    """None for one that an earlier engine left behind."""
    last_used: float
    loaded_at: float | None = None
    """None while the server is not known to have it."""
    users: int = 0
    retired: bool = False
    """Goes as soon as its last request ends."""
    changing: FairLock = field(default_factory=FairLock)

    @property
    def label(self) -> str:
        return f"{self.version.archetype}@{self.version.version}" if self.version else self.name


class PushedAdapters:
    def __init__(self, server: BackendServer, store: Store, bases: Bases, clock: Callable[[], float]) -> None:
        self._server = server
        self._store = store
        self._bases = bases
        self._clock = clock
        self._lock = threading.Lock()
        self._pushed: dict[str, PushedAdapter] = {}

    def loaded(self) -> list[PushedAdapter]:
        with self._lock:
            return [pushed for pushed in self._pushed.values() if pushed.loaded_at is not None]

    @contextlib.contextmanager
    def lease(self, version: Version, task: OperationContext) -> Iterator[PushedAdapter]:
        name = adapter_name(version)
        with self._lock:
            pushed = self._pushed.setdefault(name, PushedAdapter(name, version, self._clock()))
            pushed.version = version
            pushed.users += 1
        try:
            with pushed.changing.held(task):
                if pushed.loaded_at is None:
                    self._push(pushed, version, task)
            yield pushed
        finally:
            with self._lock:
                pushed.users -= 1
                pushed.last_used = self._clock()
                if pushed.loaded_at is None and not pushed.users and not pushed.changing.is_held:
                    self._pushed.pop(name, None)
            if pushed.retired:
                self._unload(pushed)

    def _folder(self) -> str:
        """Return the versions folder, as the server sees it."""
        return (self._server.setup.versions_folder or self._store.versions_folder.as_posix()).rstrip("/")

    def _copy(self, pushed: PushedAdapter) -> Path:
        """Return the place for a translated copy. vLLM may read it again at any time until it is unloaded."""
        # Hashed, since the name of a leftover comes from the server.
        key = hashlib.sha256(f"{self._server.setup.url} {pushed.name}".encode()).hexdigest()[:16]
        return self._store.versions_folder / ".vllm" / key

    def _push(self, pushed: PushedAdapter, version: Version, task: OperationContext) -> None:
        server, stored = self._server, self._store.versions.folder(version)
        self._store.versions.verify(version)
        translation = translate_for_vllm(self._bases, version, stored)
        folder = self._copy(pushed) if translation.differs else stored
        if translation.differs:
            with self._store.staging.folder() as draft:
                translation.write(stored, draft)
                remove_tree(folder, ignore_errors=True)
                put_in_place(draft, folder)
        path = f"{self._folder()}/{folder.relative_to(self._store.versions_folder).as_posix()}"
        task.report(f"Pushing {pushed.label} to {server.name}")
        try:
            # vLLM answers 500 to an adapter that it can never load, as for too large a rank.
            server.send("/load_lora_adapter", {"lora_name": pushed.name, "lora_path": path}, task, final=(500,))
        except HttpError as error:
            if error.status not in (400, 404, 405, 500):
                raise
            # The name holds the hashes, so what is there under it is this version.
            if "already been" not in error.said:
                server.failures += 1
                remove_tree(self._copy(pushed), ignore_errors=True)
                raise UnavailableError(
                    f"{server.name} could not load {pushed.label}{server.quote(error)}. Start vLLM with --enable-lora, "
                    f"a --max-lora-rank of at least {translation.config.get('r', 8)} and "
                    f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, able to read {path}."
                ) from None
        pushed.loaded_at = self._clock()
        self._store.events.note("load", f"Pushed {pushed.label} to {server.name}.")

    def retire(self, chosen: Callable[[PushedAdapter], bool], *, at_once: bool = False) -> tuple[list[str], list[str]]:
        """Unload the chosen: those in use when they end, unless `at_once`. Returns the unloaded and the busy."""
        gone, busy, reachable = [], [], True
        for pushed in filter(chosen, self.loaded()):
            pushed.retired = True
            if pushed.users and not at_once:
                busy.append(f"{pushed.label} on {self._server.name}")
            else:
                # One time-out is enough to wait for.
                reachable = self._unload(pushed, even_in_use=at_once, ask=reachable)
                gone.append(f"{pushed.label} on {self._server.name}")
        return gone, busy

    def _unload(self, pushed: PushedAdapter, *, even_in_use: bool = False, ask: bool = True) -> bool:
        """Unload an adapter, and say whether the server was reached. If not, a later probe finds what stays."""
        with pushed.changing.held():
            with self._lock:
                if (pushed.users and not even_in_use) or self._pushed.get(pushed.name) is not pushed:
                    return ask
                # A request that comes from here on waits its turn, and pushes it again.
                pushed.loaded_at, pushed.retired = None, False
            reached = ask and self._ask_to_unload(pushed)
            remove_tree(self._copy(pushed), ignore_errors=True)
            with self._lock:
                if not pushed.users:
                    self._pushed.pop(pushed.name, None)
        return reached

    def _ask_to_unload(self, pushed: PushedAdapter) -> bool:
        try:
            self._server.call("/unload_lora_adapter", {"lora_name": pushed.name}, OperationContext())
        except HttpError as error:
            # 404: it has gone already, with a restart.
            if error.status != 404:
                log.warning("Could not unload %s: %s", pushed.label, self._server.explain(error))
            return error.status is not None
        except GreenroomError as error:
            log.warning("Could not unload %s: %s", pushed.label, error)
            return False
        self._store.events.note("unload", f"Unloaded {pushed.label} from {self._server.name}.")
        return True

    def reconcile(self, result: ProbeResult) -> None:
        """Forget what the server has lost, and unload what this home left there when it crashed or lost contact."""
        listed = {card.id: card for card in result.models}
        for pushed in self.loaded():
            if pushed.name not in listed and (pushed.loaded_at or result.time) < result.time:
                pushed.loaded_at = None
        for name, card in listed.items():
            if name.startswith(PREFIX) and Path(card.root or "").is_relative_to(self._folder()):
                with self._lock:
                    pushed = self._pushed.setdefault(name, PushedAdapter(name, None, self._clock()))
                if pushed.loaded_at is None and not self._unload(pushed):
                    return
