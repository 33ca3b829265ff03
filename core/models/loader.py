"""Load bases and adapters for the pool, importing torch only at the first load."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..common.operation import OperationContext
from ..schema.settings import Settings
from . import runtime
from .bases import Base

if TYPE_CHECKING:
    from .adapters import Adapter
    from .loading import Weights


class Loader:
    def load_base(self, base: Base, room: dict[str, int], settings: Settings, task: OperationContext) -> "Weights":
        if base.is_encoder:
            with runtime.importing():
                from .encoder import load_encoder
            return load_encoder(base, next(iter(room)), settings, task)
        with runtime.importing():
            from .loading import load_weights
        return load_weights(base, room, settings, task)

    def adapter_bytes(self, weights: "Weights", folder: Path) -> int:
        from .adapters import expected_bytes

        return expected_bytes(weights, folder)

    def load_adapter(self, weights: "Weights", folder: Path, task: OperationContext) -> "Adapter":
        from .adapters import load_adapter

        return load_adapter(weights, folder, task)

    def release_memory(self) -> None:
        runtime.release_memory()
