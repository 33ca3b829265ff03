"""The pool's entries: loaded bases, and the adapters on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..schema.status import LoadedArchetype, LoadedBase
from .bases import BaseKey
from .memory.budget import Allocation, MemoryBudget
from .runtime import FairLock

if TYPE_CHECKING:
    from .adapters import Adapter
    from .loading import Weights


class AdapterRef(NamedTuple):
    """A reference to an archetype's version, by which the pool loads it."""

    archetype: str
    version: str
    folder: Path | None = None
    sha256: str | None = None
    verify: Callable[[], None] = lambda: None
    """Raises if the folder is damaged. Called before anything is evicted for it."""

    @property
    def identity(self) -> tuple[str, str | None]:
        """Return the label with the hash, since a name can be made again while its old version still answers."""
        return self.label, self.sha256

    @property
    def label(self) -> str:
        return f"{self.archetype}@{self.version}"


@dataclass(eq=False)
class LoadedModel:
    """A base on a device."""

    id: str
    key: BaseKey
    device: str
    ledger: MemoryBudget
    allocation: Allocation
    loaded: "Weights | None" = None
    setup_lock: FairLock = field(default_factory=FairLock)
    """Held to add a version, so that two requests for it load it once."""

    @property
    def weights(self) -> "Weights":
        assert self.loaded is not None, "a loaded model is used only under a lease"
        return self.loaded

    def describe(self) -> LoadedBase:
        return LoadedBase(
            id=self.id,
            model=self.key.model,
            revision=self.key.revision,
            quantization=self.key.quantization,
            device=self.device,
            bytes=self.allocation.bytes,
            loading=self.loaded is None,
            busy=self.allocation.leases > 0,
            pinned=any(member.pinned for member in self.ledger.family(self.allocation)),
            last_used=self.allocation.last_used,
            notes=self.loaded.notes if self.loaded else [],
        )


@dataclass(eq=False)
class LoadedAdapter:
    """A version on a loaded base. One that is the bare base has no adapter and takes no bytes."""

    role: AdapterRef
    stage: LoadedModel
    allocation: Allocation
    adapter: "Adapter | None" = None
    requests: int = 0
    tokens_per_second: float | None = None
    retired: bool = False
    """Goes as soon as its last request ends."""

    def describe(self) -> LoadedArchetype:
        return LoadedArchetype(
            archetype=self.role.archetype,
            version=self.role.version,
            base=self.stage.id,
            bytes=self.allocation.bytes,
            requests=self.requests,
            active_requests=self.allocation.leases,
            tokens_per_second=self.tokens_per_second,
            pinned=self.allocation.pinned,
            last_used=self.allocation.last_used,
        )
