"""Snapshots of the adapter in training, copied for the inference engine only on request."""

import functools
import secrets
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.operation import OperationContext
from ...models.adapter_names import changes_experts
from ...models.adapters import Adapter, load_adapter, stackable, why_not_stackable
from ...models.loading import Weights
from ...models.sharing import share_weights
from ...store.files import Staging, put_in_place
from .lora import OWN, write_adapter


def _as_snapshot(adapter: Adapter) -> Adapter:
    """Mark an adapter as a job's, under a name of its own: forgetting its prefixes must not cost a version any."""
    adapter.digest, adapter.fleeting = secrets.token_hex(16), True
    return adapter


class Snapshots:
    def __init__(self, model: Any, weights: Weights, staging: Staging) -> None:
        self._model = model
        self.weights = weights
        self._staging = staging
        self._config = model.peft_config[OWN].to_dict()
        own = f".{OWN}."
        self._tensors = {name.replace(own, "."): value for name, value in model.named_parameters() if own in name}
        self._is_plain = not why_not_stackable(self._config, list(self._tensors))
        self._base = weights
        if changes_experts(self._tensors):
            # On the trainer's dequantized experts, or each snapshot would make its own.
            self._base = replace(weights, model=share_weights(model).unload())
        self._newest: tuple[int, Adapter] | None = None
        self.lock = threading.Lock()
        """The trainer holds it to change the weights and `step`."""
        self.step = 0

    def take(self) -> tuple[int, Adapter]:
        """Return the newest step and its adapter. Call on any thread that does not hold `TORCH_STATE_LOCK`."""
        with self.lock:
            if self._newest and self._newest[0] == self.step:
                return self._newest
            if self._is_plain:
                tensors = {name: value.detach() for name, value in self._tensors.items()}
                self._newest = (self.step, _as_snapshot(stackable(self._config, tensors, self.weights)))
                return self._newest
        with self._staging.folder() as folder:
            step = self.write(folder)
            # Outside the lock, as this waits for the trainer to end a micro-batch.
            self._newest = newest = (step, load_adapter(self._base, folder, OperationContext()))
        return newest

    def write(self, folder: Path) -> int:
        """Write the adapter to a folder, from any thread. Returns the step."""
        with self.lock:
            write_adapter(self._model, folder)
            return self.step

    def through_folder(self, folder: Path, task: OperationContext) -> Callable[[], Adapter]:
        """Write the adapter, on the trainer's thread. Returns a function that loads it once and removes the folder."""
        shutil.rmtree(folder, ignore_errors=True)
        with self._staging.folder() as draft:
            write_adapter(self._model, draft)
            put_in_place(draft, folder)

        @functools.cache
        def read() -> Adapter:
            adapter = _as_snapshot(load_adapter(self._base, folder, task))
            # With any older ones, which were passed over.
            for done in [path for path in folder.parent.iterdir() if int(path.name) <= int(folder.name)]:
                shutil.rmtree(done)
            return adapter

        return read
